// Tells the JPEG files that we decode from those that are left to Pillow.
#pragma once

#include "ops/image/pixels.h"
#include "storage/bytes.h"

namespace fastloader::image {

struct JpegHeader {
  struct Part {  // Of the file. It is empty if the file has no such part.
    std::size_t offset = 0, size_bytes = 0;
  };

  Size size;
  bool has_several_scans = false;
  bool is_grey = false;
  int restart_interval = 0;
  Part frame{}, scan{};         // The bodies of their headers.
  Part huffman_tables[2][4]{};  // For DC and for AC, by their numbers.
};

// Throws Unusual unless Pillow would open the file as a plain grey or colour JPEG, and no damage
// that it would raise an error for can hide in the rows that are never decoded.
JpegHeader read_jpeg_header(read::ByteView file, std::int64_t most_pixels);

}  // namespace fastloader::image
