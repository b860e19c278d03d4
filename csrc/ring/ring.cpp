#include "ring/ring.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace fastloader {
namespace {

constexpr std::uint32_t kMaxSlots = 1 << 16;
constexpr std::uint64_t kTableBytes = 8 << 20;  // Sparse: only the slots in use cost memory.
// A slot that stayed free for this many acquisitions belongs to a burst that is over.
constexpr std::uint64_t kUnusedTicks = 256;

std::atomic<std::size_t> consumer_leases{0};

// Rounds up by at most an eighth, so that batches of similar sizes share slots.
std::uint64_t capacity_for(std::uint64_t size_bytes) {
  std::uint64_t step = os::page_bytes();
  while (step * 16 <= size_bytes) step *= 2;
  return (std::max<std::uint64_t>(size_bytes, 1) + step - 1) / step * step;
}

}  // namespace

// Only the owner writes the other fields. They are atomic because searches read them regardless.
// All accesses are sequentially consistent: a change of owner publishes the slot's bytes.
struct alignas(64) Ring::Slot {
  std::atomic<Owner> owner;
  std::atomic<std::uint64_t> offset;
  std::atomic<std::uint64_t> range_bytes;  // Of the file, from `offset`. An empty slot keeps them.
  std::atomic<std::uint64_t> capacity;
  std::atomic<std::uint64_t> generation;  // Its evictions so far.
  std::atomic<std::uint64_t> freed_at;
};

struct Ring::Table {
  std::atomic<std::uint64_t> allocated_bytes;  // File space handed out so far, after the table.
  std::atomic<std::uint64_t> ticks;
  std::atomic<std::uint64_t> evictions;
  std::atomic<std::uint64_t> peak_bytes;  // The most that was in use at once, lately.
  std::atomic<std::uint32_t> used_slots;
  std::atomic<bool> pinned;
  std::atomic<bool> closed;
  Slot slots[kMaxSlots];

  std::uint32_t count() const { return std::min(used_slots.load(), kMaxSlots); }
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "a lock would not cross processes");

Lease::~Lease() {
  if (ring_ && ring_->pid_ == os::process_id()) ring_->end_lease(*this);
}

os::Mapping Lease::private_view() const {
  std::lock_guard lock(ring_->mutex_);
  const std::uint64_t offset = ring_->table_->slots[segment_->slot].offset;
  return os::Mapping(ring_->file_, offset, size_bytes_, os::Writes::kPrivate);
}

void Lease::retire() {
  if (const auto ticket = std::exchange(fork_ticket_, std::nullopt)) {
    --consumer_leases;
    pipes_ = fork_guard::end_hold(*ticket);
  }
}

Ring::Ring(os::Descriptor file)
    : file_(std::move(file)),
      table_mapping_(file_, 0, kTableBytes),
      table_(reinterpret_cast<Table*>(table_mapping_.data())) {
  static_assert(sizeof(Table) <= kTableBytes);
  table_mapping_.commit(0, sizeof(Table));
}

std::shared_ptr<Ring> Ring::create() {
  return attach(os::shared_memory("fastloader-ring", kTableBytes, os::Extent::kGrowing));
}

std::shared_ptr<Ring> Ring::attach(os::Descriptor file) {
  return std::shared_ptr<Ring>(new Ring(std::move(file)));
}

Lease Ring::acquire(std::size_t size_bytes, Owner owner) {
  if (++table_->ticks % 64 == 0) evict_unused(owner);
  tidy();
  const auto fitting = claim_fitting(size_bytes, owner);
  const std::uint32_t index = fitting ? *fitting : claim_new(size_bytes, owner);
  try {
    return Lease(shared_from_this(), map(index, /*prefault=*/true), size_bytes);
  } catch (...) {
    table_->slots[index].owner = kFree;
    throw;
  }
}

Lease Ring::adopt(SlotRef ref, Owner sender, Owner owner) {
  if (ref.slot >= table_->count() || ref.size_bytes > table_->slots[ref.slot].capacity ||
      table_->slots[ref.slot].owner != sender) {
    throw std::runtime_error("a worker's message is damaged: it names a slot that is not its own");
  }
  const auto index = static_cast<std::uint32_t>(ref.slot);
  // A receiver may never read the bytes itself, as when a GPU copies them.
  Lease lease(shared_from_this(), map(index, /*prefault=*/false), ref.size_bytes);
  table_->slots[index].owner = owner;
  if (owner == kConsumer) {
    lease.fork_ticket_ = fork_guard::begin_hold();
    ++consumer_leases;
  }
  return lease;
}

// The smallest free slot that fits, and of those the last freed: its bytes are likeliest to be in
// cache, and the others get to age.
std::optional<std::uint32_t> Ring::claim_fitting(std::size_t size_bytes, Owner owner) {
  const std::uint64_t largest = 2 * capacity_for(size_bytes);
  for (;;) {
    std::optional<std::uint32_t> best;
    std::pair<std::uint64_t, std::uint64_t> best_rank;
    for (std::uint32_t index = 0, count = table_->count(); index < count; ++index) {
      const Slot& slot = table_->slots[index];
      if (slot.owner != kFree) continue;
      const std::pair rank{slot.capacity.load(), ~slot.freed_at.load()};
      if (rank.first < size_bytes || rank.first > largest || (best && rank >= best_rank)) continue;
      best = index;
      best_rank = rank;
    }
    if (!best) return std::nullopt;
    Slot& slot = table_->slots[*best];
    Owner expected = kFree;
    if (!slot.owner.compare_exchange_strong(expected, owner)) continue;
    if (slot.capacity >= size_bytes) return best;
    slot.owner = kFree;  // It was evicted and made anew, smaller, since the search.
  }
}

std::uint32_t Ring::claim_new(std::size_t size_bytes, Owner owner) {
  const std::uint64_t capacity = capacity_for(size_bytes);
  make_room(capacity, owner);
  const std::uint32_t index = claim_empty(capacity, owner);
  Slot& slot = table_->slots[index];
  if (slot.range_bytes < capacity) {
    slot.range_bytes = 0;  // So that a death between the next two steps leaves no wrong range.
    slot.offset = kTableBytes + table_->allocated_bytes.fetch_add(capacity);
    slot.range_bytes = capacity;
  }
  slot.capacity = capacity;
  try {
    std::unique_lock lock(mutex_);
    const os::Descriptor file = os::duplicate(file_.number());
    lock.unlock();  // Reserving takes a while, and the consumer must be able to free slots.
    os::reserve(file, slot.offset, capacity);
  } catch (...) {
    evict(index, owner, owner);
    throw;
  }
  return index;
}

// One whose range fits if there is one, since the length of the file counts against RLIMIT_FSIZE.
// Otherwise one that has no range, and last of all any.
std::uint32_t Ring::claim_empty(std::uint64_t capacity, Owner owner) {
  const std::pair<std::uint64_t, std::uint64_t> ranges[] = {
      {capacity, 2 * capacity}, {0, 0}, {0, UINT64_MAX}};
  for (const auto& [least, most] : ranges) {
    for (std::uint32_t index = 0, end = least ? table_->count() : kMaxSlots; index < end; ++index) {
      Slot& slot = table_->slots[index];
      Owner expected = kEmpty;
      if (slot.owner != kEmpty || slot.range_bytes < least || slot.range_bytes > most) continue;
      auto used = table_->used_slots.load();
      while (used <= index && !table_->used_slots.compare_exchange_weak(used, index + 1)) {
      }
      if (slot.owner.compare_exchange_strong(expected, owner)) return index;
    }
  }
  throw std::runtime_error("more than " + std::to_string(kMaxSlots) +
                           " large tensors are in flight; lower prefetch_factor or num_workers");
}

// Before growing, drops the oldest free slots until the ring is within 1.5 times its peak use.
void Ring::make_room(std::uint64_t new_bytes, Owner caller) {
  if (!os::kCanDiscard) return;
  std::uint64_t total = new_bytes, in_use = new_bytes;
  std::vector<std::pair<std::uint64_t, std::uint32_t>> free_by_age;
  for (std::uint32_t index = 0, count = table_->count(); index < count; ++index) {
    const Slot& slot = table_->slots[index];
    total += slot.capacity;
    if (slot.owner == kFree) {
      free_by_age.emplace_back(slot.freed_at, index);
    } else {
      in_use += slot.capacity;
    }
  }
  const std::uint64_t peak = std::max(table_->peak_bytes.load(), in_use);
  table_->peak_bytes = peak;
  std::sort(free_by_age.begin(), free_by_age.end());
  for (const auto& [age, index] : free_by_age) {
    if (total <= peak + peak / 2) break;
    const std::uint64_t capacity = table_->slots[index].capacity;
    if (evict(index, kFree, caller)) total -= std::min(total, capacity);
  }
}

void Ring::evict_unused(Owner caller) {
  if (!os::kCanDiscard || table_->pinned) return;
  for (std::uint32_t index = 0, count = table_->count(); index < count; ++index) {
    const Slot& slot = table_->slots[index];
    if (slot.owner == kFree && slot.freed_at + kUnusedTicks < table_->ticks &&
        evict(index, kFree, caller)) {
      table_->peak_bytes = 0;
    }
  }
}

bool Ring::evict(std::uint32_t index, Owner from, Owner caller) {
  Slot& slot = table_->slots[index];
  if (!slot.owner.compare_exchange_strong(from, caller)) return false;
  {
    std::lock_guard lock(mutex_);
    const auto* known = index < segments_.size() ? segments_[index].get() : nullptr;
    if (known && holds(*known)) {
      known->mapping.discard(0, known->mapping.size());
    } else if (file_) {
      os::discard(file_, slot.offset, slot.capacity);
    }
    if (known) segments_[index].reset();
  }
  slot.capacity = 0;
  ++slot.generation;
  slot.owner = kEmpty;
  ++table_->evictions;
  return true;
}

std::shared_ptr<Segment> Ring::map(std::uint32_t index, bool prefault) {
  std::unique_lock lock(mutex_);
  if (segments_.size() <= index) segments_.resize(index + 1);
  if (segments_[index] && holds(*segments_[index])) return segments_[index];
  const Slot& slot = table_->slots[index];
  auto segment = std::make_shared<Segment>(
      Segment{os::Mapping(file_, slot.offset, slot.capacity), index, slot.generation});
  segments_[index] = segment;
  lock.unlock();
  if (prefault) segment->mapping.prefault(0, segment->mapping.size());
  return segment;
}

void Ring::end_lease(Lease& lease) {
  lease.retire();
  if (lease.pipes_.empty()) return free_slot(*lease.segment_);
  std::lock_guard lock(mutex_);
  quarantine_.push_back({lease.segment_, std::move(lease.pipes_)});
  tidy();
}

void Ring::free_slot(const Segment& segment) {
  const std::uint32_t index = segment.slot;
  table_->slots[index].freed_at = table_->ticks.load();
  table_->slots[index].owner = kFree;
  if (table_->closed) evict(index, kFree);
}

void Ring::tidy() {
  std::lock_guard lock(mutex_);
  // Stops at the first entry that must stay: each costs a system call, and there may be thousands.
  for (std::size_t left = quarantine_.size(); left > 0; --left) {
    Quarantined entry = std::move(quarantine_.front());
    quarantine_.pop_front();
    const auto is_gone = [](const auto& pipe) { return pipe->children_gone(); };
    if (!std::all_of(entry.pipes.begin(), entry.pipes.end(), is_gone)) {
      quarantine_.push_back(std::move(entry));
      break;
    }
    free_slot(*entry.segment);
  }
  const std::uint64_t evictions = table_->evictions;
  if (std::exchange(seen_evictions_, evictions) == evictions) return;
  for (auto& segment : segments_) {
    if (segment && !holds(*segment)) segment.reset();
  }
}

void Ring::reclaim(Owner worker) {
  // Evicted and not freed: the worker may have died before the slot had its memory.
  for (std::uint32_t index = 0, count = table_->count(); index < count; ++index) {
    evict(index, worker);
  }
}

void Ring::trim(Owner caller) {
  if (!os::kCanDiscard || table_->pinned) return;
  for (std::uint32_t index = 0, count = table_->count(); index < count; ++index) {
    evict(index, kFree, caller);
  }
  table_->peak_bytes = 0;
  tidy();
}

void Ring::pin() { table_->pinned = true; }

void Ring::close() {
  if (pid_ != os::process_id()) return;
  table_->closed = true;
  reclaim(kFree);
  std::lock_guard lock(mutex_);
  file_ = {};
}

bool Ring::holds(const Segment& segment) const {
  return table_->slots[segment.slot].generation == segment.generation;
}

std::uint64_t Ring::size_bytes() const {
  std::uint64_t total = 0;
  for (std::uint32_t index = 0, count = table_->count(); index < count; ++index) {
    total += table_->slots[index].capacity;
  }
  return total;
}

std::uint64_t Ring::evictions() const { return table_->evictions; }

std::size_t Ring::held_leases() { return consumer_leases; }

}  // namespace fastloader
