// The fixed-point weights with which Pillow and torch resample one axis of 8-bit pixels.
#pragma once

#include <vector>

#include "ops/image/pixels.h"

namespace fastloader::image {

enum class Filter { kBilinear, kBicubic, kLanczos, kBox, kHamming, kMks2013, kMks2021 };

// The part of an axis that is resampled. Pixels beside it still count, as far as the filter
// reaches.
struct Extent {
  float begin = 0, end = 0;
};

// Pillow keeps 22 bits of each weight. torch keeps as many as let the largest fit in an int16.
enum class Rounding { kPillow, kTorch };

// Output i is (half + sum of values[i * taps + k] * input[firsts[i] + k]) >> precision, clamped.
struct Weights {
  // For the `outputs` of an axis that has `from` pixels, and whose `extent` becomes `to`.
  void compute(int from, Extent extent, int to, Span outputs, Filter filter, Rounding rounding);

  Span inputs;   // All that they read. `firsts` counts from its beginning.
  int taps = 0;  // Even, unless there are too few inputs.
  int precision = 0;
  std::vector<int> firsts;
  std::vector<std::int32_t> values;
};

}  // namespace fastloader::image
