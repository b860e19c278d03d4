// The compression libraries, each behind one call. These return the size of the result.
#pragma once

#include "codecs/codecs.h"

namespace fastloader::read {

// Thrown by those whose library is not there.
struct NoDecoder : ReadError {
  explicit NoDecoder(const std::string& codec)
      : ReadError("this installation has no " + codec + " decoder") {}
};

std::size_t inflate(Codec wrapper, ByteView input, std::byte* output, std::size_t capacity);
std::uint32_t crc32(ByteView bytes);
std::size_t decode_brotli(ByteView input, std::byte* output, std::size_t capacity);
std::size_t decode_zstd(ByteView input, std::byte* output, std::size_t capacity);
std::size_t decode_lz4_block(ByteView input, std::byte* output, std::size_t capacity);
std::size_t decode_blosc(ByteView input, std::byte* output, std::size_t capacity);
std::size_t decode_blosc2_frame(ByteView input, std::byte* output, std::size_t capacity);

[[noreturn]] void throw_damaged(const char* codec, const std::string& detail = "");
[[noreturn]] void throw_too_long(const char* codec);
[[noreturn]] void throw_wrong_size(std::size_t size_bytes, std::size_t expected_bytes);

}  // namespace fastloader::read
