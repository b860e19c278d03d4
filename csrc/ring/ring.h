// The ring: reused shared memory that carries batches from workers to the consumer.
//
// It is one unnamed sparse file: a table of slots, then the slots' bytes. Each party maps a slot
// the first time it meets it. A slot has one owner at a time:
//
//   kEmpty or kFree -> a worker (filling, or sent) -> kConsumer (leased) -> kFree
//
// When no free slot fits, the ring grows. Free slots that go unused give their memory back and
// become kEmpty, but keep their range of the file for a later slot of about that size. There is no
// shared lock and no shared count, so a party may die at any point.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "os/os.h"
#include "ring/fork_guard.h"

namespace fastloader {

using Owner = std::uint32_t;
constexpr Owner kEmpty = 0, kFree = 1, kEvicting = 2, kConsumer = 3, kFirstWorker = 4;

// Leaves smaller than this travel inside the message, so a kept label holds no slot.
constexpr std::size_t kSmallLeafBytes = 32 << 10;

// One process's mapping of a slot's memory, which lasts until the slot's next eviction.
struct Segment {
  os::Mapping mapping;
  std::uint32_t slot;
  std::uint64_t generation;
};

// A filled slot as a message names it.
struct SlotRef {
  std::uint64_t slot;
  std::uint64_t size_bytes;
};

class Ring;

// The sole claim on one slot; frees it when destroyed. May outlive the pool, and needs no GIL.
// A copy that a fork made frees nothing.
class Lease {
 public:
  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease&&) = delete;  // Would drop a slot without freeing it.
  ~Lease();

  std::byte* data() const { return segment_->mapping.data(); }
  std::size_t size_bytes() const { return size_bytes_; }
  const std::shared_ptr<Segment>& segment() const { return segment_; }
  SlotRef ref() const { return {segment_->slot, size_bytes_}; }

  // Call once the slot is named in a message: its receiver frees it.
  void hand_over() { ring_.reset(); }

  // The same bytes at another address, where writes stay in this process. Drop it before the lease.
  os::Mapping private_view() const;
  // The program can no longer reach the bytes, so a child that it forks later cannot either.
  void retire();

 private:
  friend class Ring;
  Lease(std::shared_ptr<Ring> ring, std::shared_ptr<Segment> segment, std::size_t size_bytes)
      : ring_(std::move(ring)), segment_(std::move(segment)), size_bytes_(size_bytes) {}

  std::shared_ptr<Ring> ring_;
  std::shared_ptr<Segment> segment_;
  std::size_t size_bytes_;
  std::optional<std::uint64_t> fork_ticket_;  // Only on the consumer's leases, until they retire.
  fork_guard::Pipes pipes_;                   // Of the forks made before that.
};

// One process's view of a ring. Safe to use from several threads.
class Ring : public std::enable_shared_from_this<Ring> {
 public:
  static std::shared_ptr<Ring> create();
  // A worker always attaches, also after a fork: a GPU driver may keep pinned mappings out of it.
  static std::shared_ptr<Ring> attach(os::Descriptor file);

  int descriptor() const { return file_.number(); }

  // A slot of at least `size_bytes`, holding stale bytes.
  Lease acquire(std::size_t size_bytes, Owner owner);
  // Takes over a slot that `sender` named in a message. Throws if it was not the sender's.
  Lease adopt(SlotRef ref, Owner sender, Owner owner);

  // Takes back the slots of a worker that is gone.
  void reclaim(Owner worker);
  // Frees dropped slots that forked children can no longer see, and unmaps evicted ones.
  void tidy();
  // Gives back the memory of every free slot, unless the ring is pinned.
  void trim(Owner caller);
  // Slots cost a GPU's driver much to register, so from now on none is given back for being unused.
  void pin();
  // Like trim, and for good: leases stay valid, and give their memory back when they end.
  void close();

  bool holds(const Segment& segment) const;
  std::uint64_t size_bytes() const;
  std::uint64_t evictions() const;
  // The consumer's live leases in this process, over all rings.
  static std::size_t held_leases();

 private:
  friend class Lease;
  struct Slot;
  struct Table;
  struct Quarantined {
    std::shared_ptr<Segment> segment;
    fork_guard::Pipes pipes;
  };

  explicit Ring(os::Descriptor file);
  std::optional<std::uint32_t> claim_fitting(std::size_t size_bytes, Owner owner);
  std::uint32_t claim_new(std::size_t size_bytes, Owner owner);
  std::uint32_t claim_empty(std::uint64_t capacity, Owner owner);
  void make_room(std::uint64_t new_bytes, Owner caller);
  void evict_unused(Owner caller);
  // A worker holds the slot under its own name meanwhile, so that `reclaim` finds it if it dies.
  bool evict(std::uint32_t index, Owner from, Owner caller = kEvicting);
  std::shared_ptr<Segment> map(std::uint32_t index, bool prefault);
  void end_lease(Lease& lease);
  void free_slot(const Segment& segment);

  const int pid_ = os::process_id();
  os::Descriptor file_;
  os::Mapping table_mapping_;
  Table* table_;

  std::recursive_mutex mutex_;  // Guards file_ and what follows.
  std::vector<std::shared_ptr<Segment>> segments_;
  std::deque<Quarantined> quarantine_;
  std::uint64_t seen_evictions_ = 0;
};

}  // namespace fastloader
