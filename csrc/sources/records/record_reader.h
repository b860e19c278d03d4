// Reads batches of records from many shards.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/read_ahead.h"
#include "ops/operation.h"
#include "sources/records/shard.h"

namespace fastloader::read {

// Takes the values of a batch.
class Sink {
 public:
  struct Target {
    std::byte* into;
    const Chain* chain = nullptr;  // Null for a plain copy.
  };

  virtual ~Sink() = default;
  // Where each value of the sample at `slot` goes.
  virtual void accept(std::size_t slot, const Sample& sample, std::vector<Target>& targets) = 0;
};

// How the records are grouped, for a sampler.
struct Grouping {
  std::vector<std::int64_t> starts;  // Ends with the number of records.
  std::uint64_t largest_bytes = 0;   // In the cache. Zero if the order of reading does not matter.
  std::uint64_t total_bytes = 0;
  std::uint64_t table_bytes = 0;    // What else goes through the cache.
  bool needs_whole_groups = false;  // Otherwise they only save requests, for a sampler.
};

// Threads may share one, once use_cache() has been called.
class RecordReader : public ChunkUser {
 public:
  RecordReader(std::vector<std::shared_ptr<const Shard>> shards,
               std::shared_ptr<Counters> counters);

  // With `keeps_single_records`, groups of one record are cached too, for later epochs.
  void use_cache(std::shared_ptr<ChunkCache> cache, bool keeps_single_records);

  std::int64_t size() const { return starts_.back(); }
  std::size_t shard_of(std::int64_t index) const;
  Grouping grouping() const;

  // A record's window depends on `seed` and its index alone. Throws file_changed if a shard is no
  // longer what its index said.
  void read(const std::vector<std::int64_t>& indices, std::uint64_t seed, Sink& sink,
            const std::atomic<bool>* cancelled = nullptr) const;

 private:
  class Batch;

  std::vector<Upcoming> upcoming(const std::vector<std::int64_t>& indices) const override;
  std::optional<Unit> bulk_unit(const Shard& shard, std::size_t group) const;
  bool is_cached(const Shard& shard, std::size_t group, const Unit& unit) const;

  std::vector<std::shared_ptr<const Shard>> shards_;
  std::vector<std::int64_t> starts_;
  std::shared_ptr<Counters> counters_;
  std::shared_ptr<ChunkCache> cache_;
  bool keeps_single_records_ = false;
};

}  // namespace fastloader::read
