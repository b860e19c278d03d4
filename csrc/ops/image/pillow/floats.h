// What torchvision does to an image's tensor, in one pass over its memory each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fastloader::image::floats {

inline void from_bytes(const std::uint8_t* input, std::size_t count, float* __restrict output) {
  for (std::size_t i = 0; i < count; ++i) output[i] = input[i] / 255.f;
}

// There is a mean and a deviation for each channel. Either the channels lie one after another, or
// those of each pixel lie together.
inline void normalise(const float* input, std::size_t pixels, const std::vector<float>& means,
                      const std::vector<float>& deviations, bool is_planar,
                      float* __restrict output) {
  const std::size_t channels = means.size();
  if (is_planar) {
    for (std::size_t channel = 0; channel < channels;
         ++channel, input += pixels, output += pixels) {
      const float mean = means[channel], deviation = deviations.at(channel);
      for (std::size_t i = 0; i < pixels; ++i) output[i] = (input[i] - mean) / deviation;
    }
    return;
  }
  // They are repeated for a stretch of pixels, so that the loop has no channel in it.
  const std::size_t stretch = 64 * channels, count = pixels * channels;
  std::vector<float> mean(stretch), deviation(stretch);
  for (std::size_t i = 0; i < stretch; ++i) {
    mean[i] = means[i % channels];
    deviation[i] = deviations.at(i % channels);
  }
  for (std::size_t done = 0; done < count; done += stretch) {
    const std::size_t size = count - done < stretch ? count - done : stretch;
    for (std::size_t i = 0; i < size; ++i)
      output[done + i] = (input[done + i] - mean[i]) / deviation[i];
  }
}

}  // namespace fastloader::image::floats
