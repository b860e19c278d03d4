// Stores numbers that take few values, such as a normalised image or a mask, as a byte each.
//
// The elements are dealt out to `lanes` in turn, as the channels of pixels are. Each lane is a
// series of runs, and each run has its length, up to 256 values, and a byte for each element. So
// planes that have different values need no telling apart. Only the bits of an element count.
#pragma once

#include "storage/bytes.h"

namespace fastloader::read {

struct PaletteForm {
  std::size_t element_bytes;  // 2, 4 or 8.
  std::size_t lanes;
};

// Returns false, and soon, if the values are too many for it to save a quarter.
bool code_by_palette(ByteView elements, PaletteForm form, Buffer& coded, std::size_t& coded_bytes);

// `coded` must be of as many elements as `size_bytes` has room for.
void expand_palette(ByteView coded, PaletteForm form, std::byte* elements, std::size_t size_bytes);

}  // namespace fastloader::read
