#include "ops/convert_streaming.h"
#include "os/compiler.h"

#if defined(FASTLOADER_X86)
#include <immintrin.h>

#include <type_traits>

namespace fastloader::read {
namespace {

// A batch of shorter runs may still be in the cache when the user reads it.
constexpr std::int64_t kLeastElements = 16 << 10;
constexpr std::int64_t kLanes = 8;

template <class Input>
void convert_plainly(const ContiguousRun& run, std::int64_t first, std::int64_t end) {
  for (std::int64_t i = first; i < end; ++i) {
    const std::int64_t channel = (run.first_channel + i) % run.channels;
    Input stored;
    std::memcpy(&stored, run.from + i * sizeof stored, sizeof stored);
    float value = stored;
    if (run.scale) value *= run.scale[channel];
    if (run.offset) value += run.offset[channel];
    std::memcpy(run.to + i * sizeof value, &value, sizeof value);
  }
}

template <class Input>
FASTLOADER_TARGET("avx2")
__m256 load_as_floats(const std::byte* from) {
  const auto* lanes = reinterpret_cast<const __m128i*>(from);
  if constexpr (std::is_same_v<Input, std::uint8_t>) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(lanes)));
  } else if constexpr (std::is_same_v<Input, std::uint16_t>) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(lanes)));
  } else {
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128(lanes)));
  }
}

template <class Input, bool kCycles>
FASTLOADER_TARGET("avx2")
void stream(const ContiguousRun run) {
  const auto address = reinterpret_cast<std::uintptr_t>(run.to);
  std::int64_t i = (0 - address) % 32 / sizeof(float);
  convert_plainly<Input>(run, 0, i);
  std::int64_t channel = (run.first_channel + i) % run.channels;
  const std::int64_t channel_step = kLanes % run.channels;
  for (; i + kLanes <= run.count; i += kLanes) {
    __m256 values = load_as_floats<Input>(run.from + i * sizeof(Input));
    if (run.scale)
      values *= kCycles ? _mm256_loadu_ps(run.scale + channel) : _mm256_broadcast_ss(run.scale);
    if (run.offset)
      values += kCycles ? _mm256_loadu_ps(run.offset + channel) : _mm256_broadcast_ss(run.offset);
    _mm256_stream_ps(reinterpret_cast<float*>(run.to) + i, values);
    if (kCycles && (channel += channel_step) >= run.channels) channel -= run.channels;
  }
  // The release that hands the batch over does not order these stores.
  _mm_sfence();
  convert_plainly<Input>(run, i, run.count);
}

template <class Input>
bool stream(const ContiguousRun& run) {
  run.channels > 1 ? stream<Input, true>(run) : stream<Input, false>(run);
  return true;
}

}  // namespace

bool stream_to_float32(Scalar input, const ContiguousRun& run) {
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(run.to) % sizeof(float) == 0;
  if (run.count < kLeastElements || !is_aligned || !os::has_avx2()) return false;
  if (input == Scalar::kUint8) return stream<std::uint8_t>(run);
  if (input == Scalar::kUint16) return stream<std::uint16_t>(run);
  return input == Scalar::kInt16 && stream<std::int16_t>(run);
}

}  // namespace fastloader::read
#else
bool fastloader::read::stream_to_float32(Scalar, const ContiguousRun&) { return false; }
#endif
