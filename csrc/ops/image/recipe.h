// A run of transforms, fused: geometry, and then one table for all that is done to the values.
#pragma once

#include <string>

#include "ops/image/rendering.h"
#include "ops/image/steps.h"

namespace fastloader::image {

// How pixels become the output.
struct Finish {
  int channels;  // 1 or 3.
  bool is_planar;
  std::string table;  // For each channel 256 elements, of 1, 2, 4 or 8 bytes.

  std::size_t element_bytes() const { return table.size() / 256 / channels; }
};

// Immutable. Any number of threads may use one.
class Recipe {
 public:
  // With no `libjpeg`, every file is Unusual. Pillow's limit bounds each image along the way.
  Recipe(std::vector<Step> steps, Finish finish, LibraryTraits traits,
         std::shared_ptr<const Libjpeg> libjpeg, std::int64_t most_pixels);

  std::size_t output_bytes(Size size) const {
    return size.width * size.height * finish_.channels * finish_.element_bytes();
  }

  // These throw Unusual.
  JpegHeader read_header(read::ByteView file) const;
  Moves draw(Size input, Generators& generators) const {
    return draw_moves(steps_, input, traits_, generators);
  }
  void check(const Moves& moves) const { moves.check(most_pixels_); }
  Pixels render(const Moves& moves, read::ByteView file, const JpegHeader& header) const {
    return image::render(moves, *libjpeg_, file, header);
  }
  void render(const Moves& moves, const std::byte* data, const Bitmap& bitmap,
              std::byte* output) const;
  void finish(const Pixels& pixels, std::byte* output) const;

 private:
  std::vector<Step> steps_;
  Finish finish_;
  LibraryTraits traits_;
  std::shared_ptr<const Libjpeg> libjpeg_;
  std::int64_t most_pixels_;
};

}  // namespace fastloader::image
