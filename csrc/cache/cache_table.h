// The bookkeeping of a ChunkCache. It lives in shared memory, so it holds indices and no pointers;
// index 0 means none. Everything but the atomics needs the cache's lock.
//
// Entries with memory form a list in address order. A new one goes after the last one placed,
// in place of the neighbours in its way, so entries leave oldest first and sizes may differ. Where
// only a few fit, each mistake is costly, so the least recently used ones are looked for instead,
// and unpinned entries that must stay are moved to join the gaps between them.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "cache/chunk_cache.h"

namespace fastloader::read {

class CacheTable {
 public:
  using Index = std::uint32_t;

  // kGhost has announced uses and no memory. kGhost -> kFilling -> kReady, or back to kGhost.
  enum class State : std::uint32_t { kFree, kGhost, kFilling, kReady };

  struct Entry {
    CacheKey key;
    std::uint64_t offset, size_bytes;
    std::uint64_t ticket;
    ChunkCache::Turns turns;  // Of its announced uses. Zeros once none is left.
    double last_used_s, filled_since_s;
    std::uint32_t uses, pins;
    Index next_in_bucket, previous, next;
    State state;
    bool is_begun;  // Whether one of its announced uses has come.
    bool is_kept;   // It gives way to nothing.
  };

  // The pins of live processes, and their entries, are the only truth that repair() needs.
  struct Pin {
    int pid;
    Index entry, next_free;
  };

  struct Header {
    os::Word lock;  // The holder's pid, with a flag for sleepers.
    os::Word changes;
    std::atomic<std::uint32_t> sleepers;
    std::atomic<std::uint64_t> budget_bytes;
    std::atomic<Index> ghosts;  // It may be read without the lock, as a hint.
    // These three may be read so too. No entry of `refused_bytes` or more can be kept, unless it is
    // 0.
    std::atomic<std::uint64_t> kept_bytes, most_kept_bytes, refused_bytes;
    Index kept_entries;
    bool is_crowded, has_chunks;
    std::uint64_t capacity_bytes, touched_bytes, last_turn, waits_given_up;
    double last_progress_s, last_reap_s, impatient_until_s;
    Index entries_made, free_entry, last_placed, pins_made, free_pin;
  };

  // Which entries may give way.
  struct Victims {
    bool expected;
    double used_before_s;
    std::uint64_t due_after_turn = ~std::uint64_t{0};  // These do, even if they are expected,
    bool begun = false;                                // but once they are begun only with this.
    // These chunks of one array do not.
    std::uint64_t array = 0;
    ChunkRange in_use = {};
  };

  static std::size_t block_bytes(std::size_t capacity_bytes, bool has_memory);
  explicit CacheTable(const os::Mapping& block);

  Header& header() { return *header_; }
  Entry& entry(Index index) { return entries_[index]; }
  Entry& pinned_by(Index pin) { return entries_[pins_[pin].entry]; }
  std::size_t arena_offset() const { return arena_offset_; }

  Index find(CacheKey key) const;
  Index add_ghost(CacheKey key);
  void drop_ghost(Index index);
  bool has_room_for_ghost() const { return header_->ghosts < entry_limit_ / 2; }

  // Gives the key memory and the state kFilling. Returns 0 if there is no room.
  Index place(CacheKey key, std::size_t size_bytes, Victims victims);

  // Like place(), but it moves nothing, and leaves chunks a share of the memory and of the entries.
  Index place_kept(CacheKey key, std::size_t size_bytes);
  void set_kept(Entry& entry, bool is_kept);
  void release_kept(std::uint64_t group, bool evicts);

  // Whether samples before this turn are all that some entry with memory waits for.
  bool frees_room_before(std::uint64_t turn) const;
  // Returns where the memory of the entries that are left ends.
  std::uint64_t evict_unpinned();

  bool can_pin() const { return header_->free_pin != 0 || header_->pins_made + 1 < kPins; }
  Index pin(Index entry, int pid);
  // An entry that is still being filled loses its memory.
  void unpin(Index pin);

  // Takes back the pins of processes that have ended. True if there were any.
  bool reap();
  // Rebuilds everything after a process died with the lock. Only pinned entries stay.
  void repair();

 private:
  // The memory between two entries of the list. 0 stands for either end.
  struct Stretch {
    Index before, after;
  };

  static constexpr Index kPins = 1 << 14;
  static Index entry_limit(std::size_t capacity_bytes);

  // The table of a large cache is too large to commit at once. Entries come in steps.
  void commit_entries_from(Index first) const;
  Index& bucket(CacheKey key) const;
  bool gives_way(const Entry& entry, Victims victims) const;
  std::uint64_t end_of(Index index) const;
  std::uint64_t room(Stretch stretch) const;
  std::optional<Stretch> next_stretch(std::size_t size_bytes, Victims victims) const;
  std::optional<Stretch> best_stretch(std::size_t size_bytes, Victims victims) const;
  // Evicts its victims and packs the others to its front. Returns the entry before the room.
  Index clear(Stretch stretch, Victims victims);
  Index place_in(std::optional<Stretch> stretch, Index index, std::size_t size_bytes,
                 Victims victims);
  void link_after(Index before, Index index);
  void evict(Index index);

  const os::Mapping& block_;
  Header* header_;
  Pin* pins_;
  Index* buckets_;
  Entry* entries_;  // entries_[0] is the head of the list, and of no size.
  Index entry_limit_;
  std::size_t arena_offset_;
};

}  // namespace fastloader::read
