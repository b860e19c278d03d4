// The commonest conversion, from small integers to scaled float32, in one pass whose stores bypass
// the processor's cache. A batch of large samples does not fit in there, and an ordinary store
// first reads the line that it is about to overwrite.
#pragma once

#include <cstdint>

#include "ops/convert.h"

namespace fastloader::read {

struct ContiguousRun {
  const std::byte* from;
  std::byte* to;
  std::int64_t count;
  // Each is null, or starts with the factor of channel 0. If `channels` is over 1, element i is in
  // channel (first_channel + i) % channels, and the factors go on for 8 beyond the last channel.
  const float* scale;
  const float* offset;
  std::int64_t channels = 1;
  std::int64_t first_channel = 0;
};

// False, having done nothing, for a short run, another type or another processor.
bool stream_to_float32(Scalar input, const ContiguousRun& run);

}  // namespace fastloader::read
