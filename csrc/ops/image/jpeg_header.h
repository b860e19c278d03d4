// Tells the JPEG files that we decode from those that are left to Pillow.
#pragma once

#include "ops/image/pixels.h"
#include "storage/bytes.h"

namespace fastloader::image {

struct JpegHeader {
  Size size;
  bool has_several_scans = false;
};

// Throws Unusual unless Pillow would open the file as a plain grey or colour JPEG, and no damage
// that it would raise an error for can hide in the rows that are never decoded.
JpegHeader read_jpeg_header(read::ByteView file, std::int64_t most_pixels);

}  // namespace fastloader::image
