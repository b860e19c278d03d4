#include "cache/chunk_cache.h"

#include <algorithm>
#include <limits>
#include <system_error>

#include "cache/cache_table.h"

namespace fastloader::read {
namespace {

using State = CacheTable::State;

// How often a waiting reader asks whether the one it waits for still lives.
constexpr double kLivenessCheckS = 0.05;
// Announced uses that nobody has counted off for this long no longer hold their memory.
constexpr double kStalledS = 10;
// A guess leaves a chunk alone that was used this recently: a neighbouring batch may still come.
constexpr double kStillWarmS = 0.002;
// A chunk that was read ahead counts as used this far in the future, until it really is.
constexpr double kAwaitedS = 60;
// A chunk whose turn has come waits this much longer for room, as a worker with earlier batches
// may only be late.
constexpr double kLaggardS = 0.5;
constexpr double kAnyTime = std::numeric_limits<double>::infinity();

// Room is worth waiting for about as long as decoding a displaced chunk again could take.
double patience_s(std::size_t size_bytes) { return 0.05 + static_cast<double>(size_bytes) / 100e6; }

// Far more than reading and decoding take, even over a network.
double longest_fill_s(std::size_t size_bytes) { return 5 + static_cast<double>(size_bytes) / 2e6; }

}  // namespace

// A mutex for several processes that outlives its holder.
class ChunkCache::Lock {
 public:
  explicit Lock(CacheTable& table) : word_(table.header().lock), pid_(os::process_id()) {
    auto mine = static_cast<std::uint32_t>(pid_);
    double check_at_s = 0;
    for (int spins = 0;; ++spins) {
      std::uint32_t seen = word_.load(std::memory_order_relaxed);
      // Acquire pairs with the release in unlock().
      if (seen == 0 && word_.compare_exchange_weak(seen, mine, std::memory_order_acquire)) return;
      if (seen == 0 || spins < kSpins) continue;
      mine |= kHasSleepers;  // Others may be asleep too, and only the holder can wake them.
      if (!word_.compare_exchange_weak(seen, seen | kHasSleepers)) continue;
      seen |= kHasSleepers;
      if (check_at_s == 0) check_at_s = os::monotonic_s() + kLivenessCheckS;
      os::wait_while(word_, seen, kLivenessCheckS);
      if (os::monotonic_s() < check_at_s) continue;
      check_at_s = 0;
      if (!os::process_alive(static_cast<int>(seen & ~kHasSleepers)) &&
          word_.compare_exchange_strong(seen, mine)) {
        table.repair();
        return;
      }
    }
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() { unlock(); }

  void unlock() {
    if (!std::exchange(held_, false)) return;
    if (word_.exchange(0, std::memory_order_release) & kHasSleepers) os::wake_all(word_);
  }
  int pid() const { return pid_; }

 private:
  static constexpr std::uint32_t kHasSleepers = 1u << 31;
  static constexpr int kSpins = 2000;

  os::Word& word_;
  int pid_;
  bool held_ = true;
};

void ChunkCache::Lease::swap(Lease& other) noexcept {
  std::swap(cache_, other.cache_);
  std::swap(own_, other.own_);
  std::swap(data_, other.data_);
  std::swap(offset_, other.offset_);
  std::swap(size_bytes_, other.size_bytes_);
  std::swap(pin_, other.pin_);
  std::swap(uses_, other.uses_);
  std::swap(must_fill_, other.must_fill_);
  std::swap(is_ahead_, other.is_ahead_);
}

ChunkCache::Lease::~Lease() {
  if (!cache_) return;
  auto& table = *cache_->table_;
  const double now_s = os::monotonic_s();
  Lock lock(table);
  auto& entry = table.pinned_by(pin_);
  if (entry.uses > 0 && uses_ > 0) table.header().last_progress_s = now_s;
  entry.uses -= std::min(entry.uses, uses_);
  entry.is_begun |= uses_ > 0;
  if (entry.uses == 0) entry.turns = {0, 0};
  entry.last_used_s = now_s + (is_ahead_ && entry.last_used_s < 0 ? kAwaitedS : 0);
  const bool matters = must_fill_ || (entry.uses == 0 && entry.pins == 1);
  table.unpin(pin_);
  lock.unlock();
  if (matters) cache_->signal_change();
}

void ChunkCache::Lease::publish() {
  must_fill_ = false;
  if (!cache_) return;
  {
    const Lock lock(*cache_->table_);
    cache_->table_->pinned_by(pin_).state = State::kReady;
  }
  cache_->signal_change();
}

std::size_t ChunkCache::block_bytes(std::size_t capacity_bytes, bool has_memory) {
  return CacheTable::block_bytes(capacity_bytes, has_memory);
}

ChunkCache::ChunkCache(std::shared_ptr<SharedBlock> block, std::size_t capacity_bytes,
                       bool has_memory)
    : block_(std::move(block)), has_memory_(has_memory) {
  block_->mapping().commit(0, sizeof(CacheTable::Header));
  auto& header = *reinterpret_cast<CacheTable::Header*>(block_->data());
  if (capacity_bytes > 0) header.capacity_bytes = capacity_bytes;
  if (block_->size() < block_bytes(header.capacity_bytes, has_memory)) {
    throw std::invalid_argument("the block is too small for this cache");
  }
  table_ = std::make_unique<CacheTable>(block_->mapping());
}

ChunkCache::~ChunkCache() = default;

void ChunkCache::grow_budget(std::size_t budget_bytes) {
  const Lock lock(*table_);
  auto& header = table_->header();
  header.budget_bytes =
      std::clamp<std::uint64_t>(budget_bytes, header.budget_bytes, header.capacity_bytes);
}

std::size_t ChunkCache::budget_bytes() const { return table_->header().budget_bytes.load(); }

std::size_t ChunkCache::capacity_bytes() const { return table_->header().capacity_bytes; }

// Arrays that are read one after another, such as the files of a stream, need no room at once.
void ChunkCache::grow_for(const void* reader, std::size_t size_bytes) {
  constexpr std::size_t kSmallThingsBytes = 1 << 20;  // Labels, and the indexes of shards.
  std::size_t total_bytes = size_bytes + kSmallThingsBytes;
  {
    const Lock lock(*table_);
    const auto first = readers_in_order_.begin(), end = readers_in_order_.end();
    auto last_time = std::find_if(first, end, [&](auto& known) { return known.first == reader; });
    for (auto since = first; last_time != end && since != last_time; ++since) {
      total_bytes += since->second;
    }
    if (last_time == end) --last_time;
    std::rotate(first, last_time, last_time + 1);
    *first = {reader, size_bytes};
  }
  if (total_bytes > budget_bytes()) grow_budget(total_bytes);
}

void ChunkCache::clear(std::size_t budget_bytes) {
  const Lock lock(*table_);
  auto& header = table_->header();
  const std::uint64_t page_bytes = os::page_bytes(), kept_bytes = table_->evict_unpinned();
  const auto whole_pages = [&](std::uint64_t size) {
    return (size + page_bytes - 1) / page_bytes * page_bytes;
  };
  header.budget_bytes = std::clamp<std::uint64_t>(budget_bytes, kept_bytes, header.budget_bytes);
  readers_in_order_ = {};
  const std::uint64_t start = whole_pages(kept_bytes), end = whole_pages(header.capacity_bytes);
  if (!os::kCanDiscard || start >= end) return;
  header.touched_bytes = std::min(header.touched_bytes, start);
  os::discard(block_->file(), table_->arena_offset() + start, end - start);
}

void ChunkCache::set_crowded(bool is_crowded) {
  const Lock lock(*table_);
  table_->header().is_crowded = is_crowded;
}

ChunkCache::Lease ChunkCache::lease(std::uint32_t pin) {
  Lease lease;
  lease.cache_ = this;
  lease.pin_ = pin;
  lease.offset_ = table_->pinned_by(pin).offset;
  lease.size_bytes_ = table_->pinned_by(pin).size_bytes;
  if (has_memory_) lease.data_ = block_->data() + table_->arena_offset() + lease.offset_;
  return lease;
}

ChunkCache::Lease ChunkCache::private_lease(std::size_t size_bytes) {
  Lease lease;
  lease.data_ = lease.own_.resize(size_bytes);
  lease.must_fill_ = true;
  return lease;
}

ChunkCache::Lease ChunkCache::lease_to_fill(std::uint32_t pin, std::size_t size_bytes, Lock& lock) {
  auto& touched_bytes = table_->header().touched_bytes;
  const std::uint64_t offset = table_->pinned_by(pin).offset, end = offset + size_bytes;
  const std::uint64_t fresh = std::clamp(touched_bytes, offset, end);
  // Under the lock, so that no memory counts as touched that a failure or a death left a hole.
  try {
    if (touched_bytes < end) {
      os::reserve(block_->file(), table_->arena_offset() + touched_bytes, end - touched_bytes);
    }
  } catch (const std::system_error&) {
    table_->unpin(pin);
    throw;
  }
  touched_bytes = std::max(touched_bytes, end);
  table_->pinned_by(pin).filled_since_s = os::monotonic_s();
  Lease filling = lease(pin);
  filling.must_fill_ = true;
  lock.unlock();
  if (fresh < end) {
    const std::size_t start = table_->arena_offset() + fresh;
    const std::size_t lead = start % os::page_bytes();
    block_->mapping().prefault(start - lead, lead + end - fresh);
  }
  return filling;
}

ChunkCache::Lease ChunkCache::acquire(CacheKey key, std::size_t size_bytes, Mode mode,
                                      bool* no_room, const std::atomic<bool>* cancelled,
                                      ChunkRange in_use) {
  const bool is_ahead = mode == Mode::kAhead || mode == Mode::kExpected;
  const bool may_wait = mode == Mode::kIfIdle || mode == Mode::kWait;
  const auto without_room = [&] {
    if (no_room) *no_room = true;
    return may_wait ? private_lease(size_bytes) : Lease();
  };
  if (no_room) *no_room = false;
  if (size_bytes == 0 || size_bytes > budget_bytes()) return without_room();

  auto& header = table_->header();
  for (double give_up_s = 0;;) {
    const std::uint32_t seen = changes();
    Lock lock(*table_);
    auto index = table_->find(key);
    const auto state = index ? table_->entry(index).state : State::kFree;
    if (state == State::kReady && !is_ahead && table_->can_pin()) {
      return lease(table_->pin(index, lock.pid()));
    }
    const bool is_taken = state == State::kReady || state == State::kFilling;
    if (mode == Mode::kIfReady || (is_taken && mode != Mode::kWait) ||
        (mode == Mode::kExpected && (state != State::kGhost || header.is_crowded))) {
      return {};
    }
    const double now_s = os::monotonic_s();
    if (now_s > header.last_reap_s + kLivenessCheckS) {
      header.last_reap_s = now_s;
      if (table_->reap()) continue;
    }
    // Whoever is at it may have been stopped, or be stuck on a drive that this reader can do
    // without.
    const bool is_overdue =
        state == State::kFilling &&
        now_s > table_->entry(index).filled_since_s + longest_fill_s(size_bytes);
    if (is_overdue || !table_->can_pin()) return without_room();

    if (!is_taken) {
      const bool stalled = !is_ahead && now_s > header.last_progress_s + kStalledS;
      const double used_before_s = mode == Mode::kAhead ? now_s - kStillWarmS : kAnyTime;
      const std::uint64_t turn = index ? table_->entry(index).turns.first : 0;
      CacheTable::Victims victims{stalled, used_before_s};
      victims.array = key.array;
      victims.in_use = in_use;
      index = table_->place(key, size_bytes, victims);
      // A chunk left from the last epoch may be expected too, but only after this one.
      // The turns of several samplers say nothing about which of them reads first.
      if (!index && turn) {
        index =
            table_->place(key, size_bytes, {false, used_before_s, header.is_crowded ? 0 : turn});
      }
      if (!index && !may_wait) return without_room();
      // Later batches have taken the room, and may themselves be waiting for this one.
      if (!index && turn && !table_->frees_room_before(turn)) {
        index = table_->place(key, size_bytes, {false, kAnyTime, turn, true});
      }
      if (give_up_s == 0) give_up_s = now_s + patience_s(size_bytes) + (turn ? kLaggardS : 0);
      // For as long as that worker gets on, however slowly.
      if (turn) give_up_s = std::max(give_up_s, header.last_progress_s + kLaggardS);
      if (!index && (now_s > give_up_s || now_s < header.impatient_until_s)) {
        // More is in use than the budget holds, and waiting does not help for now.
        if (now_s > give_up_s) {
          ++header.waits_given_up;
          header.impatient_until_s = now_s + 10 * (patience_s(size_bytes) + (turn ? kLaggardS : 0));
        }
        index = table_->place(key, size_bytes, {true, kAnyTime});
        if (!index) return without_room();
      }
      if (index) {
        Lease filling = lease_to_fill(table_->pin(index, lock.pid()), size_bytes, lock);
        filling.is_ahead_ = mode == Mode::kAhead;
        return filling;
      }
    }
    lock.unlock();
    wait_for_change(seen, kLivenessCheckS);
    if (is_set(cancelled)) return {};
    if (while_waiting) while_waiting();
  }
}

ChunkCache::Lease ChunkCache::find_kept(CacheKey key) {
  const Lock lock(*table_);
  const auto index = table_->find(key);
  auto& entry = table_->entry(index);
  if (!index || entry.state != State::kReady || !table_->can_pin()) return {};
  if (!entry.is_kept) entry.key.array = key.array;
  table_->set_kept(entry, true);
  return lease(table_->pin(index, lock.pid()));
}

ChunkCache::Lease ChunkCache::keep(CacheKey key, std::size_t size_bytes, bool& is_there) {
  Lock lock(*table_);
  auto index = table_->find(key);
  // Whoever was writing it may have been killed.
  if (index && table_->entry(index).state == State::kFilling && table_->reap()) {
    index = table_->find(key);
  }
  is_there = index != 0;
  if (is_there || !may_keep(size_bytes) || !table_->can_pin()) return {};
  if (!(index = table_->place_kept(key, size_bytes))) return {};
  const auto pin = table_->pin(index, lock.pid());
  if (has_memory_ && !os::kFillsByWriting) return lease_to_fill(pin, size_bytes, lock);
  Lease filling = lease(pin);
  filling.must_fill_ = true;
  lock.unlock();
  return filling;
}

void ChunkCache::write(std::uint64_t offset, ByteView bytes) {
  offset += table_->arena_offset();
  if (os::kFillsByWriting) {
    os::write_at(block_->file().number(), offset, bytes.data, bytes.size);
  } else if (bytes.size > 0) {
    std::memcpy(block_->data() + offset, bytes.data, bytes.size);
  }
}

bool ChunkCache::may_keep(std::size_t size_bytes) const {
  const auto& header = table_->header();
  const std::uint64_t refused_bytes = header.refused_bytes;
  return size_bytes > 0 && (refused_bytes == 0 || size_bytes < refused_bytes) &&
         header.kept_bytes + size_bytes <= header.most_kept_bytes;
}

void ChunkCache::release_kept(std::uint64_t group, bool may_be_found) {
  const Lock lock(*table_);
  table_->release_kept(group, !may_be_found);
}

void ChunkCache::limit_kept(std::uint64_t most_bytes) {
  const Lock lock(*table_);
  auto& header = table_->header();
  header.most_kept_bytes = std::min(most_bytes, header.budget_bytes.load());
  header.refused_bytes = 0;
}

std::uint64_t ChunkCache::kept_bytes() const { return table_->header().kept_bytes; }

std::uint64_t ChunkCache::waits_given_up() const {
  const Lock lock(*table_);
  return table_->header().waits_given_up;
}

void ChunkCache::expect(CacheKey key, std::uint32_t uses, std::uint64_t ticket, Turns turns) {
  const Lock lock(*table_);
  auto index = table_->find(key);
  if (!index && uses > 0 && table_->has_room_for_ghost()) index = table_->add_ghost(key);
  if (!index) return;
  auto& entry = table_->entry(index);
  auto& last_turn = table_->header().last_turn;
  if (turns.first == 0) turns = {last_turn + 1, last_turn + 1};
  last_turn = std::max(last_turn, turns.last);
  if (entry.uses == 0) entry.is_begun = false;
  entry.turns = {entry.uses == 0 ? turns.first : entry.turns.first, turns.last};
  entry.uses += std::min(uses, std::numeric_limits<std::uint32_t>::max() - entry.uses);
  entry.ticket = ticket;
  table_->header().last_progress_s = os::monotonic_s();
}

std::uint64_t ChunkCache::turn_of(CacheKey key) {
  const Lock lock(*table_);
  return table_->entry(table_->find(key)).turns.first;
}

bool ChunkCache::is_any_awaited() const { return table_->header().ghosts.load() > 0; }

void ChunkCache::forget(CacheKey key, std::uint64_t ticket) {
  Lock lock(*table_);
  const auto index = table_->find(key);
  if (!index || table_->entry(index).ticket != ticket || table_->entry(index).uses == 0) return;
  table_->entry(index).uses = 0;
  table_->entry(index).turns = {0, 0};
  if (table_->entry(index).state == State::kGhost) table_->drop_ghost(index);
  lock.unlock();
  signal_change();
}

// A sleeper raises `sleepers` and then reads `changes`; a signaller does the reverse. Both are
// sequentially consistent, so one of them sees the other. A sleeper that dies leaves the count too
// high, which only costs needless wake-ups.
std::uint32_t ChunkCache::changes() const { return table_->header().changes.load(); }

void ChunkCache::wait_for_change(std::uint32_t seen, double timeout_s) {
  auto& header = table_->header();
  ++header.sleepers;
  os::wait_while(header.changes, seen, timeout_s);
  --header.sleepers;
}

void ChunkCache::signal_change() {
  auto& header = table_->header();
  ++header.changes;
  if (header.sleepers.load() > 0) os::wake_all(header.changes);
}

}  // namespace fastloader::read
