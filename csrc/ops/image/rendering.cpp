#include "ops/image/rendering.h"

#include "ops/image/pillow/pack.h"
#include "os/os.h"
#include "storage/counters.h"

namespace fastloader::image {
namespace {

// Kept between images, since the first touch of fresh memory costs more than the work.
Renderer& renderer() { return FASTLOADER_PER_THREAD(Renderer); }
read::Buffer& decoded() { return FASTLOADER_PER_THREAD(read::Buffer); }

// `kStep` bytes lie between a row's pixels, and `channel_step` between a pixel's channels.
template <int kStep>
Pixels widened(const std::byte* data, Size size, std::ptrdiff_t channel_step, Window window) {
  const int width = window.x.size(), height = window.y.size();
  auto* const start =
      reinterpret_cast<std::uint8_t*>(decoded().resize(std::size_t(width) * height * kPixelBytes));
  std::uint8_t* __restrict into = start;
  for (int y = window.y.begin; y < window.y.end; ++y) {
    const auto* from =
        reinterpret_cast<const std::uint8_t*>(data) + (y * size.width + window.x.begin) * kStep;
    if constexpr (kStep == 3) {
      pack::widen_row(from, width, into);
      into += std::size_t(width) * kPixelBytes;
      continue;
    }
    for (int x = 0; x < width; ++x, from += kStep, into += kPixelBytes) {
      for (int channel = 0; channel < 3; ++channel) into[channel] = from[channel * channel_step];
      into[3] = 255;
    }
  }
  return {start, width * kPixelBytes, width, height};
}

Pixels pixels_of(const std::byte* data, const Bitmap& bitmap, Window window) {
  const Size size = bitmap.size;
  if (bitmap.packing == Packing::kRgb) return widened<3>(data, size, 1, window);
  if (bitmap.packing == Packing::kRgbx) {
    return Pixels{reinterpret_cast<const std::uint8_t*>(data), size.width * kPixelBytes}.within(
        window);
  }
  return widened<1>(data, size, bitmap.packing == Packing::kGrey ? 0 : size.width * size.height,
                    window);
}

Pixels pixels_of(const Raster& raster, Window window) {
  const int width = window.x.size(), height = window.y.size();
  const std::size_t left_bytes = std::size_t(window.x.begin) * raster.pixel_bytes;
  const auto address = [&](int y) {
    return reinterpret_cast<std::intptr_t>(raster.rows[window.y.begin + y]);
  };
  bool is_even = raster.pixel_bytes == kPixelBytes;
  for (int y = 1; y < height; ++y) is_even &= address(y) - address(y - 1) == raster.row_bytes();
  if (is_even) return {raster.rows[window.y.begin] + left_bytes, raster.row_bytes(), width, height};

  const std::size_t row_bytes = std::size_t(width) * kPixelBytes;
  auto* const start = reinterpret_cast<std::uint8_t*>(decoded().resize(row_bytes * height));
  for (int y = 0; y < height; ++y) {
    const std::uint8_t* __restrict from = raster.rows[window.y.begin + y] + left_bytes;
    std::uint8_t* __restrict into = start + y * row_bytes;
    if (raster.pixel_bytes == kPixelBytes) {
      std::memcpy(into, from, row_bytes);
    } else {
      for (int x = 0; x < width; ++x) store_pixel(into, x, from[x] * 0x010101u | kUnusedByte);
    }
  }
  return {start, width * kPixelBytes, width, height};
}

Window needed(const Moves& moves, Size input) {
  if (!(input == moves.input)) throw std::invalid_argument("the moves are for another size");
  return renderer().plan(moves);
}

}  // namespace

Pixels render(const Moves& moves, const Libjpeg& libjpeg, read::ByteView file,
              const JpegHeader& header) {
  const double start_s = os::monotonic_s();
  const Pixels part = libjpeg.decode(file, header, needed(moves, header.size), decoded());
  const double decoded_s = os::monotonic_s();
  const Pixels result = renderer().run(part);
  count_fixed_work(moves, header, (moves.fixed ? os::monotonic_s() : decoded_s) - start_s);
  return result;
}

void count_fixed_work(const Moves& moves, const JpegHeader& header, double seconds) {
  const Size size = moves.fixed ? moves.split().first.output : moves.input;
  read::fixed_work().seconds += seconds;
  read::fixed_work().size_bytes += size.width * size.height * (header.is_grey ? 1 : 3);
}

Pixels render(const Moves& moves, const std::byte* data, const Bitmap& bitmap) {
  return renderer().run(pixels_of(data, bitmap, needed(moves, bitmap.size)));
}

Pixels render(const Moves& moves, const Raster& input) {
  return renderer().run(pixels_of(input, needed(moves, input.size())));
}

void store(const Pixels& pixels, const Moves& moves, const Raster& output) {
  output.require({pixels.width, pixels.height}, output.pixel_bytes);
  // Pillow's resampling clears the unused byte.
  const std::uint32_t kept = output.bands == 3 && moves.has(Move::kResample) ? ~kUnusedByte : ~0u;
  const int width = pixels.width;
  for (int y = 0; y < pixels.height; ++y) {
    const std::uint8_t* __restrict from = pixels.row(y);
    std::uint8_t* __restrict into = output.rows[y];
    if (output.pixel_bytes == 1) {
      for (int x = 0; x < width; ++x) into[x] = static_cast<std::uint8_t>(load_pixel(from, x));
    } else {
      for (int x = 0; x < width; ++x) store_pixel(into, x, load_pixel(from, x) & kept);
    }
  }
  release_large_buffers();
}

void release_large_buffers() {
  decoded().release_if_large();
  renderer().release_large_buffers();
}

}  // namespace fastloader::image
