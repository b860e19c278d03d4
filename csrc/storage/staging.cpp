#include "storage/staging.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <system_error>
#include <thread>

#include "storage/highway_hash.h"

namespace fastloader::storage {
namespace {

constexpr std::uint64_t kTableOffset = 4096;
// Neighbouring blocks have neighbouring buckets, this many in a row, which one read brings in.
constexpr std::uint64_t kNeighbours = 16;

// A position has 48 bits: the lap of the ring, then the offset in grains.
constexpr std::uint64_t kGrainBytes = 64;
constexpr int kOffsetBits = 36, kPositionBits = 48;
constexpr std::uint64_t kOffsetMask = (std::uint64_t{1} << kOffsetBits) - 1;
constexpr std::uint64_t kPositionMask = (std::uint64_t{1} << kPositionBits) - 1;

std::uint64_t grains(std::uint64_t size_bytes) {
  return (size_bytes + kGrainBytes - 1) / kGrainBytes;
}

std::uint64_t offset_of(std::uint64_t position) { return (position & kOffsetMask) * kGrainBytes; }

// Never zero, which marks an empty slot.
std::uint64_t tag_of(const Staging::Block& block) {
  return read::mix(~block.version, block.number) % 0xffff + 1;
}

std::uint64_t checksum_of(const Staging::Block& block) {
  return HighwayHash({block.version, block.number, block.size_bytes, 0})
      .add({block.data, block.size_bytes})
      .value();
}

// What lies beyond the end of the file, or cannot be read, counts as zeros.
void read_or_zero(const os::Descriptor& file, std::uint64_t offset, void* into, std::size_t size) {
  std::size_t done = 0;
  try {
    done = os::read_at(file.number(), offset, static_cast<std::byte*>(into), size);
  } catch (const std::system_error&) {
  }
  std::memset(static_cast<std::byte*>(into) + done, 0, size - done);
}

template <class Plain>
void write(const os::Descriptor& file, std::uint64_t offset, const Plain& value) {
  os::write_at(file.number(), offset, reinterpret_cast<const std::byte*>(&value), sizeof value);
}

bool follows(const Staging::Block& block, const Staging::Block& before) {
  return block.version == before.version && block.number == before.number + 1;
}

}  // namespace

struct Staging::Slot {
  std::uint64_t tag_and_position;
  std::uint64_t checksum;
  std::uint64_t tag() const { return tag_and_position >> kPositionBits; }
};

struct Staging::Bucket {
  std::array<Slot, 8> slots;
};

// Keeps writers from spoiling each other's blocks. That would only cost misses, so a holder that
// was suspended is not waited for.
class Staging::Lock {
 public:
  explicit Lock(const std::string& folder) : folder_(os::open_to_read(folder)) {
    for (int attempt = 0; folder_ && attempt < 1000 && !os::try_lock(folder_); ++attempt)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  // Closing is not enough: a child forked meanwhile has a copy of the descriptor.
  ~Lock() {
    if (folder_) os::unlock(folder_);
  }

 private:
  os::Descriptor folder_;
};

Staging::Staging(std::string folder, os::Descriptor index, os::Descriptor blocks,
                 std::uint64_t ring_bytes)
    : folder_(std::move(folder)),
      index_(std::move(index)),
      blocks_(std::move(blocks)),
      ring_bytes_(std::min(ring_bytes / kGrainBytes, kOffsetMask) * kGrainBytes) {
  const std::uint64_t index_bytes = os::status_of(index_.number()).size_bytes;
  if (index_bytes < kTableOffset + 2 * kNeighbours * sizeof(Bucket) || ring_bytes_ < kBlockBytes)
    throw std::invalid_argument("the staging files are too small");
  bucket_count_ = (index_bytes - kTableOffset) / sizeof(Bucket);
}

std::uint64_t Staging::bucket_of(const Block& block) const {
  const std::uint64_t hash = read::mix(block.version, block.number / kNeighbours);
  return hash % (bucket_count_ - kNeighbours + 1) + block.number % kNeighbours;
}

void Staging::load(std::vector<Block>& blocks) const {
  std::array<Bucket, kNeighbours> buckets;
  for (std::size_t first = 0, count; first < blocks.size(); first += count) {
    for (count = 1; first + count < blocks.size(); ++count) {
      const Block& block = blocks[first + count];
      if (!follows(block, blocks[first + count - 1]) || block.number % kNeighbours == 0) break;
    }
    read_or_zero(index_, kTableOffset + bucket_of(blocks[first]) * sizeof(Bucket), buckets.data(),
                 count * sizeof(Bucket));
    for (std::size_t i = 0; i < count; ++i) {
      Block& block = blocks[first + i];
      const std::uint64_t tag = tag_of(block);
      for (const Slot& slot : buckets[i].slots) {
        if (block.is_loaded || slot.tag() != tag) continue;
        read_or_zero(blocks_, offset_of(slot.tag_and_position), block.data, block.size_bytes);
        block.is_loaded = checksum_of(block) == slot.checksum;
      }
    }
  }
}

void Staging::store(const std::vector<Block>& blocks) {
  // Several blocks share the cost of the lock, but a lap's end must not waste much of the ring.
  const std::size_t most = std::clamp<std::uint64_t>(ring_bytes_ / kBlockBytes / 32, 1, 64);
  try {
    for (std::size_t first = 0; first < blocks.size(); first += most)
      store_run(&blocks[first], std::min(most, blocks.size() - first));
  } catch (const std::system_error& error) {
    last_error_.store(error.code().value(), std::memory_order_relaxed);
  }
}

void Staging::store_run(const Block* blocks, std::size_t count) {
  std::uint64_t needed = 0, position;
  for (std::size_t i = 0; i < count; ++i) needed += grains(blocks[i].size_bytes);
  {
    const Lock lock(folder_);
    read_or_zero(index_, 0, &position, sizeof position);
    if (offset_of(position) + needed * kGrainBytes > ring_bytes_)
      position = (position | kOffsetMask) + 1;
    position &= kPositionMask;
    write(index_, 0, position + needed);
  }
  std::vector<Slot> slots;
  for (const Block* block = blocks; block != blocks + count; ++block) {
    os::write_at(blocks_.number(), offset_of(position), block->data, block->size_bytes);
    slots.push_back({tag_of(*block) << kPositionBits | position, checksum_of(*block)});
    position += grains(block->size_bytes);
  }
  const Lock lock(folder_);
  read_or_zero(index_, 0, &position, sizeof position);
  for (std::size_t i = 0; i < count; ++i) list(blocks[i], slots[i], position);
}

// Takes the slot of an earlier copy of the block, or else an empty one, or else the oldest.
void Staging::list(const Block& block, const Slot& slot, std::uint64_t head) {
  const std::uint64_t offset = kTableOffset + bucket_of(block) * sizeof(Bucket);
  Bucket bucket;
  read_or_zero(index_, offset, &bucket, sizeof bucket);
  const auto worthlessness = [&](const Slot& other) {
    if (other.checksum == slot.checksum) return kPositionMask + 2;
    return other.tag() == 0 ? kPositionMask + 1 : (head - other.tag_and_position) & kPositionMask;
  };
  const auto taken = std::max_element(
      bucket.slots.begin(), bucket.slots.end(),
      [&](const Slot& a, const Slot& b) { return worthlessness(a) < worthlessness(b); });
  write(index_, offset + (taken - bucket.slots.begin()) * sizeof(Slot), slot);
}

}  // namespace fastloader::storage
