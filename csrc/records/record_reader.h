// Reads batches of records from many shards.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "read/chunk_cache.h"
#include "read/convert.h"
#include "read/read_ahead.h"
#include "records/shard.h"

namespace fastloader::records {

// Takes the values of a batch.
class Sink {
 public:
  struct Target {
    std::byte* into;
    const read::Converter* converter = nullptr;  // Null for a plain copy.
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
class RecordReader {
 public:
  RecordReader(std::vector<std::shared_ptr<const Shard>> shards,
               std::shared_ptr<read::Counters> counters);

  // With `keeps_single_records`, groups of one record are cached too, for later epochs.
  void use_cache(std::shared_ptr<read::ChunkCache> cache, bool keeps_single_records);

  std::int64_t size() const { return starts_.back(); }
  std::size_t shard_of(std::int64_t index) const;
  Grouping grouping() const;

  // A record's window depends on `seed` and its index alone. Throws FileChanged if a shard is no
  // longer what its index said.
  void read(const std::vector<std::int64_t>& indices, std::uint64_t seed, Sink& sink,
            const std::atomic<bool>* cancelled = nullptr) const;

  // Starts to decode what these records need. They are in the order in which they will be read.
  std::uint64_t announce(const std::vector<std::int64_t>& indices);
  void retire(std::uint64_t ticket);

 private:
  class Batch;

  std::optional<Unit> bulk_unit(const Shard& shard, std::size_t group) const;
  bool is_cached(const Shard& shard, std::size_t group, const Unit& unit) const;

  std::vector<std::shared_ptr<const Shard>> shards_;
  std::vector<std::int64_t> starts_;
  std::shared_ptr<read::Counters> counters_;
  std::shared_ptr<read::ChunkCache> cache_;
  bool keeps_single_records_ = false;
  read::ReadAhead read_ahead_;
  std::atomic<int> announcements_{0};  // A hint, which orders nothing.
};

}  // namespace fastloader::records
