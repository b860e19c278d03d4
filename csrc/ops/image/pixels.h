// What the parts of the image operations share.
#pragma once

#include <cstddef>
#include <cstdint>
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

// Only the library can say what comes of this image. The text says why.
struct Unusual : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace fastloader::image
