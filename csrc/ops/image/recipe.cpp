#include "ops/image/recipe.h"

#include <cstring>
#include <utility>
#include "os/os.h"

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
    for (int x = 0; x < width; ++x, from += kStep, into += kPixelBytes) {
      for (int channel = 0; channel < 3; ++channel) into[channel] = from[channel * channel_step];
      into[3] = 0;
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

template <std::size_t kElementBytes>
void look_up(const Pixels pixels, const Finish& finish, std::byte* output) {
  const std::size_t plane = std::size_t(pixels.width) * pixels.height;
  const std::size_t step_bytes = (finish.is_planar ? 1 : finish.channels) * kElementBytes;
  for (int y = 0; y < pixels.height; ++y, output += pixels.width * step_bytes) {
    for (int channel = 0; channel < finish.channels; ++channel) {
      const char* const table = &finish.table[channel * 256 * kElementBytes];
      const std::uint8_t* const row = pixels.row(y) + channel;
      std::byte* into = output + channel * (finish.is_planar ? plane : 1) * kElementBytes;
      for (int x = 0; x < pixels.width; ++x, into += step_bytes) {
        std::memcpy(into, table + row[x * kPixelBytes] * kElementBytes, kElementBytes);
      }
    }
  }
}

}  // namespace

Recipe::Recipe(std::vector<Step> steps, Finish finish, LibraryTraits traits,
               std::shared_ptr<const Libjpeg> libjpeg, std::int64_t most_pixels)
    : steps_(std::move(steps)),
      finish_(std::move(finish)),
      traits_(std::move(traits)),
      libjpeg_(std::move(libjpeg)),
      most_pixels_(most_pixels) {
  if (finish_.channels == 4) return;
  const std::size_t size =
      finish_.channels == 1 || finish_.channels == 3 ? finish_.element_bytes() : 0;
  if (size == 0 || 8 % size != 0 || finish_.table.size() != size * 256 * finish_.channels) {
    throw std::invalid_argument("the table does not have 256 elements for each channel");
  }
}

JpegHeader Recipe::read_header(read::ByteView file) const {
  if (!libjpeg_) throw Unusual("this Pillow has no libjpeg-turbo that we can use");
  return read_jpeg_header(file, most_pixels_);
}

Window Recipe::needed(const Moves& moves) const { return renderer().plan(moves, most_pixels_); }

void Recipe::render(const Moves& moves, read::ByteView file, const JpegHeader& header,
                    std::byte* output) const {
  if (!(header.size == moves.input)) throw std::invalid_argument("it was drawn for another size");
  finish(renderer().run(libjpeg_->decode(file, header, needed(moves), decoded())), output);
}

void Recipe::render(const Moves& moves, const std::byte* data, const Bitmap& bitmap,
                    std::byte* output) const {
  Window window = needed(moves);
  if (bitmap.size == Size{window.x.size(), window.y.size()}) {
    window = {{0, window.x.size()}, {0, window.y.size()}};
  } else if (!(bitmap.size == moves.input)) {
    throw std::invalid_argument("it was drawn for another size");
  }
  finish(renderer().run(pixels_of(data, bitmap, window)), output);
}

void Recipe::finish(const Pixels& pixels, std::byte* output) const {
  const std::size_t size = finish_.element_bytes();
  if (finish_.channels == 4) {
    const std::size_t row_bytes = std::size_t(pixels.width) * kPixelBytes;
    for (int y = 0; y < pixels.height; ++y) {
      std::memcpy(output + y * row_bytes, pixels.row(y), row_bytes);
    }
  } else if (finish_.channels == 3 && finish_.is_planar && size == 4) {
    best_kernels().look_up_planes(pixels, reinterpret_cast<const std::byte*>(finish_.table.data()),
                                  output);
  } else {
    (size == 1   ? look_up<1>
     : size == 2 ? look_up<2>
     : size == 4 ? look_up<4>
                 : look_up<8>)(pixels, finish_, output);
  }
  decoded().release_if_large();
}

}  // namespace fastloader::image
