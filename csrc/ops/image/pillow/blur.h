// ImageFilter.GaussianBlur, which Pillow makes of three box blurs along each axis.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/image/pixels.h"

namespace fastloader::image::blur {

constexpr int kPasses = 3;
// Each pixel of a box is added anew. For wider ones, Pillow's running sum is as quick.
constexpr float kWidestSigma = 10;

// It takes `reach` whole pixels on each side, and a share of the next. Weights are in 2^-24ths.
struct Box {
  // The box whose passes have this deviation, by Gwosdek and others, in Pillow's precision.
  explicit Box(float sigma) {
    if (!(sigma >= 0 && sigma <= kWidestSigma)) throw Unusual("its radius is large");
    const float variance = sigma * sigma / kPasses;
    const auto length = static_cast<float>(std::sqrt(12.0 * variance + 1));
    const auto whole = static_cast<float>(std::floor((length - 1.0) / 2));
    const float share = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) /
                        (6 * (variance - (whole + 1) * (whole + 1)));
    const float radius = whole + share;
    reach = static_cast<int>(radius);
    inner = static_cast<std::uint32_t>(float{1 << 24} / (radius * 2 + 1));
    outer = ((1 << 24) - (2 * reach + 1) * inner) / 2;
  }

  // `line(k)` gives the bytes that lie k pixels further along the axis.
  template <class Line>
  void apply(const Line& line, int size, std::uint16_t* __restrict sums,
             std::uint8_t* __restrict into) const {
    const std::uint8_t* const centre = line(0);
    for (int i = 0; i < size; ++i) sums[i] = centre[i];
    for (int k = 1; k <= reach; ++k) {
      const std::uint8_t *before = line(-k), *after = line(k);
      for (int i = 0; i < size; ++i) sums[i] += before[i] + after[i];
    }
    const std::uint8_t *before = line(-reach - 1), *after = line(reach + 1);
    const std::uint32_t inside = inner, edge = outer;
    for (int i = 0; i < size; ++i) {
      into[i] = static_cast<std::uint8_t>(
          (sums[i] * inside + (before[i] + after[i]) * edge + (1 << 23)) >> 24);
    }
  }

  int reach;
  std::uint32_t inner, outer;
};

inline void run(const Raster& input, float sigma_x, float sigma_y, const Raster& output) {
  output.require_like(input);
  const Box across(sigma_x), down(sigma_y);
  const int size = input.row_bytes(), step = input.pixel_bytes, height = input.height;
  std::vector<std::uint16_t> sums(size);

  const int margin = (across.reach + 1) * step;
  std::vector<std::uint8_t> padded(size + 2 * margin);
  std::uint8_t* const row = &padded[margin];
  for (int y = 0; y < height; ++y) {
    for (int pass = 0; pass < kPasses; ++pass) {
      std::memcpy(row, (pass ? output : input).rows[y], size);
      for (int i = 0; i < margin; ++i) {
        row[-1 - i] = row[step - 1 - i];
        row[size + i] = row[size + i - step];
      }
      across.apply([&](int k) { return row + k * step; }, size, sums.data(), output.rows[y]);
    }
  }

  // These passes work in place, so the rows that a box still covers are saved.
  const int kept = down.reach + 2;
  std::vector<std::uint8_t> saved(std::size_t(size) * kept);
  const auto saved_row = [&](int y) { return &saved[std::size_t(y % kept) * size]; };
  for (int pass = 0; pass < kPasses; ++pass) {
    for (int y = 0; y < height; ++y) {
      std::memcpy(saved_row(y), output.rows[y], size);
      const auto line = [&](int k) {
        const int at = std::clamp(y + k, 0, height - 1);
        return at <= y ? saved_row(at) : output.rows[at];
      };
      down.apply(line, size, sums.data(), output.rows[y]);
    }
  }
}

}  // namespace fastloader::image::blur
