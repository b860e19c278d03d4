// Gets the chunks that one batch needs: out of the cache, or by reading and decoding them.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "cache/chunk_cache.h"
#include "storage/read_batch.h"

namespace fastloader::read {

// Stored bytes that are decoded as a whole: a chunk of an array, a group of records, a shard.
class Chunk : public Subject {
 public:
  virtual CacheKey key() const = 0;
  virtual std::size_t size_bytes() const = 0;  // Decoded.
  virtual bool is_slow() const = 0;

  // Adds the reads that decode() needs, if any. It is called once they are done.
  virtual void request(ReadBatch& reads, Counters& counters) = 0;
  virtual void decode(const ReadBatch& reads, std::byte* into, Counters& counters) = 0;

  // Both steps, for this chunk alone and with no cache.
  void load(std::byte* into, Counters& counters);
};

// For one thread and one batch.
class ChunkLoader {
 public:
  struct Need {
    Chunk* chunk;
    bool is_cached;
    std::byte* into = nullptr;  // Where it must go, if it is not cached. It is then not `use`d.
    ChunkCache::Lease lease = {};
    std::uint64_t turn = 0;
  };
  // Takes what it needs of a decoded chunk. Returns how many announced uses that was.
  using Use = std::function<std::uint32_t(Chunk&, const std::byte*)>;

  // `cache` may be null if no need is cached.
  ChunkLoader(ChunkCache* cache, Counters& counters, const std::atomic<bool>* cancelled, Use use)
      : cache_(cache),
        counters_(counters),
        cancelled_(cancelled),
        use_(std::move(use)),
        reads_(&counters) {}

  // Uses the chunk if it is in the cache. Do this for all first: it may free room for the others.
  bool use_if_ready(Chunk& chunk);
  // The chunk must stay where it is until finish(), which stops early if the batch is cancelled.
  void add(Need need) { needs_.push_back(std::move(need)); }
  void finish();

 private:
  bool acquire(Need& need, ChunkCache::Mode mode, bool* no_room = nullptr);
  bool claim(Need& need);
  void finish_claims();
  void take(Need& need);
  void load_round();

  ChunkCache* cache_;
  Counters& counters_;
  const std::atomic<bool>* cancelled_;
  Use use_;
  ReadBatch reads_;
  std::vector<Need> needs_;
  std::vector<Need*> round_;
  std::vector<Need*> busy_;  // Another reader is at these.
  std::size_t round_bytes_ = 0;
};

}  // namespace fastloader::read
