// The loops over pixels. Each exists in portable code and for AVX2, with the same bits.
#pragma once

#include "ops/image/weights.h"

namespace fastloader::image {

// Outputs are rows end to end, and inputs are exactly the `inputs` of the weights on that axis.
struct Kernels {
  void (*resample_x)(const Pixels& input, const Weights& weights, std::uint8_t* output);
  void (*resample_y)(const Pixels& input, const Weights& weights, std::uint8_t* output);
  void (*mirror)(const Pixels& input, std::uint8_t* output);
  // Three planes of 4-byte elements, each channel looked up in its 256 entries of `table`.
  void (*look_up_planes)(const Pixels& input, const std::byte* table, std::byte* output);
};

extern const Kernels kPortableKernels;

// Null on a processor without it.
const Kernels* avx2_kernels();

inline const Kernels& best_kernels() {
  const Kernels* const avx2 = avx2_kernels();
  return avx2 ? *avx2 : kPortableKernels;
}

}  // namespace fastloader::image
