#include "ops/image/kernels.h"

#include <algorithm>
#include <cstring>

namespace fastloader::image {
namespace {

std::uint8_t clamped(std::int32_t sum, int precision) {
  return static_cast<std::uint8_t>(std::clamp(sum >> precision, 0, 255));
}

void resample_x(const Pixels& input, const Weights& weights, std::uint8_t* output) {
  const int taps = weights.taps, precision = weights.precision;
  const std::int32_t half = 1 << (precision - 1);
  for (int y = 0; y < input.height; ++y) {
    const std::int32_t* value = weights.values.data();
    for (const int first : weights.firsts) {
      const std::uint8_t* pixel = input.row(y) + first * kPixelBytes;
      std::int32_t sums[kPixelBytes] = {half, half, half, half};
      for (int tap = 0; tap < taps; ++tap, ++value) {
        for (std::int32_t& sum : sums) sum += *pixel++ * *value;
      }
      for (const std::int32_t sum : sums) *output++ = clamped(sum, precision);
    }
  }
}

void resample_y(const Pixels& input, const Weights& weights, std::uint8_t* output) {
  const int precision = weights.precision;
  std::vector<std::int32_t> sums(std::size_t(input.width) * kPixelBytes);
  const std::int32_t* values = weights.values.data();
  for (const int first : weights.firsts) {
    std::fill(sums.begin(), sums.end(), 1 << (precision - 1));
    for (int tap = 0; tap < weights.taps; ++tap) {
      const std::uint8_t* byte = input.row(first + tap);
      const std::int32_t value = *values++;
      for (std::int32_t& sum : sums) sum += *byte++ * value;
    }
    for (const std::int32_t sum : sums) *output++ = clamped(sum, precision);
  }
}

void mirror(const Pixels& input, std::uint8_t* output) {
  for (int y = 0; y < input.height; ++y) {
    const std::uint8_t* row = input.row(y);
    for (int x = input.width - 1; x >= 0; --x, output += kPixelBytes) {
      std::memcpy(output, row + x * kPixelBytes, kPixelBytes);
    }
  }
}

void look_up_planes(const Pixels& input, const std::byte* table, std::byte* output) {
  const Pixels pixels = input;  // A copy, which the stores cannot alias.
  for (int channel = 0; channel < 3; ++channel, table += 256 * 4) {
    for (int y = 0; y < pixels.height; ++y) {
      const std::uint8_t* row = pixels.row(y) + channel;
      for (int x = 0; x < pixels.width; ++x, output += 4) {
        std::memcpy(output, table + row[x * kPixelBytes] * 4, 4);
      }
    }
  }
}

}  // namespace

const Kernels kPortableKernels{resample_x, resample_y, mirror, look_up_planes};

}  // namespace fastloader::image
