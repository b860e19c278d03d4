#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include "os/compiler.h"

#ifdef FASTLOADER_X86
#include <emmintrin.h>
#endif

namespace fastloader {

// memcpy for one part of a batch of `batch_bytes`. A batch too large to stay in cache is written
// past it, which saves reading each line before overwriting it. memcpy decides that by the size of
// the part, so it does not.
inline void copy_into_batch(std::byte* target, const std::byte* source, std::size_t size_bytes,
                            [[maybe_unused]] std::size_t batch_bytes) {
#ifdef FASTLOADER_X86
  if (batch_bytes >= (8 << 20) && size_bytes >= 4096) {
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(target) % 64;
    std::memcpy(target, source, lead);
    std::size_t done = lead;
    for (; done + 64 <= size_bytes; done += 64) {
      const auto* from = reinterpret_cast<const __m128i*>(source + done);
      auto* to = reinterpret_cast<__m128i*>(target + done);
      _mm_prefetch(reinterpret_cast<const char*>(from) + 2048, _MM_HINT_T1);
      for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
    }
    _mm_sfence();  // Streaming stores are not ordered with the store that publishes the batch.
    std::memcpy(target + done, source + done, size_bytes - done);
    return;
  }
#endif
  if (size_bytes > 0) std::memcpy(target, source, size_bytes);
}

}  // namespace fastloader
