// A 64-bit digest of memory, about as fast as that memory can be read.
#pragma once

#include "read/bytes.h"

namespace fastloader::storage {

// The value does not depend on `threads`, which is the most that are used. It is never stored.
std::uint64_t digest(read::ByteView bytes, std::size_t threads);

}  // namespace fastloader::storage
