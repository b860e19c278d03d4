// Threads that decode chunks into the cache before anybody asks for them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/chunk_loader.h"

namespace fastloader::read {

struct Upcoming {
  std::shared_ptr<ChunkCache> cache;
  // It is loaded on another thread, so it owns what it needs. What that throws is dropped: the
  // reader meets the error itself.
  std::shared_ptr<Chunk> chunk;
  std::shared_ptr<Counters> counters;
  std::uint32_t uses = 0;     // What readers will pass to Lease::used(), in all.
  bool is_only_kept = false;  // Until its last use. It is not loaded ahead.
  std::size_t first_sample = 0, last_sample = 0;  // Those that use it, of the ones announced.
  ChunkRange in_use = {};                         // For a guess. See ChunkCache::acquire().

  template <class SampleOf>
  void renumber(SampleOf&& sample_of) {
    first_sample = sample_of(first_sample);
    last_sample = sample_of(last_sample);
  }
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
  // `turns`, if not empty, has each sample's turn: see ChunkCache::Turns.
  std::uint64_t announce(std::vector<Upcoming> chunks, const std::vector<std::int64_t>& turns = {});
  // The samples of an announcement have been read, or never will be.
  void retire(std::uint64_t ticket);
  // Queues a chunk that will probably be needed, with no claim on the cache.
  void guess(Upcoming chunk);

 private:
  struct State;
  std::shared_ptr<State> state();

  std::shared_ptr<State> state_;
};

// A source that can be told which samples will be read.
class ChunkUser {
 public:
  virtual ~ChunkUser() = default;
  // The samples are in the order in which they will be read. See ReadAhead.
  std::uint64_t announce(const std::vector<std::int64_t>& indices,
                         const std::vector<std::int64_t>& turns = {}) {
    const std::uint64_t ticket = read_ahead_.announce(upcoming(indices), turns);
    ++announcements_;
    return ticket;
  }
  void retire(std::uint64_t ticket) {
    --announcements_;
    read_ahead_.retire(ticket);
  }

 protected:
  // The cached chunks of these samples, in the order of first need.
  virtual std::vector<Upcoming> upcoming(const std::vector<std::int64_t>& indices) const = 0;
  bool is_announced() const { return announcements_ > 0; }

 private:
  ReadAhead read_ahead_;
  std::atomic<int> announcements_{0};  // A hint, which orders nothing.
};

// Waits for the chunks that are being decoded, and starts no more. For the end of the program.
void stop_reading_ahead();

}  // namespace fastloader::read
