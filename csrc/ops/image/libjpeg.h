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

  // All throw Unusual at the library's first error or warning. The first reads the file's tables.
  // After those, a file of one scan can give warnings, but no error.
  void check(read::ByteView file, const JpegHeader& header) const;
  Pixels decode(read::ByteView file, const JpegHeader& header, Window window,
                read::Buffer& into) const;
  void decode_whole(read::ByteView file, const JpegHeader& header, const Raster& into) const;

 private:
  struct Run;
  using Decompressor = abi::Decompressor;

  bool create(Run& run) const;
  bool start(Run& run, const JpegHeader& header, int colour_space) const;
  void use_our_scan(Run& run, read::ByteView file, const JpegHeader& header) const;
  bool read_rows(Run& run, std::uint8_t* const* rows, int count) const;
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
