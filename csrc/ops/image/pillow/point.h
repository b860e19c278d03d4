// Image.point and Image.histogram, of which posterising, solarising and equalising are made.
#pragma once

#include <string>
#include <vector>

#include "ops/image/pixels.h"

namespace fastloader::image::point {

// The table has 256 entries for each band of a grey or an RGB image.
inline void look_up(const Raster& input, std::string_view table, const Raster& output) {
  output.require_like(input);
  if (table.size() != (input.pixel_bytes == 1 ? 256 : 768)) throw Unusual("its table is unusual");
  std::uint32_t entries[768];
  for (std::size_t i = 0; i < table.size(); ++i)
    entries[i] = std::uint8_t(table[i]) << (i / 256 * 8);
  const int width = input.width;
  for (int y = 0; y < input.height; ++y) {
    const std::uint8_t* from = input.rows[y];
    std::uint8_t* __restrict into = output.rows[y];
    if (input.pixel_bytes == 1) {
      for (int x = 0; x < width; ++x) into[x] = static_cast<std::uint8_t>(entries[from[x]]);
      continue;
    }
    for (int x = 0; x < width; ++x, from += kPixelBytes) {
      store_pixel(into, x, entries[from[0]] | entries[256 + from[1]] | entries[512 + from[2]]);
    }
  }
}

// Neighbours are often equal, and one count would have to wait for the last. So they count apart.
inline std::vector<std::uint64_t> histogram(const Raster& input) {
  constexpr int kApart = 8;
  if (std::int64_t{input.width} * input.height > UINT32_MAX) throw Unusual("it is very large");
  std::uint32_t counts[kApart][256] = {};
  const int size = input.row_bytes();
  for (int y = 0; y < input.height; ++y) {
    const std::uint8_t* const row = input.rows[y];
    int i = 0;
    for (; i + kApart <= size; i += kApart) {
      for (int k = 0; k < kApart; ++k) {
        if (k % kPixelBytes < 3 || input.bands != 3) ++counts[k][row[i + k]];
      }
    }
    for (; i < size; ++i) ++counts[i % kApart][row[i]];
  }
  std::vector<std::uint64_t> totals(256 * input.bands);
  for (int k = 0; k < kApart; ++k) {
    const int band = k % input.pixel_bytes;
    for (int value = 0; value < 256 && band < input.bands; ++value)
      totals[band * 256 + value] += counts[k][value];
  }
  return totals;
}

}  // namespace fastloader::image::point
