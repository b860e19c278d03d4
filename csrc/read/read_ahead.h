// Threads that decode chunks into the cache before anybody asks for them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "read/chunk_cache.h"

namespace fastloader::read {

struct Upcoming {
  std::shared_ptr<ChunkCache> cache;
  CacheKey key;
  std::size_t size_bytes;
  std::uint32_t uses;  // What readers will pass to Lease::used(), in all.
  bool is_slow;        // Waits on a network, so many may run at once.
  // Writes the chunk. Runs on another thread, so it owns what it needs. What it throws is dropped:
  // the reader meets the error itself. If empty, the chunk is only kept until its last use.
  std::function<void(std::byte*)> decode;
};

// One queue, in the order of need. Threads start on demand and end when idle. A forked child
// finds the queue empty, and starts its own.
class ReadAhead {
 public:
  ReadAhead() = default;
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead();

  // Call it before the samples go to their readers. Returns a ticket for retire().
  std::uint64_t announce(std::vector<Upcoming> chunks);
  // The samples of an announcement have been read, or never will be.
  void retire(std::uint64_t ticket);
  // Queues a chunk that will probably be needed, with no claim on the cache.
  void guess(Upcoming chunk);

 private:
  struct State;
  std::shared_ptr<State> state();

  std::shared_ptr<State> state_;
};

// Waits for the chunks that are being decoded, and starts no more. For the end of the program.
void stop_reading_ahead();

}  // namespace fastloader::read
