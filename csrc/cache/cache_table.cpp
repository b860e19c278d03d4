#include "cache/cache_table.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <vector>

namespace fastloader::read {
namespace {

constexpr std::size_t kHeaderBytes = 1024;
constexpr CacheTable::Index kEntriesPerStep = 4096;
constexpr std::size_t kFewEntries = 256;
// Moving this many bytes still costs less than decoding one again.
constexpr std::size_t kMovedPerPlaced = 8;
constexpr std::size_t kLargestPageBytes = 64 << 10;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

// The bits above these number the pass of a sampler, as in sampling/read_ahead.py.
constexpr int kTurnBits = 40;
bool are_of_one_pass(std::uint64_t turn, std::uint64_t other) {
  return (turn ^ other) >> kTurnBits == 0;
}

static_assert(sizeof(CacheTable::Header) <= kHeaderBytes);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "a lock would not cross processes");

}  // namespace

// An entry for each 2 KiB: the table is then under 6% of the budget, and only for tiny chunks.
CacheTable::Index CacheTable::entry_limit(std::size_t capacity_bytes) {
  return static_cast<Index>(std::clamp<std::size_t>(capacity_bytes >> 12, 1 << 12, 1 << 21) * 2);
}

std::size_t CacheTable::block_bytes(std::size_t capacity_bytes, bool has_memory) {
  const std::size_t table_bytes = kHeaderBytes + kPins * sizeof(Pin) +
                                  entry_limit(capacity_bytes) * (sizeof(Index) + sizeof(Entry));
  return round_up(table_bytes, kLargestPageBytes) +
         (has_memory ? round_up(capacity_bytes, kLargestPageBytes) : 0);
}

// A block of zeros with its capacity set is an empty table.
CacheTable::CacheTable(const os::Mapping& block)
    : block_(block),
      header_(reinterpret_cast<Header*>(block.data())),
      entry_limit_(entry_limit(header_->capacity_bytes)) {
  pins_ = reinterpret_cast<Pin*>(block.data() + kHeaderBytes);
  buckets_ = reinterpret_cast<Index*>(pins_ + kPins);
  entries_ = reinterpret_cast<Entry*>(buckets_ + entry_limit_);
  const auto* end = reinterpret_cast<std::byte*>(entries_ + entry_limit_);
  arena_offset_ = round_up(end - block.data(), kLargestPageBytes);
  block_.commit(0, reinterpret_cast<std::byte*>(buckets_ + entry_limit_ / 4) - block.data());
  commit_entries_from(0);
}

void CacheTable::commit_entries_from(Index first) const {
  block_.commit(reinterpret_cast<std::byte*>(entries_ + first) - block_.data(),
                std::min(kEntriesPerStep, entry_limit_ - first) * sizeof(Entry));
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
      const Entry& entry = entries_[oldest];
      if (oldest && !entry.pins && !entry.uses && !entry.is_kept) evict(oldest);
    }
    if (!header_->free_entry) return 0;
  }
  Index index = header_->free_entry;
  if (index) {
    header_->free_entry = entries_[index].next;
  } else {
    index = header_->entries_made + 1;
    if (index % kEntriesPerStep == 0) commit_entries_from(index);
    header_->entries_made = index;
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
  set_kept(victim, false);
  entries_[victim.previous].next = victim.next;
  entries_[victim.next].previous = victim.previous;
  if (header_->last_placed == index) header_->last_placed = victim.previous;
  victim.state = State::kGhost;
  ++header_->ghosts;
  if (victim.uses == 0) drop_ghost(index);
}

bool CacheTable::gives_way(const Entry& entry, Victims victims) const {
  const bool is_due_later =
      entry.turns.first > victims.due_after_turn &&
      (!entry.is_begun ||
       (victims.begun && are_of_one_pass(entry.turns.first, victims.due_after_turn)));
  const bool is_in_use = entry.key.array == victims.array &&
                         entry.key.chunk >= victims.in_use.first &&
                         entry.key.chunk < victims.in_use.end;
  return entry.pins == 0 && !entry.is_kept && !is_in_use &&
         (entry.uses == 0 || victims.expected || is_due_later) &&
         entry.last_used_s <= victims.used_before_s;
}

std::uint64_t CacheTable::end_of(Index index) const {
  return entries_[index].offset + entries_[index].size_bytes;
}

// Unaligned sizes stay so: a budget of exactly n chunks must hold n.
std::uint64_t CacheTable::room(Stretch stretch) const {
  const auto limit = stretch.after ? entries_[stretch.after].offset : header_->budget_bytes.load();
  return limit - end_of(stretch.before);
}

std::optional<CacheTable::Stretch> CacheTable::next_stretch(std::size_t size_bytes,
                                                            Victims victims) const {
  Stretch stretch{header_->last_placed, entries_[header_->last_placed].next};
  bool wrapped = stretch.before == 0;
  while (room(stretch) < size_bytes) {
    if (!stretch.after && std::exchange(wrapped, true)) return std::nullopt;
    if (!stretch.after || !gives_way(entries_[stretch.after], victims)) {
      stretch.before = stretch.after;
    }
    stretch.after = entries_[stretch.after].next;
  }
  return stretch;
}

// Slides a window over the list. The best one has the fewest bytes that must be moved aside, and
// then the victims that were used longest ago.
std::optional<CacheTable::Stretch> CacheTable::best_stretch(std::size_t size_bytes,
                                                            Victims victims) const {
  std::optional<Stretch> best;
  std::pair<std::uint64_t, double> least_cost;
  std::deque<Index> latest;  // The victims inside that were used later than all after them.
  std::uint64_t kept_bytes = 0;
  for (Stretch window{0, entries_[0].next};; window.after = entries_[window.after].next) {
    while (room(window) - kept_bytes >= size_bytes) {
      const std::pair cost{kept_bytes, latest.empty() ? -2 : entries_[latest[0]].last_used_s};
      if (kept_bytes <= kMovedPerPlaced * size_bytes && (!best || cost < least_cost)) {
        best = window;
        least_cost = cost;
      }
      const Index first = entries_[window.before].next;
      if (first == window.after) return best;  // Free room.
      if (!gives_way(entries_[first], victims)) kept_bytes -= entries_[first].size_bytes;
      if (!latest.empty() && latest[0] == first) latest.pop_front();
      window.before = first;
    }
    if (!window.after) return best;
    const Entry& entering = entries_[window.after];
    if (entering.pins > 0) {
      window.before = window.after;
      kept_bytes = 0;
      latest.clear();
    } else if (!gives_way(entering, victims)) {
      kept_bytes += entering.size_bytes;
    } else {
      while (!latest.empty() && entries_[latest.back()].last_used_s <= entering.last_used_s) {
        latest.pop_back();
      }
      latest.push_back(window.after);
    }
  }
}

// A process that dies in the middle of a move harms nobody: repair() drops unpinned entries.
CacheTable::Index CacheTable::clear(Stretch stretch, Victims victims) {
  std::byte* const arena = reinterpret_cast<std::byte*>(header_) + arena_offset_;
  for (Index index; (index = entries_[stretch.before].next) != stretch.after;) {
    Entry& entry = entries_[index];
    if (gives_way(entry, victims)) {
      evict(index);
      continue;
    }
    std::memmove(arena + end_of(stretch.before), arena + entry.offset, entry.size_bytes);
    entry.offset = end_of(std::exchange(stretch.before, index));
  }
  return stretch.before;
}

CacheTable::Index CacheTable::place(CacheKey key, std::size_t size_bytes, Victims victims) {
  Index index = find(key);
  if (!index) index = add_ghost(key);
  if (!index) return 0;

  header_->has_chunks = true;
  const bool is_large = size_bytes >= header_->budget_bytes.load() / kFewEntries;
  return place_in(is_large ? best_stretch(size_bytes, victims) : next_stretch(size_bytes, victims),
                  index, size_bytes, victims);
}

CacheTable::Index CacheTable::place_kept(CacheKey key, std::size_t size_bytes) {
  const std::uint64_t budget_bytes = header_->budget_bytes;
  const std::uint64_t share_bytes = header_->has_chunks ? budget_bytes / 4 * 3 : budget_bytes;
  const bool is_within =
      header_->kept_entries < entry_limit_ / 8 * 7 &&
      header_->kept_bytes + size_bytes <= std::min(share_bytes, header_->most_kept_bytes.load());
  const Victims victims{false, std::numeric_limits<double>::infinity()};
  Index index = is_within ? add_ghost(key) : 0;
  if (index) index = place_in(next_stretch(size_bytes, victims), index, size_bytes, victims);
  if (index) set_kept(entries_[index], true);
  // A search that fails goes through all the entries, so it is not made again.
  if (!index) header_->refused_bytes = size_bytes;
  return index;
}

void CacheTable::set_kept(Entry& entry, bool is_kept) {
  if (std::exchange(entry.is_kept, is_kept) == is_kept) return;
  header_->kept_bytes += is_kept ? entry.size_bytes : 0 - entry.size_bytes;
  header_->kept_entries += is_kept ? 1 : ~Index{0};
  if (!is_kept) header_->refused_bytes = 0;
}

void CacheTable::release_kept(std::uint64_t group, bool evicts) {
  for (Index next = entries_[0].next, index; (index = next);) {
    Entry& entry = entries_[index];
    next = entry.next;
    if (entry.key.array != group) continue;
    set_kept(entry, false);
    if (evicts && entry.pins == 0) evict(index);
  }
}

CacheTable::Index CacheTable::place_in(std::optional<Stretch> stretch, Index index,
                                       std::size_t size_bytes, Victims victims) {
  if (!stretch) {
    if (entries_[index].uses == 0) drop_ghost(index);
    return 0;
  }
  const Index before = clear(*stretch, victims);

  Entry& placed = entries_[index];
  placed.offset = end_of(before);
  placed.size_bytes = size_bytes;
  placed.state = State::kFilling;
  placed.last_used_s = -1;  // Never.
  --header_->ghosts;
  link_after(before, index);
  return header_->last_placed = index;
}

bool CacheTable::frees_room_before(std::uint64_t turn) const {
  // Another sampler's entries may stay for as long as the loop waits for this one's batch.
  for (Index index = entries_[0].next; index; index = entries_[index].next) {
    const std::uint64_t last = entries_[index].turns.last;
    if (entries_[index].is_kept) continue;
    if (last == 0 || (last < turn && are_of_one_pass(last, turn))) return true;
  }
  return false;
}

std::uint64_t CacheTable::evict_unpinned() {
  for (Index index = entries_[0].next; index;) {
    const Index next = entries_[index].next;
    if (entries_[index].pins == 0) evict(index);
    index = next;
  }
  return end_of(entries_[0].previous);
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
  header_->kept_bytes = header_->refused_bytes = header_->kept_entries = 0;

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
      set_kept(entry, std::exchange(entry.is_kept, false));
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
