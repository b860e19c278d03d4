// Decoded chunks in shared memory, within one budget for every thread and process that maps it.
//
// The first reader to ask for a key gets a lease to fill; others come back, or wait until that
// is overdue and then decode the chunk for themselves. A lease pins
// its entry and records the process, so whatever a dead reader held is taken back by the next one
// that it is in the way of. Entries leave oldest first, but those with announced uses leave last:
// only for a chunk that was announced before them, or when nothing else makes room. Those that a
// Shelf keeps do not leave.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "storage/bytes.h"
#include "storage/counters.h"

namespace fastloader::read {

class CacheTable;

struct ChunkRange {
  std::uint64_t first = 0, end = 0;
};

struct CacheKey {
  std::uint64_t source;  // Must change with the contents: mix a Version into it.
  std::uint64_t chunk;
  std::uint64_t array = 0;  // Equal for chunks whose numbers are in one order. It is not compared.
  bool operator==(const CacheKey& other) const {
    return source == other.source && chunk == other.chunk;
  }
};

class ChunkCache {
 public:
  // Must not outlive its cache. Hold it briefly: it keeps its part of the budget from others.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept { swap(other); }
    Lease& operator=(Lease&& other) noexcept {
      swap(other);
      return *this;
    }
    ~Lease();

    explicit operator bool() const { return cache_ || data_; }
    std::byte* data() const { return data_; }
    // These two are only for kept entries.
    std::uint64_t offset() const { return offset_; }
    std::size_t size_bytes() const { return size_bytes_; }
    // If true, write the chunk to data() and publish(). Otherwise the next reader gets to try.
    bool must_fill() const { return must_fill_; }
    void publish();
    // Counts off uses that expect() announced.
    void used(std::uint32_t uses) { uses_ += uses; }

   private:
    friend class ChunkCache;
    void swap(Lease& other) noexcept;

    ChunkCache* cache_ = nullptr;  // Null for a chunk that found no room, and lives in `own_`.
    Buffer own_;
    std::byte* data_ = nullptr;
    std::uint64_t offset_ = 0, size_bytes_ = 0;
    std::uint32_t pin_ = 0;
    std::uint32_t uses_ = 0;
    bool must_fill_ = false;
    bool is_ahead_ = false;
  };

  enum class Mode {
    kIfReady,   // Only a chunk that is there already.
    kIfRoom,    // Or one to fill, if nobody else is at it and there is room. Never waits.
    kIfIdle,    // Or one to fill, if nobody else is at it. May wait a little for room.
    kWait,      // A lease unless cancelled. Hold no other that is still to be filled.
    kAhead,     // Only one to fill, and only in room that nobody has announced a use for.
    kExpected,  // Like kAhead, while the chunk itself has announced uses.
  };

  // The size of a sparse block that can hold a budget of `capacity_bytes`.
  // Without memory it is only an index of kept entries, whose bytes are elsewhere.
  static std::size_t block_bytes(std::size_t capacity_bytes, bool has_memory = true);

  // Sets up a new block if `capacity_bytes` is not zero; otherwise joins one that is in use.
  ChunkCache(std::shared_ptr<SharedBlock> block, std::size_t capacity_bytes,
             bool has_memory = true);
  ~ChunkCache();

  // The budget starts at zero, stops at the capacity, and shrinks only in clear().
  void grow_budget(std::size_t budget_bytes);
  std::size_t budget_bytes() const;
  std::size_t capacity_bytes() const;
  bool can_grow() const { return budget_bytes() < capacity_bytes(); }
  // Grows for a reader that goes in order, and for those of this process that take turns with it.
  void grow_for(const void* reader, std::size_t size_bytes);
  // Drops the chunks that nobody is reading, gives their memory back, and lowers the budget.
  void clear(std::size_t budget_bytes);
  // While several samplers need all the room that there is, nothing is read ahead for them.
  void set_crowded(bool is_crowded);

  // A key always goes with the same size. `no_room` tells why a lease is empty. Reading in
  // order, the chunks of the key's array that are `in_use` do not give way to a guess.
  Lease acquire(CacheKey key, std::size_t size_bytes, Mode mode, bool* no_room = nullptr,
                const std::atomic<bool>* cancelled = nullptr, ChunkRange in_use = {});
  // How often a reader has waited for room in vain.
  std::uint64_t waits_given_up() const;
  // Called every so often by a thread that waits in acquire(). It may throw. Set it only at load.
  static inline void (*while_waiting)() = nullptr;

  // A turn is a sample's place among all that have been announced, from 1.
  struct Turns {
    std::uint64_t first, last;  // With zeros, it comes after all others.
  };
  // Announces that the chunk will be used `uses` more times. `ticket` names the announcement.
  void expect(CacheKey key, std::uint32_t uses, std::uint64_t ticket, Turns turns = {0, 0});
  // The turn of its first announced use, or 0.
  std::uint64_t turn_of(CacheKey key);
  bool is_any_awaited() const;
  // Drops the uses that are left, unless a later announcement has added to them.
  void forget(CacheKey key, std::uint64_t ticket);

  // For a Shelf. None of these waits, and a key's `array` is its group.
  Lease find_kept(CacheKey key);
  // Gives room to write() and publish(), unless there is none or the key `is_there`, or on its way.
  Lease keep(CacheKey key, std::size_t size_bytes, bool& is_there);
  void write(std::uint64_t offset, ByteView bytes);
  bool may_keep(std::size_t size_bytes) const;
  void release_kept(std::uint64_t group, bool may_be_found);
  // The limit starts at zero.
  void limit_kept(std::uint64_t most_bytes);
  void stop_keeping() { limit_kept(0); }
  std::uint64_t kept_bytes() const;

  // To wait for room: read changes(), try acquire(), then wait_for_change().
  std::uint32_t changes() const;
  void wait_for_change(std::uint32_t seen, double timeout_s);
  void signal_change();

 private:
  class Lock;
  Lease lease(std::uint32_t pin);
  Lease lease_to_fill(std::uint32_t pin, std::size_t size_bytes, Lock& lock);
  static Lease private_lease(std::size_t size_bytes);

  std::shared_ptr<SharedBlock> block_;
  std::unique_ptr<CacheTable> table_;
  bool has_memory_;
  // The latest callers of grow_for() first, with their sizes. It needs the cache's lock.
  std::array<std::pair<const void*, std::size_t>, 256> readers_in_order_{};
};

}  // namespace fastloader::read
