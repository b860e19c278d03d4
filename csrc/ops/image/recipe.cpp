#include "ops/image/recipe.h"

#include <cstring>
#include <utility>

#include "ops/image/pillow/pack.h"

namespace fastloader::image {
namespace {

template <std::size_t kElementBytes>
void look_up(const Pixels pixels, const Finish& finish, std::byte* output) {
  const char* const table = finish.table.data();
  const auto put = [&](std::size_t channel, std::uint8_t value) {
    std::memcpy(output, table + (channel * 256 + value) * kElementBytes, kElementBytes);
    output += kElementBytes;
  };
  const bool is_planar = finish.is_planar || finish.channels == 1;
  for (int plane = 0; plane < (is_planar ? finish.channels : 1); ++plane) {
    for (int y = 0; y < pixels.height; ++y) {
      const std::uint8_t *pixel = pixels.row(y), *const end = pixel + pixels.width * kPixelBytes;
      for (; is_planar && pixel != end; pixel += kPixelBytes) put(plane, pixel[plane]);
      for (; pixel != end; pixel += kPixelBytes) {
        for (int channel = 0; channel < 3; ++channel) put(channel, pixel[channel]);
      }
    }
  }
}

bool changes_nothing(const std::string& table) {
  bool is_ramp = table.size() == 3 * 256;
  for (std::size_t i = 0; is_ramp && i < table.size(); ++i)
    is_ramp = std::uint8_t(table[i]) == i % 256;
  return is_ramp;
}

}  // namespace

Recipe::Recipe(std::vector<Step> steps, Finish finish, LibraryTraits traits,
               std::shared_ptr<const Libjpeg> libjpeg, std::int64_t most_pixels)
    : steps_(std::move(steps)),
      finish_(std::move(finish)),
      traits_(std::move(traits)),
      libjpeg_(std::move(libjpeg)),
      most_pixels_(most_pixels) {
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

void Recipe::render(const Moves& moves, const std::byte* data, const Bitmap& bitmap,
                    std::byte* output) const {
  check(moves);
  finish(image::render(moves, data, bitmap), output);
}

void Recipe::finish(const Pixels& pixels, std::byte* output) const {
  const std::size_t size = finish_.element_bytes();
  if (finish_.channels == 3 && finish_.is_planar && size == 4) {
    best_kernels().look_up_planes(pixels, reinterpret_cast<const std::byte*>(finish_.table.data()),
                                  output);
  } else if (!finish_.is_planar && changes_nothing(finish_.table)) {
    for (int y = 0; y < pixels.height; ++y) {
      pack::rgb_row(pixels.row(y), pixels.width,
                    reinterpret_cast<std::uint8_t*>(output) + std::size_t{3} * pixels.width * y);
    }
  } else {
    (size == 1   ? look_up<1>
     : size == 2 ? look_up<2>
     : size == 4 ? look_up<4>
                 : look_up<8>)(pixels, finish_, output);
  }
  release_large_buffers();
}

}  // namespace fastloader::image
