// Chunk maps that give other elements than those which are stored.
#pragma once

#include <optional>

#include "sources/arrays/chunk_map.h"

namespace fastloader::read {

// What lies `offset` bytes into each element: one `element`, or an array of them with
// `inner_shape`. It has the chunks of `whole`, also in the cache.
std::shared_ptr<ChunkMap> member_map(std::shared_ptr<ChunkMap> whole, std::size_t offset,
                                     Element element, const std::vector<std::int64_t>& inner_shape,
                                     std::optional<Conversion> conversion);

// A CSR matrix as one dense chunk. Throws std::invalid_argument if the parts do not agree.
std::shared_ptr<ChunkMap> sparse_map(Layout layout, SparseParts parts, std::size_t start_count);

}  // namespace fastloader::read
