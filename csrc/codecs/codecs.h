// Decoders. All are thread-safe, write no more than they are given room for, and throw ReadError
// with the cause. The caller adds which file and chunk it was.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "storage/bytes.h"

namespace fastloader::read {

enum class Codec : std::uint8_t {
  kZlib,
  kGzip,
  kDeflate,  // With no header or checksum.
  kZstd,
  kLz4Sized,  // numcodecs: a 32-bit size and one block.
  kLz4Hdf5,   // HDF5's filter 32004.
  kBlosc,
  kBlosc2Frame,  // HDF5's filter 32026.
  kLzf,
  kShuffle,      // The parameter is the size of an element.
  kFletcher32,   // Checks and drops a trailing checksum.
  kCrc32c,       // Likewise.
  kExpectCrc32,  // The parameter is the checksum, which a zip file stores elsewhere.
  kBrotli,
  kBzip2,
  kSnappy,
  kXz,
  kCast,  // These three have a Filter.
  kDelta,
  kScaleOffset,
};

// As NumPy has it: 'i', 'u' or 'f', and the size. In this machine's byte order.
struct NumberType {
  char kind = 0;
  std::uint8_t size_bytes = 0;
};

struct Filter {
  NumberType stored, decoded;
  double scale = 1, offset = 0;  // Decoding divides by the one, and adds the other.
};

struct Stage {
  Codec codec;
  std::uint64_t parameter = 0;
  Filter filter = {};
};

// Each tries a library. Call them before any thread decodes.
bool load_libdeflate(const std::string& library);
bool load_brotli(const std::string& library);

// Does what decode() has no decoder for. Any thread may call it.
using FallbackDecoder = std::size_t (*)(Codec, ByteView, std::byte* output, std::size_t capacity);
void set_fallback_decoder(FallbackDecoder decoder);

// Whether the codec needs no fallback, and decodes a known input right.
bool is_available(Codec codec);

// Undoes one stage, and returns the size of the result.
std::size_t decode(Stage stage, ByteView input, std::byte* output, std::size_t capacity);

// Undoes `stages` from first to last, but for those whose bit is set in `skipped`. The result
// must be exactly `size_bytes` long.
void decode_chain(const std::vector<Stage>& stages, std::uint32_t skipped, ByteView input,
                  std::byte* output, std::size_t size_bytes);

// One stage or none, whose result must be exactly `size_bytes` long.
inline void decode_exactly(std::optional<Codec> codec, ByteView input, std::byte* output,
                           std::size_t size_bytes) {
  decode_chain(codec ? std::vector<Stage>{{*codec}} : std::vector<Stage>{}, 0, input, output,
               size_bytes);
}

// Like kZstd through decode_chain(), for input that comes in parts. An empty part is the end.
void decode_zstd_parts(const std::function<ByteView()>& next_part, std::byte* output,
                       std::size_t size_bytes);

// More than any chain of encoders makes of `size_bytes`.
inline std::size_t encoded_bound(std::size_t size_bytes) {
  return size_bytes + size_bytes / 2 + (std::size_t{64} << 10);
}

std::uint32_t crc32c(ByteView bytes);
std::uint32_t fletcher32(ByteView bytes);

}  // namespace fastloader::read
