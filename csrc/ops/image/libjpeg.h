// Decodes part of a JPEG with the libjpeg-turbo that Pillow has loaded, which makes the pixels
// equal.
#pragma once

#include <memory>
#include <string>

#include "ops/image/jpeg_header.h"
#include "ops/image/libjpeg_abi.h"

namespace fastloader::image {

class Libjpeg {
 public:
  // Null unless the library at `path` is, or links, a libjpeg-turbo of a known version.
  static std::shared_ptr<Libjpeg> find(const std::string& path);

  // Throws Unusual at the library's first error or warning.
  Pixels decode(read::ByteView file, const JpegHeader& header, Window window,
                read::Buffer& into) const;

 private:
  struct Run;
  using Decompressor = abi::Decompressor;

  bool create(Run& run) const;
  bool decode_rows(Run& run, const JpegHeader& header, Window window, read::Buffer& into) const;

  abi::Version version_{};
  abi::ErrorManager* (*default_errors_)(abi::ErrorManager*) = nullptr;
  void (*create_)(Decompressor*, int version, std::size_t size_bytes) = nullptr;
  int (*read_header_)(Decompressor*, int needs_image) = nullptr;
  unsigned char (*start_)(Decompressor*) = nullptr;  // Its `boolean` is one byte on Windows.
  void (*crop_)(Decompressor*, unsigned* x, unsigned* width) = nullptr;
  unsigned (*skip_rows_)(Decompressor*, unsigned count) = nullptr;
  unsigned (*read_rows_)(Decompressor*, std::uint8_t** rows, unsigned count) = nullptr;
  void (*destroy_)(Decompressor*) = nullptr;
};

}  // namespace fastloader::image
