// Image.convert among grey, RGB and HSV. A shift of hue goes there and back.
//
// Pillow takes longer ways, partly in doubles. A test shows that these agree for every colour.
#pragma once

#include <algorithm>

#include "ops/image/pixels.h"

namespace fastloader::image::colours {

// It has no branch, so that the compiler can do eight pixels at once.
inline int either(bool condition, int chosen, int otherwise) {
  return (chosen & -int{condition}) | (otherwise & ~-int{condition});
}

inline std::uint32_t hsv_of(int red, int green, int blue) {
  const int most = std::max(red, std::max(green, blue));
  const int range = most - std::min(red, std::min(green, blue));
  // The brightest channel says around which sixth of the circle the hue lies. The brighter of the
  // other two says on which side of it, and how far.
  const bool is_red = red == most, is_green = green == most;
  const int sixths = either(is_red, 0, either(is_green, 2, 4));
  const int back = either(is_red, blue, either(is_green, red, green));
  const int on = either(is_red, green, either(is_green, blue, red));
  const int side = either(on >= back, 1, -1);
  const float short_by = float(side * (most - std::max(back, on))) / float(std::max(range, 1));
  const float turns = (float(either(range > 0, sixths + side, 0)) - short_by) / 6;
  const float hue = turns + float(turns < 0), saturation = float(range) / float(std::max(most, 1));
  return static_cast<int>(hue * 255) | static_cast<int>(saturation * 255) << 8 | most << 16;
}

inline std::uint32_t rgb_of(int hue, int saturation, int value) {
  const auto by_255 = [](int number) { return (number * 257 + 257) >> 16; };  // Below 65,535.
  const int sixth = by_255(hue * 6), along = hue * 6 - sixth * 255;
  const int least = by_255(value * (255 - saturation) + 127);
  const int kept = 255 * 255 - saturation * either(sixth & 1, along, 255 - along);
  const auto middle = static_cast<int>((float(value) * float(kept) + 255 * 255 / 2) / (255 * 255));
  // Each channel is at its highest for two sixths of the circle, and at its lowest for two.
  const auto channel = [&](int sixths_on) {
    const int at = sixth + sixths_on - either(sixth + sixths_on > 5, 6, 0);
    return either(at < 2, value, either(at == 2, middle, either(at < 5, least, middle)));
  };
  const int red = channel(1), green = channel(5 - either(sixth == 6, 6, 0)), blue = channel(3);
  return red | green << 8 | blue << 16;
}

template <std::uint32_t (*kConvert)(int, int, int)>
void each_pixel(const Raster& input, const Raster& output) {
  input.require(output.size(), kPixelBytes);
  output.require_like(input);
  const int width = input.width;
  for (int y = 0; y < input.height; ++y) {
    const std::uint8_t* from = input.rows[y];
    std::uint8_t* __restrict into = output.rows[y];
    for (int x = 0; x < width; ++x) {
      const std::uint32_t pixel = load_pixel(from, x);
      store_pixel(
          into, x,
          kConvert(pixel & 255, pixel >> 8 & 255, pixel >> 16 & 255) | (pixel & kUnusedByte));
    }
  }
}

inline void rgb_to_hsv(const Raster& input, const Raster& output) {
  each_pixel<hsv_of>(input, output);
}
inline void hsv_to_rgb(const Raster& input, const Raster& output) {
  each_pixel<rgb_of>(input, output);
}

// The weights are those of ITU-R 601, in 65,536ths.
inline void rgb_to_grey(const Raster& input, const Raster& output) {
  input.require(output.size(), kPixelBytes);
  output.require(input.size(), 1);
  const int width = input.width;
  for (int y = 0; y < input.height; ++y) {
    const std::uint8_t* from = input.rows[y];
    std::uint8_t* __restrict into = output.rows[y];
    for (int x = 0; x < width; ++x) {
      const std::uint32_t pixel = load_pixel(from, x);
      const std::uint32_t sum =
          (pixel & 255) * 19595 + (pixel >> 8 & 255) * 38470 + (pixel >> 16 & 255) * 7471;
      into[x] = static_cast<std::uint8_t>((sum + 32768) >> 16);
    }
  }
}

inline void grey_to_rgb(const Raster& input, const Raster& output) {
  input.require(output.size(), 1);
  output.require(input.size(), kPixelBytes);
  const int width = input.width;
  for (int y = 0; y < input.height; ++y) {
    const std::uint8_t* from = input.rows[y];
    std::uint8_t* __restrict into = output.rows[y];
    for (int x = 0; x < width; ++x) store_pixel(into, x, from[x] * 0x010101u | kUnusedByte);
  }
}

}  // namespace fastloader::image::colours
