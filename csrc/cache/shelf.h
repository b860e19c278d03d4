// Keeps results that are the same in every epoch: in a cache's memory, and then on a disk.
//
// It fills up and evicts nothing that is in use, since an epoch visits each sample once and any
// entry is as good as another. Each entry belongs to a group. A group that is released may still be
// found, which keeps it again, until its room is needed.
#pragma once

#include <memory>
#include <vector>

#include "cache/chunk_cache.h"

namespace fastloader::read {

class Shelf {
 public:
  // The index has no memory of its own. Its offsets are those of the file.
  struct Disk {
    std::shared_ptr<ChunkCache> index;
    os::Descriptor file;
  };

  // It must not outlive its shelf.
  class Found {
   public:
    explicit operator bool() const { return bytes_.data != nullptr; }
    ByteView bytes() const { return bytes_; }

   private:
    friend class Shelf;
    ChunkCache::Lease lease_;
    Buffer read_;
    ByteView bytes_;
  };

  Shelf(std::shared_ptr<ChunkCache> memory, Disk disk, std::shared_ptr<Counters> counters)
      : memory_(std::move(memory)), disk_(std::move(disk)), counters_(std::move(counters)) {}

  // A key's `array` is its group. This counts the hits.
  Found find(CacheKey key);
  bool has(CacheKey key) const {
    return memory_->find_kept(key) || (disk_.index && disk_.index->find_kept(key));
  }
  // The caller counts a miss, since only it knows whether the result could have been kept.
  void count_miss(std::size_t size_bytes, bool is_kept);
  bool may_have_room(std::size_t size_bytes) const;
  // Stores the parts end to end. False if there is no room. Nobody finds an entry before it is
  // whole.
  bool put(CacheKey key, const std::vector<ByteView>& parts);
  void release(std::uint64_t group, bool may_be_found);

 private:
  std::shared_ptr<ChunkCache> memory_;
  Disk disk_;
  std::shared_ptr<Counters> counters_;
};

}  // namespace fastloader::read
