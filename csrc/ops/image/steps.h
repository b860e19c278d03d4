// The geometric transforms of torchvision and timm: the same draws, and the moves that they mean.
#pragma once

#include <functional>
#include <variant>

#include "ops/image/moves.h"
#include "random/mersenne.h"

namespace fastloader::image {

// What differs between versions and builds of the libraries, as found by trying them.
struct LibraryTraits {
  PassOrder vertical_first = PassOrder::kNever;
  bool uniform_is_fused = false;  // Whether Tensor.uniform_ rounds once, not twice.
  bool uniform_wraps = false;     // Whether it turns its upper bound into its lower.
  // torch.exp, whose last bit differs from libm's. It is asked only where that could matter.
  std::function<float(float)> exp;
};

enum class Library { kV1, kV2, kTimm };
using Range = std::array<double, 2>;

struct RandomResizedCrop {
  Library library;
  Size size;
  Range scale, ratio, log_ratio;
  std::vector<Filter> filters;  // timm draws one, if it has several.
  Rounding rounding;
};

struct Resize {
  Size size;
  std::int64_t shorter, longest;  // If not zero they replace `size`, and keep the aspect ratio.
  Filter filter;
  Rounding rounding;
};

struct CenterCrop {
  Size size;
};

struct RandomCrop {
  Library library;
  Size size;
  std::array<std::int64_t, 4> padding;  // Left, top, right, bottom.
  bool pads_if_needed;
  PadMode pad_mode;
  Colour fill;
};

struct RandomFlip {
  bool is_vertical;
  float probability;
};

using Step = std::variant<RandomResizedCrop, Resize, CenterCrop, RandomCrop, RandomFlip>;

// Throws Unusual only where the library raises too, having drawn as much.
Moves draw_moves(const std::vector<Step>& steps, Size input, const LibraryTraits& traits,
                 Generators& generators);

}  // namespace fastloader::image
