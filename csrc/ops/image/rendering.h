// Makes an image's moves on whatever holds its pixels, and reads only those that they need.
#pragma once

#include "ops/image/libjpeg.h"
#include "ops/image/moves.h"

namespace fastloader::image {

enum class Packing { kGrey, kColourPlanes, kRgb, kRgbx };

// The form of decoded pixels, whose rows are end to end.
struct Bitmap {
  Size size;
  Packing packing = Packing::kRgbx;

  std::size_t size_bytes() const {
    const int each = packing == Packing::kGrey ? 1 : packing == Packing::kRgbx ? 4 : 3;
    return size.width * size.height * each;
  }
};

// The moves must have passed their check(). A result lasts until the thread's next call, and may be
// a view of the input.
Pixels render(const Moves& moves, const Libjpeg& libjpeg, read::ByteView file,
              const JpegHeader& header);
Pixels render(const Moves& moves, const std::byte* data, const Bitmap& bitmap);
Pixels render(const Moves& moves, const Raster& input);

// Adds the time that a file's fixed moves took, with its decoding, to read::fixed_work().
void count_fixed_work(const Moves& moves, const JpegHeader& header, double seconds);

// Copies the result of these moves into an image of Pillow's.
void store(const Pixels& pixels, const Moves& moves, const Raster& output);

// For when a result has been used: one outsize image must not stay in memory for good.
void release_large_buffers();

}  // namespace fastloader::image
