// A 64-bit digest of memory, about as fast as that memory can be read.
#pragma once

#include "storage/bytes.h"

namespace fastloader::read {

// The value does not depend on `threads`, which is the most that are used. It is never stored.
std::uint64_t digest(ByteView bytes, std::size_t threads);

}  // namespace fastloader::read
