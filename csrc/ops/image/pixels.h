// What the parts of the image operations share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace fastloader::image {

// Red, green, blue and one unused byte, as Pillow holds them. A grey image uses the first.
constexpr int kPixelBytes = 4;

struct Size {
  std::int64_t width = 0, height = 0;

  bool operator==(const Size& other) const {
    return width == other.width && height == other.height;
  }
};

struct Span {
  int begin = 0, end = 0;

  int size() const { return end - begin; }
};

struct Window {
  Span x, y;
};

// A view. Its rows may run backwards.
struct Pixels {
  const std::uint8_t* data = nullptr;
  std::ptrdiff_t stride_bytes = 0;
  int width = 0, height = 0;

  const std::uint8_t* row(int y) const { return data + y * stride_bytes; }
  Pixels within(Window part) const {
    return {row(part.y.begin) + part.x.begin * kPixelBytes, stride_bytes, part.x.size(),
            part.y.size()};
  }
};

// An image's memory as Pillow holds it. The rows of a large one lie in several blocks.
struct Raster {
  std::uint8_t* const* rows;
  int width, height;
  int pixel_bytes;  // 1 or 4.
  int bands;  // With three, a pixel's last byte is unused. It can still be seen, so it is kept.

  Size size() const { return {width, height}; }
  int row_bytes() const { return width * pixel_bytes; }
  void require(Size wanted, int wanted_pixel_bytes) const {
    if (!(size() == wanted) || pixel_bytes != wanted_pixel_bytes) {
      throw std::invalid_argument("an image has the wrong size or mode");
    }
  }
  void require_like(const Raster& other) const { require(other.size(), other.pixel_bytes); }
};

// A pixel of four bytes as one number, with the first byte lowest.
inline std::uint32_t load_pixel(const std::uint8_t* row, int x) {
  std::uint32_t pixel;
  std::memcpy(&pixel, row + std::size_t(x) * kPixelBytes, sizeof pixel);
  return pixel;
}
inline void store_pixel(std::uint8_t* row, int x, std::uint32_t pixel) {
  std::memcpy(row + std::size_t(x) * kPixelBytes, &pixel, sizeof pixel);
}
constexpr std::uint32_t kUnusedByte = 0xff000000;

// Only the library can say what comes of this image. The text says why.
struct Unusual : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace fastloader::image
