// What a recipe's geometry comes to for one image, once its random numbers are drawn.
#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "ops/image/kernels.h"
#include "storage/bytes.h"

namespace fastloader::image {

enum class PadMode { kConstant, kEdge, kReflect, kSymmetric };
using Colour = std::array<std::uint8_t, kPixelBytes>;

// When Pillow resamples vertically first. The image between the two passes is rounded.
enum class PassOrder { kNever, kIfVeryTall, kIfItShrinksMore };

// A change to one axis.
struct Move {
  enum Kind { kCrop, kPad, kFlip, kResample };

  Kind kind;
  bool is_vertical;
  std::int64_t from, to;    // The axis's length before and after.
  std::int64_t offset = 0;  // What is cropped off, or padded on, at its beginning.
  PadMode pad_mode = PadMode::kConstant;
  Colour fill{};
  Filter filter = Filter::kBilinear;
  Rounding rounding = Rounding::kPillow;
  Extent extent{};
};

struct Moves {
  explicit Moves(Size of) : input(of), output(of) {}

  // Fills in `from`. A move that changes nothing is left out.
  void add(Move move);
  void crop(std::int64_t x, std::int64_t y, Size size);
  void flip(bool is_vertical) { add({Move::kFlip, is_vertical, 0, 0}); }
  // Without `box`, which has an extent for x and one for y, the whole image is resampled.
  void resize(Size to, Filter filter, Rounding rounding, PassOrder order,
              std::optional<std::array<Extent, 2>> box = {});
  bool has(Move::Kind kind) const;
  // Gives the fixed moves, and those after them.
  std::pair<Moves, Moves> split() const;
  // Throws Unusual unless a Renderer can make them.
  void check(std::int64_t most_pixels) const;

  Size input, output;
  std::vector<Move> list;
  std::size_t fixed = 0;  // So many of the first are the same in every epoch. None of them pads.
};

// Works back from the output, so that only the pixels which reach it are decoded and computed.
class Renderer {
 public:
  // Returns the part of the input that run() needs. `moves` must have passed check(), and last
  // until then.
  Window plan(const Moves& moves);
  // The result lasts until the next call.
  Pixels run(Pixels needed, const Kernels& kernels = best_kernels());
  void release_large_buffers() {
    for (read::Buffer& buffer : buffers_) buffer.release_if_large();
  }

 private:
  struct Stage {
    Span inputs, outputs;
    Weights weights;
  };

  const Moves* moves_ = nullptr;
  std::vector<Stage> stages_;
  read::Buffer buffers_[2];
};

}  // namespace fastloader::image
