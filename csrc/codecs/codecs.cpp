#include "codecs/codecs.h"

#include <algorithm>
#include <string_view>

#include "codecs/filters.h"
#include "codecs/libraries.h"
#include "os/os.h"

namespace fastloader::read {
namespace {

ByteView drop(ByteView bytes, std::size_t count, const char* codec) {
  if (bytes.size < count) throw_damaged(codec, "it ends too soon");
  return {bytes.data + count, bytes.size - count};
}

std::size_t copy_out(ByteView input, std::byte* output, std::size_t capacity) {
  if (input.size > capacity) throw_wrong_size(input.size, capacity);
  if (input.size > 0) std::memcpy(output, input.data, input.size);
  return input.size;
}

std::size_t decode_lz4_sized(ByteView input, std::byte* output, std::size_t capacity) {
  const auto block = drop(input, 4, "LZ4");
  const std::size_t declared = load_little<std::uint32_t>(input.data);
  if (declared > capacity) throw_too_long("LZ4");
  if (decode_lz4_block(block, output, declared) != declared) throw_damaged("LZ4");
  return declared;
}

// The total and the block size, then each block behind its size; all big-endian. A block that
// would not shrink is stored as it is.
std::size_t decode_lz4_hdf5(ByteView input, std::byte* output, std::size_t capacity) {
  auto rest = drop(input, 12, "LZ4");
  const auto total = load_big<std::uint64_t>(input.data);
  const std::size_t block_bytes = load_big<std::uint32_t>(input.data + 8);
  if (total > capacity) throw_too_long("LZ4");
  for (std::size_t done = 0; done < total;) {
    const auto wanted = std::min<std::size_t>(block_bytes, total - done);
    const auto body = drop(rest, 4, "LZ4");
    const ByteView block{body.data, load_big<std::uint32_t>(rest.data)};
    rest = drop(body, block.size, "LZ4");
    const auto got = block.size == wanted ? copy_out(block, output + done, wanted)
                                          : decode_lz4_block(block, output + done, wanted);
    if (got != wanted) throw_damaged("LZ4");
    done += wanted;
  }
  return total;
}

// A control byte below 32 starts that many literals plus one. Otherwise its top three bits are a
// match's length minus two (7: add the next byte), and the rest with one more byte its distance.
std::size_t decode_lzf(ByteView input, std::byte* output, std::size_t capacity) {
  std::size_t in = 0, out = 0;
  const auto next = [&] {
    if (in == input.size) throw_damaged("LZF", "it ends too soon");
    return static_cast<std::size_t>(input.data[in++]);
  };
  while (in < input.size) {
    const auto control = next();
    if (control < 32) {
      const auto length = control + 1;
      if (length > input.size - in) throw_damaged("LZF", "it ends too soon");
      if (length > capacity - out) throw_too_long("LZF");
      std::memcpy(output + out, input.data + in, length);
      in += length;
      out += length;
      continue;
    }
    auto length = (control >> 5) + 2;
    if (length == 9) length += next();
    const auto distance = ((control & 31) << 8) + next() + 1;
    if (distance > out) throw_damaged("LZF", "a match lies before the start");
    if (length > capacity - out) throw_too_long("LZF");
    // A match may overlap itself. Each copy doubles the part that repeats.
    const std::byte* from = output + out - distance;
    for (const auto end = out + length; out < end;) {
      const auto step = std::min<std::size_t>(end - out, output + out - from);
      std::memcpy(output + out, from, step);
      out += step;
    }
  }
  return out;
}

// With a fixed width, the compiler turns this into vector interleaves.
template <std::size_t kWidth>
void interleave(const std::byte* __restrict from, std::byte* __restrict to, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t plane = 0; plane < kWidth; ++plane) {
      to[i * kWidth + plane] = from[plane * count + i];
    }
  }
}

std::size_t unshuffle(std::size_t width, ByteView input, std::byte* output, std::size_t capacity) {
  if (width < 2 || input.size > capacity) return copy_out(input, output, capacity);
  const std::size_t count = input.size / width;
  if (width == 2) {
    interleave<2>(input.data, output, count);
  } else if (width == 4) {
    interleave<4>(input.data, output, count);
  } else if (width == 8) {
    interleave<8>(input.data, output, count);
  } else {
    for (std::size_t i = 0; i < count; ++i) {
      for (std::size_t plane = 0; plane < width; ++plane) {
        output[i * width + plane] = input.data[plane * count + i];
      }
    }
  }
  const std::size_t whole = count * width;  // What is left over was not shuffled.
  return whole + copy_out({input.data + whole, input.size - whole}, output + whole, width);
}

bool is_check(Codec codec) {
  return codec == Codec::kFletcher32 || codec == Codec::kCrc32c || codec == Codec::kExpectCrc32;
}

// The bytes without their checksum.
ByteView verify(Stage stage, ByteView input) {
  const auto fail = [](const char* name) {
    throw ReadError(std::string("its ") + name + " checksum does not match, so it is damaged");
  };
  if (stage.codec == Codec::kExpectCrc32) {
    if (crc32(input) != stage.parameter) fail("CRC-32");
    return input;
  }
  const ByteView body{input.data, drop(input, 4, "checksummed").size};
  const auto stored = load_little<std::uint32_t>(body.data + body.size);
  if (stage.codec == Codec::kCrc32c) {
    if (crc32c(body) != stored) fail("CRC-32C");
    return body;
  }
  // HDF5 before 1.6.3 stored each half with its bytes swapped, and still accepts that.
  const auto sum = fletcher32(body);
  const auto swapped = (sum & 0x00ff00ff) << 8 | (sum & 0xff00ff00) >> 8;
  if (stored != sum && stored != swapped) fail("Fletcher-32");
  return body;
}

std::size_t decode_natively(Stage stage, ByteView input, std::byte* output, std::size_t capacity) {
  switch (stage.codec) {
    case Codec::kZlib:
    case Codec::kGzip:
    case Codec::kDeflate:
      return inflate(stage.codec, input, output, capacity);
    case Codec::kZstd:
      return decode_zstd(input, output, capacity);
    case Codec::kLz4Sized:
      return decode_lz4_sized(input, output, capacity);
    case Codec::kLz4Hdf5:
      return decode_lz4_hdf5(input, output, capacity);
    case Codec::kBlosc:
      return decode_blosc(input, output, capacity);
    case Codec::kBlosc2Frame:
      return decode_blosc2_frame(input, output, capacity);
    case Codec::kLzf:
      return decode_lzf(input, output, capacity);
    case Codec::kShuffle:
      return unshuffle(stage.parameter, input, output, capacity);
    case Codec::kBrotli:
      return decode_brotli(input, output, capacity);
    case Codec::kCast:
    case Codec::kDelta:
    case Codec::kScaleOffset:
      return undo_filter(stage, input, output, capacity);
    case Codec::kBzip2:
    case Codec::kSnappy:
    case Codec::kXz:
      throw NoDecoder("such");
    default:
      return copy_out(verify(stage, input), output, capacity);
  }
}

std::atomic<FallbackDecoder> fallback_decoder{nullptr};

bool decodes_sample(Codec codec, std::string_view sample) {
  std::byte output[16];
  try {
    const ByteView input{reinterpret_cast<const std::byte*>(sample.data()), sample.size()};
    return decode_natively({codec}, input, output, sizeof output) == 4 &&
           !std::memcmp(output, "fast", 4);
  } catch (const ReadError&) {
    return false;
  }
}

}  // namespace

bool is_available(Codec codec) {
  using namespace std::string_view_literals;
  switch (codec) {
    case Codec::kZlib:
      return decodes_sample(codec, "\x78\x9c\x4b\x4b\x2c\x2e\x01\x00\x04\x19\x01\xaf"sv);
    case Codec::kGzip:
    case Codec::kDeflate:
    case Codec::kExpectCrc32:
      return decodes_sample(Codec::kDeflate, "\x4b\x4b\x2c\x2e\x01\x00"sv);
    case Codec::kZstd:
      return decodes_sample(codec, "\x28\xb5\x2f\xfd\x20\x04\x21\x00\x00\x66\x61\x73\x74"sv);
    case Codec::kLz4Sized:
    case Codec::kLz4Hdf5:
      return decodes_sample(Codec::kLz4Sized, "\x04\x00\x00\x00\x40\x66\x61\x73\x74"sv);
    case Codec::kBlosc:
    case Codec::kBlosc2Frame:
      return decodes_sample(Codec::kBlosc,
                            "\x02\x01\x33\x01\x04\x00\x00\x00\x04\x00\x00\x00\x14\x00\x00\x00"
                            "fast"sv);
    case Codec::kBrotli:
      return decodes_sample(codec, "\x8b\x01\x80\x66\x61\x73\x74\x03"sv);
    default:
      return codec < Codec::kBzip2 || codec > Codec::kXz;
  }
}

void set_fallback_decoder(FallbackDecoder decoder) { fallback_decoder.store(decoder); }

std::size_t decode(Stage stage, ByteView input, std::byte* output, std::size_t capacity) {
  try {
    return decode_natively(stage, input, output, capacity);
  } catch (const NoDecoder&) {
    const auto fallback = fallback_decoder.load();
    if (!fallback) throw;
    return fallback(stage.codec, input, output, capacity);
  }
}

void decode_chain(const std::vector<Stage>& stages, std::uint32_t skipped, ByteView input,
                  std::byte* output, std::size_t size_bytes) {
  auto& between = FASTLOADER_PER_THREAD(std::array<Buffer, 2>);
  const auto is_skipped = [&](std::size_t i) { return i < 32 && (skipped >> i & 1); };
  // The last stage that writes anything goes straight to `output`, unless a checksum is inside it.
  std::size_t last = stages.size();
  for (std::size_t i = 0; i < stages.size(); ++i) {
    if (!is_skipped(i) && stages[i].codec != Codec::kExpectCrc32) last = i;
  }
  int turn = 0;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    if (is_skipped(i)) continue;
    if (is_check(stages[i].codec)) {
      input = verify(stages[i], input);
      continue;
    }
    const std::size_t capacity = i == last ? size_bytes : encoded_bound(size_bytes);
    std::byte* target = i == last ? output : between[turn++ % 2].resize(capacity);
    input = {target, decode(stages[i], input, target, capacity)};
  }
  if (input.size != size_bytes) throw_wrong_size(input.size, size_bytes);
  if (input.data != output) copy_out(input, output, size_bytes);
  for (auto& buffer : between) buffer.release_if_large();
}

}  // namespace fastloader::read
