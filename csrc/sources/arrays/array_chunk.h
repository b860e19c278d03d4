// From a chunk's place to its decoded bytes.
#pragma once

#include "cache/chunk_loader.h"
#include "sources/arrays/chunk_map.h"

namespace fastloader::read {

class ArrayChunk : public Chunk {
 public:
  // `cache` takes the indexes of shards.
  ArrayChunk(const ChunkMap& of, std::uint64_t chunk, ChunkCache* cache)
      : map(&of), number(chunk), cache_(cache) {}

  // Sets `stored`. `lookup` is made anew if it is of another map.
  void identify(Lookup& lookup, Counters& counters);
  File file() const;

  std::string describe() const override;
  CacheKey key() const override {
    return {mix(map->layout().identity, stored.version), number, map->layout().identity};
  }
  std::size_t size_bytes() const override { return map->chunk_bytes(); }
  bool is_slow() const override { return map->is_slow(); }
  void request(ReadBatch& reads, Counters& counters) override;
  void decode(const ReadBatch& reads, std::byte* into, Counters& counters) override;

  const ChunkMap* map;
  std::uint64_t number;
  Stored stored;

 private:
  bool is_streamed() const;
  void stream(std::byte* into, Counters& counters) const;

  ChunkCache* cache_;
  std::size_t range_ = 0;
};

}  // namespace fastloader::read
