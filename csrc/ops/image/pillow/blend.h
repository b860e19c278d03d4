// Image.blend, which is behind changes of brightness, contrast, colour and sharpness.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/image/pixels.h"
#include "os/compiler.h"

#ifdef FASTLOADER_X86
#include <immintrin.h>
#endif

namespace fastloader::image::blend {

#ifdef FASTLOADER_X86
FASTLOADER_TARGET("avx2") inline __m256 eight_floats(const std::uint8_t* bytes) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
}

// Returns how many bytes it has done.
FASTLOADER_TARGET("avx2")
inline int row_avx2(const std::uint8_t* from, const std::uint8_t* to, float share, int size,
                    std::uint8_t* into) {
  int done = 0;
  for (; done + 32 <= size; done += 32) {
    __m256i parts[4];
    for (int i = 0; i < 4; ++i) {
      const __m256 start = eight_floats(from + done + 8 * i), end = eight_floats(to + done + 8 * i);
      const __m256 way = _mm256_mul_ps(_mm256_set1_ps(share), _mm256_sub_ps(end, start));
      parts[i] = _mm256_cvttps_epi32(_mm256_add_ps(start, way));
    }
    const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(parts[0], parts[1]),
                                              _mm256_packs_epi32(parts[2], parts[3]));
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(into + done),
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
  return done;
}
#endif

inline void run(const Raster& first, const Raster& second, float share, const Raster& output) {
  first.require_like(output);
  second.require_like(output);
  if (!(std::abs(share) < 1e6f)) throw Unusual("its alpha is very large");
  const int size = output.row_bytes();
  for (int y = 0; y < output.height; ++y) {
    const std::uint8_t *from = first.rows[y], *to = second.rows[y];
    std::uint8_t* __restrict into = output.rows[y];
    int i = 0;
#ifdef FASTLOADER_X86
    if (os::uses_avx2()) i = row_avx2(from, to, share, size, into);
#endif
    for (; i < size; ++i) {
      const float start = from[i], end = to[i];
      into[i] = static_cast<std::uint8_t>(
          std::clamp(static_cast<int>(start + share * (end - start)), 0, 255));
    }
  }
}

}  // namespace fastloader::image::blend
