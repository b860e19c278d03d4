#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "os/os.h"

namespace fastloader::read {

// Running totals of one dataset over all its workers. Lives in shared memory. Nothing is ordered
// by them.
struct alignas(64) Counters {
  std::atomic<std::uint64_t> bytes_read{0};
  std::atomic<std::uint64_t> bytes_decoded{0};
  std::atomic<std::uint64_t> bytes_delivered{0};  // As stored: a cast does not change it.
  std::atomic<std::uint64_t> cache_hits{0};
  std::atomic<std::uint64_t> cache_misses{0};
  std::atomic<std::uint64_t> bytes_refused{0};  // Of results that found no room on a Shelf.
  // Part of the cache keys of data whose changes cannot be seen. Raised to leave them behind.
  std::atomic<std::uint64_t> generation{0};
};

// The calling thread's work that a Shelf would have saved, and the room that it would have taken.
struct FixedWork {
  double seconds = 0;
  std::int64_t size_bytes = 0;
};
inline FixedWork& fixed_work() { return FASTLOADER_PER_THREAD(FixedWork); }

// Zeroed memory that other processes can map from its descriptor.
class SharedBlock {
 public:
  explicit SharedBlock(std::size_t size_bytes, os::Extent extent = os::Extent::kWhole)
      : SharedBlock(os::shared_memory("fastloader-data", size_bytes, extent), size_bytes) {}
  SharedBlock(os::Descriptor file, std::size_t size_bytes)
      : file_(std::move(file)), mapping_(file_, 0, size_bytes) {}

  const os::Descriptor& file() const { return file_; }
  const os::Mapping& mapping() const { return mapping_; }
  std::byte* data() const { return mapping_.data(); }
  std::size_t size() const { return mapping_.size(); }

 private:
  os::Descriptor file_;
  os::Mapping mapping_;
};

}  // namespace fastloader::read
