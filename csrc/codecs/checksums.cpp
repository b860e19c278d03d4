#include <algorithm>
#include <array>

#include "codecs/codecs.h"
#include "os/compiler.h"

#if defined(FASTLOADER_X86)
#include <nmmintrin.h>
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace fastloader::read {
namespace {

constexpr std::array<std::uint32_t, 256> make_crc32c_table() {
  constexpr std::uint32_t kReflectedPolynomial = 0x82f63b78;
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? kReflectedPolynomial : 0);
    table[byte] = crc;
  }
  return table;
}

constexpr auto kCrc32cTable = make_crc32c_table();

// Each variant takes whole words off the front of `bytes`, where the processor can.
#if defined(FASTLOADER_X86)

FASTLOADER_TARGET("sse4.2") std::uint32_t crc32c_sse(std::uint64_t crc, ByteView& bytes) {
  const std::size_t whole = bytes.size / 8 * 8;
  for (std::size_t at = 0; at < whole; at += 8) {
    std::uint64_t word;
    std::memcpy(&word, bytes.data + at, 8);
    crc = _mm_crc32_u64(crc, word);
  }
  bytes = {bytes.data + whole, bytes.size - whole};
  return static_cast<std::uint32_t>(crc);
}

std::uint32_t crc32c_words(std::uint32_t crc, ByteView& bytes) {
  return os::has_sse42() ? crc32c_sse(crc, bytes) : crc;
}

#elif defined(__ARM_FEATURE_CRC32)

std::uint32_t crc32c_words(std::uint32_t crc, ByteView& bytes) {
  for (; bytes.size >= 8; bytes.data += 8, bytes.size -= 8) {
    crc = __crc32cd(crc, load_little<std::uint64_t>(bytes.data));
  }
  return crc;
}

#else

std::uint32_t crc32c_words(std::uint32_t crc, ByteView&) { return crc; }

#endif

}  // namespace

std::uint32_t crc32c(ByteView bytes) {
  std::uint32_t crc = crc32c_words(~std::uint32_t{0}, bytes);
  for (std::size_t i = 0; i < bytes.size; ++i) {
    crc = crc >> 8 ^ kCrc32cTable[(crc ^ static_cast<std::uint32_t>(bytes.data[i])) & 0xff];
  }
  return ~crc;
}

// HDF5's variant: big-endian words, an odd byte padded with zero, and sums in ones' complement,
// where only a sum of nothing but zeros is 0.
std::uint32_t fletcher32(ByteView bytes) {
  constexpr std::size_t kBlockWords = 1 << 16;  // Few enough that 64 bits cannot overflow.
  const auto reduce = [](std::uint64_t sum) { return sum == 0 ? 0 : (sum - 1) % 0xffff + 1; };
  std::uint64_t low = 0, high = 0;
  const std::size_t words = bytes.size / 2;
  for (std::size_t first = 0; first < words; first += kBlockWords) {
    for (std::size_t i = first; i < std::min(words, first + kBlockWords); ++i) {
      low += load_big<std::uint32_t>(bytes.data + 2 * i, 2);
      high += low;
    }
    low = reduce(low);
    high = reduce(high);
  }
  if (bytes.size % 2) {
    low += static_cast<std::uint64_t>(bytes.data[bytes.size - 1]) << 8;
    high += low;
  }
  return static_cast<std::uint32_t>(reduce(high) << 16 | reduce(low));
}

}  // namespace fastloader::read
