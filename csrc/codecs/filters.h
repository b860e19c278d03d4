// numcodecs' filters, which work on numbers and not on bytes.
#pragma once

#include "codecs/codecs.h"

namespace fastloader::read {

// Undoes kCast, kDelta or kScaleOffset, and returns the size of the result.
std::size_t undo_filter(Stage stage, ByteView input, std::byte* output, std::size_t capacity);

}  // namespace fastloader::read
