// ImageFilter's kernels of three by three. A change of sharpness begins with one.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/image/pixels.h"

namespace fastloader::image::convolve {

// The first three weights are for the row below. The outermost pixels stay as they are.
inline void run(const Raster& input, std::array<float, 9> weights, float divisor, float offset,
                const Raster& output) {
  output.require_like(input);
  for (float& weight : weights) {
    weight /= divisor;
    if (!(std::abs(weight) + std::abs(offset) < 1e5f)) throw Unusual("its weights are very large");
  }
  const int size = input.row_bytes(), step = input.pixel_bytes, width = input.width;
  const float start = offset + 0.5f;
  for (int y = 0; y < input.height; ++y) {
    std::uint8_t* __restrict into = output.rows[y];
    std::memcpy(into, input.rows[y], size);
    if (y == 0 || y == input.height - 1) continue;
    const std::uint8_t* const rows[] = {input.rows[y + 1], input.rows[y], input.rows[y - 1]};
    for (int i = step; i < size - step; ++i) {
      float sum = start;
      for (int k = 0; k < 3; ++k) {
        const std::uint8_t* const row = rows[k];
        sum += row[i - step] * weights[3 * k] + row[i] * weights[3 * k + 1] +
               row[i + step] * weights[3 * k + 2];
      }
      into[i] = static_cast<std::uint8_t>(std::clamp(static_cast<int>(sum), 0, 255));
    }
    if (input.bands != 3) continue;
    for (int x = 1; x < width - 1; ++x) store_pixel(into, x, load_pixel(into, x) & ~kUnusedByte);
  }
}

}  // namespace fastloader::image::convolve
