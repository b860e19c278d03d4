#include "cache/shelf.h"

#include <system_error>

namespace fastloader::read {

Shelf::Found Shelf::find(CacheKey key) {
  Found found;
  if ((found.lease_ = memory_->find_kept(key))) {
    found.bytes_ = {found.lease_.data(), found.lease_.size_bytes()};
  } else if (const auto lease = disk_.index ? disk_.index->find_kept(key) : ChunkCache::Lease()) {
    std::byte* const into = found.read_.resize(lease.size_bytes());
    try {
      if (os::read_at(disk_.file.number(), lease.offset(), into, lease.size_bytes()) ==
          lease.size_bytes()) {
        found.bytes_ = found.read_.view();
      }
    } catch (const std::system_error&) {
      // A failing disk only means fewer hits.
    }
  }
  if (found) ++counters_->cache_hits;
  return found;
}

void Shelf::count_miss(std::size_t size_bytes, bool is_kept) {
  ++counters_->cache_misses;
  if (!is_kept) counters_->bytes_refused += size_bytes;
}

bool Shelf::may_have_room(std::size_t size_bytes) const {
  return memory_->may_keep(size_bytes) || (disk_.index && disk_.index->may_keep(size_bytes));
}

bool Shelf::put(CacheKey key, const std::vector<ByteView>& parts) {
  std::size_t size_bytes = 0;
  for (const ByteView part : parts) size_bytes += part.size;
  for (ChunkCache* const cache : {memory_.get(), disk_.index.get()}) {
    try {
      bool is_there = false;
      auto lease = cache ? cache->keep(key, size_bytes, is_there) : ChunkCache::Lease();
      if (is_there) return true;
      if (!lease) continue;
      std::uint64_t offset = lease.offset();
      for (const ByteView part : parts) {
        if (cache == memory_.get()) {
          cache->write(offset, part);
        } else {
          os::write_at(disk_.file.number(), offset, part.data, part.size);
        }
        offset += part.size;
      }
      lease.publish();
      return true;
    } catch (const std::system_error&) {
      cache->stop_keeping();  // The memory or the disk is full.
    }
  }
  return false;
}

void Shelf::release(std::uint64_t group, bool may_be_found) {
  memory_->release_kept(group, may_be_found);
  if (disk_.index) disk_.index->release_kept(group, may_be_found);
}

}  // namespace fastloader::read
