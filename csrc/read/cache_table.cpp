#include "read/cache_table.h"

#include <algorithm>
#include <map>
#include <vector>

namespace fastloader::read {
namespace {

constexpr std::size_t kHeaderBytes = 256;
constexpr std::size_t kFewEntries = 256;
constexpr std::size_t kLargestPageBytes = 64 << 10;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

static_assert(sizeof(CacheTable::Header) <= kHeaderBytes);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "a lock would not cross processes");

}  // namespace

// An entry for each 2 KiB: the table is then under 4% of the budget, and only for tiny chunks.
CacheTable::Index CacheTable::entry_limit(std::size_t capacity_bytes) {
  return static_cast<Index>(std::clamp<std::size_t>(capacity_bytes >> 12, 1 << 12, 1 << 21) * 2);
}

std::size_t CacheTable::block_bytes(std::size_t capacity_bytes) {
  const std::size_t table_bytes = kHeaderBytes + kPins * sizeof(Pin) +
                                  entry_limit(capacity_bytes) * (sizeof(Index) + sizeof(Entry));
  return round_up(table_bytes, kLargestPageBytes) + round_up(capacity_bytes, kLargestPageBytes);
}

// A block of zeros with its capacity set is an empty table.
CacheTable::CacheTable(std::byte* block)
    : header_(reinterpret_cast<Header*>(block)),
      entry_limit_(entry_limit(header_->capacity_bytes)) {
  pins_ = reinterpret_cast<Pin*>(block + kHeaderBytes);
  buckets_ = reinterpret_cast<Index*>(pins_ + kPins);
  entries_ = reinterpret_cast<Entry*>(buckets_ + entry_limit_);
  const auto* end = reinterpret_cast<std::byte*>(entries_ + entry_limit_);
  arena_offset_ = round_up(end - block, kLargestPageBytes);
}

CacheTable::Index& CacheTable::bucket(CacheKey key) const {
  return buckets_[mix(key.source, key.chunk) % (entry_limit_ / 4)];
}

CacheTable::Index CacheTable::find(CacheKey key) const {
  Index index = bucket(key);
  while (index && !(entries_[index].key == key)) index = entries_[index].next_in_bucket;
  return index;
}

CacheTable::Index CacheTable::add_ghost(CacheKey key) {
  if (!header_->free_entry && header_->entries_made + 1 == entry_limit_) {
    // Tiny chunks use up the entries before the memory. The oldest gives way.
    Index oldest = header_->last_placed;
    for (Index tried = 0; tried < entry_limit_ && !header_->free_entry; ++tried) {
      oldest = entries_[oldest].next;
      if (oldest && !entries_[oldest].pins && !entries_[oldest].uses) evict(oldest);
    }
    if (!header_->free_entry) return 0;
  }
  Index index = header_->free_entry;
  if (index) {
    header_->free_entry = entries_[index].next;
  } else {
    index = ++header_->entries_made;
  }
  Entry& added = entries_[index] = Entry{};
  added.key = key;
  added.state = State::kGhost;
  added.next_in_bucket = std::exchange(bucket(key), index);
  ++header_->ghosts;
  return index;
}

void CacheTable::drop_ghost(Index index) {
  Entry& dropped = entries_[index];
  Index* link = &bucket(dropped.key);
  while (*link != index) link = &entries_[*link].next_in_bucket;
  *link = dropped.next_in_bucket;
  dropped.state = State::kFree;
  dropped.next = std::exchange(header_->free_entry, index);
  --header_->ghosts;
}

void CacheTable::link_after(Index before, Index index) {
  entries_[index].previous = before;
  entries_[index].next = entries_[before].next;
  entries_[entries_[before].next].previous = index;
  entries_[before].next = index;
}

void CacheTable::evict(Index index) {
  Entry& victim = entries_[index];
  entries_[victim.previous].next = victim.next;
  entries_[victim.next].previous = victim.previous;
  if (header_->last_placed == index) header_->last_placed = victim.previous;
  victim.state = State::kGhost;
  ++header_->ghosts;
  if (victim.uses == 0) drop_ghost(index);
}

bool CacheTable::gives_way(const Entry& entry, Victims victims) const {
  const bool is_due_later = entry.turn > victims.due_after_turn;
  return entry.pins == 0 && (entry.uses == 0 || victims.expected || is_due_later) &&
         entry.last_used_s <= victims.used_before_s;
}

// The entry to put a new one after: one with enough free room behind it, or else the one before
// the least recently used of about this size.
CacheTable::Index CacheTable::place_by_use(std::size_t size_bytes, Victims victims) const {
  Index oldest = 0, index = 0;
  do {
    const Entry& entry = entries_[index];
    const auto limit = entry.next ? entries_[entry.next].offset : header_->budget_bytes.load();
    if (limit - entry.offset - entry.size_bytes >= size_bytes) return index;
    if (entry.size_bytes >= size_bytes / 2 + 1 && gives_way(entry, victims) &&
        (!oldest || entry.last_used_s < entries_[oldest].last_used_s)) {
      oldest = index;
    }
    index = entry.next;
  } while (index);
  return oldest ? entries_[oldest].previous : header_->last_placed;
}

CacheTable::Index CacheTable::place(CacheKey key, std::size_t size_bytes, Victims victims) {
  // Unaligned sizes stay so: a budget of exactly n chunks must hold n.
  const auto end_of = [&](Index index) {
    return entries_[index].offset + entries_[index].size_bytes;
  };
  Index index = find(key);
  if (!index) index = add_ghost(key);
  if (!index) return 0;

  // Look for a run of entries that give way, between `before` and `after`.
  const std::uint64_t budget_bytes = header_->budget_bytes.load();
  const bool is_large = size_bytes >= budget_bytes / kFewEntries;
  Index before = is_large ? place_by_use(size_bytes, victims) : header_->last_placed;
  Index after = entries_[before].next;
  bool wrapped = before == 0;
  while ((after ? entries_[after].offset : budget_bytes) - end_of(before) < size_bytes) {
    if (!after && wrapped) {
      if (entries_[index].uses == 0) drop_ghost(index);
      return 0;
    }
    wrapped |= !after;
    if (!after || !gives_way(entries_[after], victims)) before = after;
    after = entries_[after].next;
  }
  while (entries_[before].next != after) evict(entries_[before].next);

  Entry& placed = entries_[index];
  placed.offset = end_of(before);
  placed.size_bytes = size_bytes;
  placed.state = State::kFilling;
  placed.last_used_s = -1;  // Never.
  --header_->ghosts;
  link_after(before, index);
  return header_->last_placed = index;
}

CacheTable::Index CacheTable::pin(Index entry, int pid) {
  Index index = header_->free_pin;
  if (index) {
    header_->free_pin = pins_[index].next_free;
  } else {
    index = ++header_->pins_made;
  }
  pins_[index] = {pid, entry, 0};
  ++entries_[entry].pins;
  return index;
}

void CacheTable::unpin(Index pin) {
  const Index index = pins_[pin].entry;
  pins_[pin] = {0, 0, std::exchange(header_->free_pin, pin)};
  if (--entries_[index].pins == 0 && entries_[index].state == State::kFilling) evict(index);
}

namespace {

class Liveness {
 public:
  bool operator()(int pid) {
    const auto [known, is_new] = alive_.try_emplace(pid, true);
    if (is_new && pid != os::process_id()) known->second = pid > 0 && os::process_alive(pid);
    return known->second;
  }

 private:
  std::map<int, bool> alive_;
};

}  // namespace

bool CacheTable::reap() {
  Liveness is_alive;
  bool reaped = false;
  for (Index index = 1; index <= header_->pins_made; ++index) {
    if (pins_[index].pid == 0 || is_alive(pins_[index].pid)) continue;
    unpin(index);
    reaped = true;
  }
  return reaped;
}

void CacheTable::repair() {
  std::fill_n(buckets_, entry_limit_ / 4, 0);
  for (Index index = 0; index <= header_->entries_made; ++index) entries_[index].pins = 0;
  entries_[0] = Entry{};
  header_->free_pin = header_->free_entry = header_->ghosts = header_->last_placed = 0;

  Liveness is_alive;
  for (Index index = 1; index <= header_->pins_made; ++index) {
    if (is_alive(pins_[index].pid)) {
      ++entries_[pins_[index].entry].pins;
    } else {
      pins_[index] = {0, 0, std::exchange(header_->free_pin, index)};
    }
  }
  std::map<std::uint64_t, Index> by_offset;
  for (Index index = 1; index <= header_->entries_made; ++index) {
    Entry& entry = entries_[index];
    if (entry.pins > 0) {
      entry.next_in_bucket = std::exchange(bucket(entry.key), index);
      by_offset[entry.offset] = index;
    } else {
      entry.state = State::kFree;
      entry.next = std::exchange(header_->free_entry, index);
    }
  }
  for (const auto& [offset, index] : by_offset) {
    link_after(std::exchange(header_->last_placed, index), index);
  }
}

}  // namespace fastloader::read
