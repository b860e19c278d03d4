// The fastest multiply takes pairs of 16-bit numbers, and a weight has up to 23 bits. So each is
// split into its low byte and the rest, and the two sums are joined at the end, exactly.
#include "ops/image/kernels.h"
#include "os/compiler.h"
#include "os/os.h"

#if defined(FASTLOADER_X86)
#include <immintrin.h>

#include <algorithm>
#include <cstring>

#define FASTLOADER_AVX2 FASTLOADER_TARGET("avx2")

namespace fastloader::image {
namespace {

// The weights of two neighbouring taps.
struct Pair {
  std::int16_t high[2], low[2];
};

const Pair* split(const Weights& weights) {
  auto& pairs = FASTLOADER_PER_THREAD(std::vector<Pair>);
  pairs.resize(weights.values.size() / 2);
  const std::int32_t* values = weights.values.data();
  const auto high = [](std::int32_t value) { return static_cast<std::int16_t>(value >> 8); };
  const auto low = [](std::int32_t value) { return static_cast<std::int16_t>(value & 255); };
  for (Pair& pair : pairs) {
    pair = {{high(values[0]), high(values[1])}, {low(values[0]), low(values[1])}};
    values += 2;
  }
  return pairs.data();
}

template <class Vector = __m256i>
const Vector* vector_at(const void* address) {
  return static_cast<const Vector*>(address);
}

FASTLOADER_AVX2 inline __m256i everywhere(const std::int16_t (&halves)[2]) {
  std::int32_t both;
  std::memcpy(&both, halves, sizeof both);
  return _mm256_set1_epi32(both);
}

// Eight weighted sums.
struct Sums {
  FASTLOADER_AVX2 explicit Sums(__m256i half) : high(_mm256_setzero_si256()), low(half) {}

  FASTLOADER_AVX2 void add(__m256i neighbours, __m256i highs, __m256i lows) {
    high = _mm256_add_epi32(high, _mm256_madd_epi16(neighbours, highs));
    low = _mm256_add_epi32(low, _mm256_madd_epi16(neighbours, lows));
  }
  FASTLOADER_AVX2 __m256i shifted(__m256i precision) const {
    return _mm256_srav_epi32(_mm256_add_epi32(_mm256_slli_epi32(high, 8), low), precision);
  }

  __m256i high, low;
};

FASTLOADER_AVX2 inline __m256i clamped(__m256i a, __m256i b, __m256i c, __m256i d) {
  return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

// One output pixel of each of two rows.
FASTLOADER_AVX2 inline __m256i sum_along(const std::uint8_t* upper, const std::uint8_t* lower,
                                         const Pair* pairs, int pair_count, __m256i half,
                                         __m256i precision) {
  // Each channel of two pixels side by side, widened.
  const __m256i first_two = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
  const __m256i last_two = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1));
  Sums sums(half);
  for (; pair_count >= 2; pair_count -= 2, pairs += 2, upper += 16, lower += 16) {
    const __m256i four = _mm256_set_m128i(_mm_loadu_si128(vector_at<__m128i>(lower)),
                                          _mm_loadu_si128(vector_at<__m128i>(upper)));
    sums.add(_mm256_shuffle_epi8(four, first_two), everywhere(pairs[0].high),
             everywhere(pairs[0].low));
    sums.add(_mm256_shuffle_epi8(four, last_two), everywhere(pairs[1].high),
             everywhere(pairs[1].low));
  }
  if (pair_count > 0) {
    std::int64_t above, below;
    std::memcpy(&above, upper, sizeof above);
    std::memcpy(&below, lower, sizeof below);
    const __m256i two =
        _mm256_blend_epi32(_mm256_set1_epi64x(above), _mm256_set1_epi64x(below), 0xf0);
    sums.add(_mm256_shuffle_epi8(two, first_two), everywhere(pairs->high), everywhere(pairs->low));
  }
  return sums.shifted(precision);
}

// Two rows and four outputs at a time. At an edge, the last of them are done twice.
template <int kPairs>
FASTLOADER_AVX2 void resample_x_with(const Pixels input, const Weights& weights,
                                     std::uint8_t* output) {
  const int pair_count = kPairs ? kPairs : weights.taps / 2;
  const int width = static_cast<int>(weights.firsts.size());
  const std::size_t row_bytes = std::size_t(width) * kPixelBytes;
  const int* const firsts = weights.firsts.data();
  const Pair* const pairs = split(weights);
  const __m256i half = _mm256_set1_epi32(1 << (weights.precision - 1));
  const __m256i precision = _mm256_set1_epi32(weights.precision);
  for (int y = 0; y < input.height; y += 2) {
    const int next_y = std::min(y + 1, input.height - 1);
    const std::uint8_t *upper = input.row(y), *lower = input.row(next_y);
    for (int step = 0; step < width; step += 4) {
      const std::size_t x = std::min(step, width - 4);
      __m256i sums[4];
      for (int i = 0; i < 4; ++i) {
        const std::size_t at = std::size_t(firsts[x + i]) * kPixelBytes;
        sums[i] = sum_along(upper + at, lower + at, pairs + (x + i) * pair_count, pair_count, half,
                            precision);
      }
      const __m256i pixels = clamped(sums[0], sums[1], sums[2], sums[3]);
      std::uint8_t* const column = output + x * kPixelBytes;
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(column + next_y * row_bytes),
                           reinterpret_cast<__m128i*>(column + y * row_bytes), pixels);
    }
  }
}

// Eight pixels of a row at a time.
template <int kPairs>
FASTLOADER_AVX2 void resample_y_with(const Pixels input, const Weights& weights,
                                     std::uint8_t* output) {
  const int pair_count = kPairs ? kPairs : weights.taps / 2;
  const int row_bytes = input.width * kPixelBytes;
  const Pair* pairs = split(weights);
  const __m256i half = _mm256_set1_epi32(1 << (weights.precision - 1));
  const __m256i precision = _mm256_set1_epi32(weights.precision), zero = _mm256_setzero_si256();
  for (const int first : weights.firsts) {
    for (int step = 0; step < row_bytes; step += 32) {
      const int at = std::min(step, row_bytes - 32);
      Sums a(half), b(half), c(half), d(half);
      for (int pair = 0; pair < pair_count; ++pair) {
        const std::uint8_t* upper = input.row(first + 2 * pair) + at;
        const __m256i above = _mm256_loadu_si256(vector_at(upper));
        const __m256i below = _mm256_loadu_si256(vector_at(upper + input.stride_bytes));
        const __m256i highs = everywhere(pairs[pair].high), lows = everywhere(pairs[pair].low);
        const __m256i left = _mm256_unpacklo_epi8(above, below);
        const __m256i right = _mm256_unpackhi_epi8(above, below);
        a.add(_mm256_unpacklo_epi8(left, zero), highs, lows);
        b.add(_mm256_unpackhi_epi8(left, zero), highs, lows);
        c.add(_mm256_unpacklo_epi8(right, zero), highs, lows);
        d.add(_mm256_unpackhi_epi8(right, zero), highs, lows);
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(output + at),
                          clamped(a.shifted(precision), b.shifted(precision), c.shifted(precision),
                                  d.shifted(precision)));
    }
    pairs += pair_count;
    output += row_bytes;
  }
}

// The usual numbers of taps get loops that the compiler can unroll.
void resample_x(const Pixels& input, const Weights& weights, std::uint8_t* output) {
  constexpr decltype(&resample_x_with<0>) kByPairs[] = {resample_x_with<0>, resample_x_with<1>,
                                                        resample_x_with<2>, resample_x_with<3>,
                                                        resample_x_with<4>};
  if (weights.taps % 2 || weights.firsts.size() < 4) {
    return kPortableKernels.resample_x(input, weights, output);
  }
  kByPairs[weights.taps <= 8 ? weights.taps / 2 : 0](input, weights, output);
}

void resample_y(const Pixels& input, const Weights& weights, std::uint8_t* output) {
  constexpr decltype(&resample_y_with<0>) kByPairs[] = {resample_y_with<0>, resample_y_with<1>,
                                                        resample_y_with<2>};
  if (weights.taps % 2 || input.width < 8) {
    return kPortableKernels.resample_y(input, weights, output);
  }
  kByPairs[weights.taps <= 4 ? weights.taps / 2 : 0](input, weights, output);
}

FASTLOADER_AVX2 void mirror(const Pixels& view, std::uint8_t* output) {
  const Pixels input = view;
  if (input.width < 8) return kPortableKernels.mirror(input, output);
  const __m256i backwards = _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0);
  const int last = (input.width - 8) * kPixelBytes;
  for (int y = 0; y < input.height; ++y, output += last + 32) {
    for (int step = 0; step < last + 32; step += 32) {
      const int at = std::min(step, last);
      const __m256i eight = _mm256_loadu_si256(vector_at(input.row(y) + last - at));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(output + at),
                          _mm256_permutevar8x32_epi32(eight, backwards));
    }
  }
}

// Eight loads are quicker than the gather instruction: twice as quick on AMD's processors.
template <bool kStreams>
FASTLOADER_AVX2 void fill_planes(const Pixels input, const std::byte* table, std::byte* output) {
  for (int channel = 0; channel < 3; ++channel) {
    const auto* entries = reinterpret_cast<const int*>(table) + 256 * channel;
    for (int y = 0; y < input.height; ++y, output += input.width * 4) {
      for (int step = 0; step < input.width; step += 8) {
        const int at = std::min(step, input.width - 8) * 4;
        const std::uint8_t* const bytes = input.row(y) + at + channel;
        const __m256i values = _mm256_setr_epi32(
            entries[bytes[0]], entries[bytes[4]], entries[bytes[8]], entries[bytes[12]],
            entries[bytes[16]], entries[bytes[20]], entries[bytes[24]], entries[bytes[28]]);
        auto* const into = reinterpret_cast<__m256i*>(output + at);
        kStreams ? _mm256_stream_si256(into, values) : _mm256_storeu_si256(into, values);
      }
    }
  }
  if (kStreams) _mm_sfence();  // The release that hands the batch over does not order these stores.
}

void look_up_planes(const Pixels& input, const std::byte* table, std::byte* output) {
  if (input.width < 8) return kPortableKernels.look_up_planes(input, table, output);
  // A batch of such images does not stay in the cache, so its lines need not be read first.
  const bool is_large = std::int64_t{input.width} * input.height >= 96 * 96;
  const bool is_aligned =
      input.width % 8 == 0 && reinterpret_cast<std::uintptr_t>(output) % 32 == 0;
  (is_large && is_aligned ? fill_planes<true> : fill_planes<false>)(input, table, output);
}

}  // namespace

const Kernels* avx2_kernels() {
  static constexpr Kernels kKernels{resample_x, resample_y, mirror, look_up_planes};
  return os::uses_avx2() ? &kKernels : nullptr;
}

}  // namespace fastloader::image
#else
const fastloader::image::Kernels* fastloader::image::avx2_kernels() { return nullptr; }
#endif
