// What we use of libjpeg-turbo's structures, since Pillow ships the library without its headers.
// The library itself checks the version and size that it is given, and a test checks the offsets.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastloader::image::abi {

struct Decompressor;

struct ErrorManager {
  void (*on_error)(Decompressor*);
  void (*on_message)(Decompressor*, int level);  // A level under zero is a warning.
  void* unused[30];
};

struct Source {
  const std::byte* next;
  std::size_t left_bytes;
  void (*begin)(Decompressor*);
  int (*refill)(Decompressor*);
  void (*skip)(Decompressor*, long size_bytes);
  int (*resynchronise)(Decompressor*, int wanted);
  void (*end)(Decompressor*);
};

struct Decompressor {
  ErrorManager* errors;
  void* managers[2];
  void* client;
  int state[2];
  Source* source;
  unsigned width, height;
  int components, stored_colour_space, output_colour_space;
  void* unused[120];
};

// A decompressor ends with pointers to its stages, and this is the fifth from the end.
struct EntropyDecoder {
  static constexpr std::size_t kBytesFromEnd = 5 * sizeof(void*);

  void (*start_pass)(Decompressor*);
  int (*decode_unit)(Decompressor*, std::int16_t** blocks);
};

constexpr int kGreyColourSpace = 1, kRgbxColourSpace = 7;

struct Version {
  int number;
  std::size_t decompressor_bytes;  // With 64-bit pointers.
};
// That of Pillow's wheels and Debian, that of conda-forge and Ubuntu, and both on Windows.
constexpr Version kVersions[] = {{62, 632}, {80, 656}, {62, 600}, {80, 624}};

}  // namespace fastloader::image::abi
