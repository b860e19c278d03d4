// Image.tobytes, which is how an image becomes a NumPy array or a tensor.
#pragma once

#include "ops/image/pixels.h"
#include "os/compiler.h"

#ifdef FASTLOADER_X86
#include <immintrin.h>
#endif

namespace fastloader::image::pack {

#ifdef FASTLOADER_X86
// Returns how many pixels it has done. Each store has spare bytes, which the next overwrites.
FASTLOADER_TARGET("avx2")
inline int row_avx2(const std::uint8_t* from, int width, std::uint8_t* into) {
  const __m128i closed_up = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
  int x = 0;
  for (; x + 6 <= width; x += 4, from += 16, into += 12) {
    const __m128i four = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(into), _mm_shuffle_epi8(four, closed_up));
  }
  return x;
}
#endif

// It leaves out the unused byte of each pixel.
inline void rgb_row(const std::uint8_t* from, int width, std::uint8_t* into) {
  int x = 0;
#ifdef FASTLOADER_X86
  if (os::uses_avx2()) x = row_avx2(from, width, into);
#endif
  for (; x < width; ++x) std::memcpy(into + 3 * x, from + kPixelBytes * x, 3);
}

#ifdef FASTLOADER_X86
// Returns how many pixels it has done. Each load has spare bytes, which are of the next pixels.
FASTLOADER_TARGET("avx2")
inline int widen_avx2(const std::uint8_t* from, int width, std::uint8_t* into) {
  const __m128i spread = _mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0);
  const __m128i unused = _mm_set1_epi32(static_cast<int>(kUnusedByte));
  int x = 0;
  for (; x + 6 <= width; x += 4, from += 12, into += 16) {
    const __m128i four = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(into),
                     _mm_or_si128(_mm_shuffle_epi8(four, spread), unused));
  }
  return x;
}
#endif

// It undoes rgb_row().
inline void widen_row(const std::uint8_t* from, int width, std::uint8_t* into) {
  int x = 0;
#ifdef FASTLOADER_X86
  if (os::uses_avx2()) x = widen_avx2(from, width, into);
#endif
  for (; x < width; ++x) {
    std::memcpy(into + kPixelBytes * x, from + 3 * x, 3);
    into[kPixelBytes * x + 3] = 255;
  }
}

// `output` has room for each band of each pixel.
inline void run(const Raster& input, std::uint8_t* output) {
  const std::size_t row_bytes = std::size_t(input.width) * input.bands;
  for (int y = 0; y < input.height; ++y, output += row_bytes) {
    if (input.bands == 3) rgb_row(input.rows[y], input.width, output);
    if (input.bands != 3) std::memcpy(output, input.rows[y], row_bytes);
  }
}

}  // namespace fastloader::image::pack
