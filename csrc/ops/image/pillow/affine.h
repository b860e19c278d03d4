// Image.transform with an affine matrix, which is also how Pillow rotates and resizes by nearest.
//
// The matrix takes the centre of an output pixel to its place in the input. The order of the
// floating-point operations is Pillow's, since it decides roundings.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "ops/image/pixels.h"
#include "os/compiler.h"

#ifdef FASTLOADER_X86
#include <immintrin.h>
#endif

namespace fastloader::image::affine {

using Matrix = std::array<double, 6>;

constexpr double kFarthest = 32000;  // Pillow's fixed point ends soon after.
constexpr int kRun = 32;             // So many pixels are interpolated together.

template <int kBytes>
std::uint32_t pixel_at(const std::uint8_t* row, int x) {
  return kBytes == 1 ? row[x] : load_pixel(row, x);
}

template <int kBytes>
void put(std::uint8_t* row, int x, std::uint32_t pixel) {
  if constexpr (kBytes == 1) row[x] = static_cast<std::uint8_t>(pixel);
  if constexpr (kBytes != 1) store_pixel(row, x, pixel);
}

// Where each output of an axis comes from, or -1. Pillow adds up its steps, with their errors.
inline std::vector<int> nearest_places(double offset, double step, int outputs, int inputs) {
  std::vector<int> places(outputs);
  double place = offset + step * 0.5;
  for (int& each : places) {
    each = place >= 0 && place < inputs ? static_cast<int>(place) : -1;
    place += step;
  }
  return places;
}

template <int kBytes>
void scale(const Raster input, const Matrix& m, std::uint32_t fill, const Raster output) {
  const auto columns = nearest_places(m[2], m[0], output.width, input.width);
  const auto rows = nearest_places(m[5], m[4], output.height, input.height);
  // The columns that lie inside are one stretch.
  const auto is_inside = [](int place) { return place >= 0; };
  const int* const column = columns.data();
  const int* const first = std::find_if(column, column + output.width, is_inside);
  const Span inside{int(first - column),
                    int(std::find_if_not(first, column + output.width, is_inside) - column)};
  for (int y = 0; y < output.height; ++y) {
    std::uint8_t* __restrict into = output.rows[y];
    if (y > 0 && rows[y] == rows[y - 1]) {
      std::memcpy(into, output.rows[y - 1], output.row_bytes());
      continue;
    }
    const Span copied = rows[y] < 0 ? Span{} : inside;
    const std::uint8_t* __restrict from = input.rows[std::max(rows[y], 0)];
    for (int x = 0; x < copied.begin; ++x) put<kBytes>(into, x, fill);
    for (int x = copied.begin; x < copied.end; ++x)
      put<kBytes>(into, x, pixel_at<kBytes>(from, column[x]));
    for (int x = copied.end; x < output.width; ++x) put<kBytes>(into, x, fill);
  }
}

// It steps in fixed point, with 16 bits after the point.
template <int kBytes>
void turn(const Raster input, const Matrix& m, std::uint32_t fill, const Raster output) {
  const auto fixed = [](double value) { return static_cast<int>(std::floor(value * 65536 + 0.5)); };
  const int x_across = fixed(m[0]), x_down = fixed(m[1]), y_across = fixed(m[3]),
            y_down = fixed(m[4]);
  const int x_first = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5),
            y_first = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5);
  for (int y = 0; y < output.height; ++y) {
    std::uint8_t* __restrict into = output.rows[y];
    const int x_start = x_first + y * x_down, y_start = y_first + y * y_down;
    const auto is_inside = [&](int x) {
      return unsigned((x_start + x * x_across) >> 16) < unsigned(input.width) &&
             unsigned((y_start + x * y_across) >> 16) < unsigned(input.height);
    };
    // A line enters the image once, and leaves it once.
    int x = 0, end = output.width;
    for (; x < end && !is_inside(x); ++x) put<kBytes>(into, x, fill);
    for (; x < end && !is_inside(end - 1); --end) put<kBytes>(into, end - 1, fill);
    for (std::int64_t from_x = x_start + x * x_across, from_y = y_start + x * y_across; x < end;
         ++x, from_x += x_across, from_y += y_across) {
      put<kBytes>(into, x,
                  pixel_at<kBytes>(input.rows[from_y >> 16], static_cast<int>(from_x >> 16)));
    }
  }
}

// The value at `share` of the way between the middle two of these.
template <int kTaps, class Number>
double between(const Number (&v)[4], double share) {
  if constexpr (kTaps == 1) return v[0];
  if constexpr (kTaps == 2) return v[0] + (v[1] - v[0]) * share;
  const double slope = v[2] - v[0], bend = 2 * (v[0] - v[1]) + v[2] - v[3];
  const double twist = v[1] - v[0] - v[2] + v[3];
  return v[1] + share * (slope + share * (bend + share * twist));
}

// Along one axis, where a run of outputs lies among the centres of the input's pixels.
struct Places {
  void find(int first, double across, double down, double offset) {
    for (int i = 0; i < kRun; ++i) {
      const double place = across * (first + i + 0.5) + down + offset;
      const double floor = std::floor(place - 0.5);
      within[i] = static_cast<int>(std::floor(place));
      before[i] = static_cast<int>(floor);
      share[i] = place - 0.5 - floor;
    }
  }
  // They do on one axis of a shear or a shift, which then needs no interpolation.
  bool lie_on_centres() const {
    return std::all_of(share, share + kRun, [](double each) { return each == 0; });
  }

  int within[kRun], before[kRun];  // The pixel that it lies in, and the last centre up to it.
  double share[kRun];
};

// The taps of one output begin at `left` and `top`. Those beyond an edge repeat it.
struct Taps {
  int left, top;
  double across, down;
};

template <int kBytes, int kAcross, int kDown>
std::uint32_t interpolated(const Raster& input, const Taps& taps) {
  std::uint32_t pixel = 0;
  for (int band = 0; band < input.bands; ++band) {
    double rows[4] = {};
    for (int down = 0; down < kDown; ++down) {
      const std::uint8_t* const row = input.rows[std::clamp(taps.top + down, 0, input.height - 1)];
      int values[4] = {};
      for (int across = 0; across < kAcross; ++across) {
        values[across] = row[std::clamp(taps.left + across, 0, input.width - 1) * kBytes + band];
      }
      rows[down] = between<kAcross>(values, taps.across);
    }
    pixel |= std::uint32_t(std::clamp(static_cast<int>(between<kDown>(rows, taps.down)), 0, 255))
             << 8 * band;
  }
  return pixel;
}

#ifdef FASTLOADER_X86
// These do the same for the four bytes of a pixel at once, where no tap lies beyond an edge.
template <int kTaps>
FASTLOADER_TARGET("avx2")
inline __m256d between_avx2(const __m256d (&v)[4], double part) {
  if constexpr (kTaps == 1) return v[0];
  const __m256d share = _mm256_set1_pd(part), rise = _mm256_sub_pd(v[1], v[0]);
  if constexpr (kTaps == 2) return _mm256_add_pd(v[0], _mm256_mul_pd(rise, share));
  const __m256d bend = _mm256_sub_pd(_mm256_sub_pd(v[2], _mm256_add_pd(rise, rise)), v[3]);
  __m256d sum = _mm256_add_pd(_mm256_sub_pd(rise, v[2]), v[3]);
  sum = _mm256_add_pd(bend, _mm256_mul_pd(share, sum));
  sum = _mm256_add_pd(_mm256_sub_pd(v[2], v[0]), _mm256_mul_pd(share, sum));
  return _mm256_add_pd(v[1], _mm256_mul_pd(share, sum));
}

template <int kAcross, int kDown>
FASTLOADER_TARGET("avx2")
inline std::uint32_t interpolated_avx2(const Raster& input, const Taps& taps) {
  __m256d rows[4] = {};
  for (int down = 0; down < kDown; ++down) {
    __m256d values[4] = {};
    for (int across = 0; across < kAcross; ++across) {
      const auto pixel =
          static_cast<int>(load_pixel(input.rows[taps.top + down], taps.left + across));
      values[across] = _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(pixel)));
    }
    rows[down] = between_avx2<kAcross>(values, taps.across);
  }
  const __m128i whole = _mm256_cvttpd_epi32(between_avx2<kDown>(rows, taps.down));
  return _mm_cvtsi128_si32(_mm_packus_epi16(_mm_packs_epi32(whole, whole), whole));
}
#endif

template <int kBytes, int kAcross, int kDown>
void interpolate_run(const Raster input, const Places& xs, const Places& ys, int count,
                     std::uint32_t fill, std::uint8_t* into) {
  const std::uint32_t unused = input.bands == 3 ? kUnusedByte : 0;  // It keeps the fill's.
#ifdef FASTLOADER_X86
  const bool is_wide = kBytes == kPixelBytes && os::uses_avx2();
  const unsigned lefts = is_wide ? std::max(input.width - kAcross + 1, 0) : 0;
  const unsigned tops = std::max(input.height - kDown + 1, 0);
#endif
  for (int i = 0; i < count; ++i) {
    const Taps taps{xs.before[i] - (kAcross == 4), ys.before[i] - (kDown == 4), xs.share[i],
                    ys.share[i]};
#ifdef FASTLOADER_X86
    if (unsigned(taps.left) < lefts && unsigned(taps.top) < tops) {
      put<kBytes>(into, i,
                  (interpolated_avx2<kAcross, kDown>(input, taps) & ~unused) | (fill & unused));
      continue;
    }
#endif
    const bool is_inside = unsigned(xs.within[i]) < unsigned(input.width) &&
                           unsigned(ys.within[i]) < unsigned(input.height);
    put<kBytes>(
        into, i,
        is_inside ? interpolated<kBytes, kAcross, kDown>(input, taps) | (fill & unused) : fill);
  }
}

template <int kBytes, int kTaps>
void interpolate(const Raster input, const Matrix& m, std::uint32_t fill, const Raster output) {
  Places xs, ys;
  for (int y = 0; y < output.height; ++y) {
    for (int first = 0; first < output.width; first += kRun) {
      const int count = std::min(kRun, output.width - first);
      xs.find(first, m[0], m[1] * (y + 0.5), m[2]);
      ys.find(first, m[3], m[4] * (y + 0.5), m[5]);
      std::uint8_t* const into = output.rows[y] + first * kBytes;
      if (ys.lie_on_centres()) {
        interpolate_run<kBytes, kTaps, 1>(input, xs, ys, count, fill, into);
      } else if (xs.lie_on_centres()) {
        interpolate_run<kBytes, 1, kTaps>(input, xs, ys, count, fill, into);
      } else {
        interpolate_run<kBytes, kTaps, kTaps>(input, xs, ys, count, fill, into);
      }
    }
  }
}

template <int kBytes>
void transform(const Raster& input, const Matrix& m, int taps, std::uint32_t fill,
               const Raster& output) {
  if (taps == 4) return interpolate<kBytes, 4>(input, m, fill, output);
  if (taps == 2) return interpolate<kBytes, 2>(input, m, fill, output);
  if (m[1] == 0 && m[3] == 0) return scale<kBytes>(input, m, fill, output);
  turn<kBytes>(input, m, fill, output);
}

// `taps` is 1 for nearest, 2 for bilinear and 4 for bicubic. What lies outside becomes `fill`.
inline void run(const Raster& input, Matrix matrix, int taps, std::uint32_t fill,
                const Raster& output) {
  output.require(output.size(), input.pixel_bytes);
  const bool only_scales = taps == 1 && matrix[1] == 0 && matrix[3] == 0;
  for (const int row : {0, 3}) {
    const double across = matrix[row] * output.width, down = matrix[row + 1] * output.height;
    if (!only_scales &&
        !(std::abs(across) + std::abs(down) + std::abs(matrix[row + 2]) < kFarthest)) {
      throw Unusual("its matrix reaches very far");
    }
  }
  if (input.pixel_bytes == 1) return transform<1>(input, matrix, taps, fill, output);
  transform<kPixelBytes>(input, matrix, taps, fill, output);
}

}  // namespace fastloader::image::affine
