// What a recipe's geometry comes to for one image, once its random numbers are drawn.
#pragma once

#include <array>
#include <vector>

#include "ops/image/kernels.h"
#include "storage/bytes.h"

namespace fastloader::image {

enum class PadMode { kConstant, kEdge, kReflect, kSymmetric };
using Colour = std::array<std::uint8_t, kPixelBytes>;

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
};

struct Moves {
  explicit Moves(Size of) : input(of), output(of) {}

  // Fills in `from`. A move that changes nothing is left out.
  void add(Move move);
  // Throws Unusual unless a Renderer can make them.
  void check(std::int64_t most_pixels) const;

  Size input, output;
  std::vector<Move> list;
};

// Works back from the output, so that only the pixels which reach it are decoded and computed.
class Renderer {
 public:
  explicit Renderer(const Kernels& kernels = best_kernels()) : kernels_(kernels) {}

  // Returns the part of the input that run() needs. `moves` must last until then.
  Window plan(const Moves& moves, std::int64_t most_pixels);
  // The result lasts until the next call.
  Pixels run(Pixels needed);

 private:
  struct Stage {
    Span inputs, outputs;
    Weights weights;
  };

  const Kernels& kernels_;
  const Moves* moves_ = nullptr;
  std::vector<Stage> stages_;
  read::Buffer buffers_[2];
};

}  // namespace fastloader::image
