// Opens shards and loads their units, for a batch and for reading ahead alike.
#pragma once

#include <vector>

#include "read/chunk_cache.h"
#include "records/shard.h"

namespace fastloader::records {

// The shards' files as they are now. A slow storage is asked about all of them at once.
std::vector<OpenFile> open_all(const std::vector<const Shard*>& shards);

read::CacheKey key_of(const OpenFile& file, std::size_t group, const Unit& unit);

void decode_unit(const Shard& shard, std::size_t group, const Unit& unit, const std::byte* stored,
                 std::byte* output, read::Counters& counters);
// Reads it, then decodes it.
void load_unit(const Shard& shard, const OpenFile& file, std::size_t group, const Unit& unit,
               std::byte* output, read::Counters& counters);

bool takes_whole_records(const Schema& schema);

}  // namespace fastloader::records
