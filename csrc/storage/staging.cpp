#include "storage/staging.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "storage/highway_hash.h"

namespace fastloader::read {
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
  return mix(~block.version, block.number) % 0xffff + 1;
}

std::vector<std::uint64_t> checksums_of(const std::vector<const Staging::Block*>& blocks) {
  constexpr std::size_t kTogether = HighwayHash::kTogether;
  std::vector<std::uint64_t> checksums;
  std::optional<HighwayHash> hashes[kTogether];
  HighwayHash* pointers[kTogether];
  ByteView bytes[kTogether];
  for (std::size_t first = 0; first < blocks.size(); first += kTogether) {
    const std::size_t count = std::min(kTogether, blocks.size() - first);
    for (std::size_t i = 0; i < count; ++i) {
      const Staging::Block& block = *blocks[first + i];
      pointers[i] =
          &hashes[i].emplace(HighwayHash::Lanes{block.version, block.number, block.size_bytes, 0});
      bytes[i] = {block.data, block.size_bytes};
    }
    HighwayHash::add_together(pointers, bytes, count);
    for (std::size_t i = 0; i < count; ++i) checksums.push_back(hashes[i]->value());
  }
  return checksums;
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

// Calls move(offset, data, size) once for blocks that adjoin both in memory and in the ring.
template <class OffsetOf, class Move>
void for_each_stretch(const std::vector<const Staging::Block*>& blocks, OffsetOf offset,
                      Move move) {
  for (std::size_t first = 0, end = 0; first < blocks.size(); first = end) {
    std::size_t size_bytes = 0;
    for (; end < blocks.size() && offset(end) == offset(first) + size_bytes &&
           blocks[end]->data == blocks[first]->data + size_bytes;
         ++end)
      size_bytes += blocks[end]->size_bytes;
    move(offset(first), blocks[first]->data, size_bytes);
  }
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
  explicit Lock(const std::string& folder) {
    const double give_up_s = os::monotonic_s() + 0.1;
    while (!(held_ = os::try_lock_folder(folder)) && os::monotonic_s() < give_up_s)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  ~Lock() {
    if (held_) os::unlock_folder(std::move(*held_));
  }

 private:
  std::optional<os::Descriptor> held_;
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
  const std::uint64_t hash = mix(block.version, block.number / kNeighbours);
  return hash % (bucket_count_ - kNeighbours + 1) + block.number % kNeighbours;
}

void Staging::load(std::vector<Block>& blocks) const {
  for (std::size_t first = 0, count; first < blocks.size(); first += count) {
    for (count = 1; first + count < blocks.size(); ++count) {
      const Block& block = blocks[first + count];
      if (!follows(block, blocks[first + count - 1]) || block.number % kNeighbours == 0) break;
    }
    load_neighbours(&blocks[first], count);
  }
}

void Staging::load_neighbours(Block* blocks, std::size_t count) const {
  std::array<Bucket, kNeighbours> buckets;
  read_or_zero(index_, kTableOffset + bucket_of(*blocks) * sizeof(Bucket), buckets.data(),
               count * sizeof(Bucket));
  // A tag is short, so a block may have several candidates. Each round tries one of each.
  for (;;) {
    std::vector<const Block*> tried;
    std::array<Slot, kNeighbours> slots;
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t tag = tag_of(blocks[i]);
      auto& candidates = buckets[i].slots;
      const auto slot = std::find_if(candidates.begin(), candidates.end(),
                                     [tag](const Slot& other) { return other.tag() == tag; });
      if (blocks[i].is_loaded || slot == candidates.end()) continue;
      slots[tried.size()] = std::exchange(*slot, {});
      tried.push_back(&blocks[i]);
    }
    if (tried.empty()) return;
    const auto offset = [&](std::size_t i) { return offset_of(slots[i].tag_and_position); };
    for_each_stretch(tried, offset, [this](std::uint64_t at, std::byte* data, std::size_t size) {
      read_or_zero(blocks_, at, data, size);
    });
    const std::vector<std::uint64_t> checksums = checksums_of(tried);
    for (std::size_t i = 0; i < tried.size(); ++i)
      blocks[tried[i] - blocks].is_loaded = checksums[i] == slots[i].checksum;
  }
}

void Staging::store(const std::vector<Block>& blocks) {
  // Several blocks share the cost of the lock, but a lap's end must not waste much of the ring.
  const std::size_t most = std::clamp<std::uint64_t>(ring_bytes_ / kBlockBytes / 32, 1, 64);
  try {
    for (std::size_t first = 0; first < blocks.size(); first += most)
      store_run(&blocks[first], std::min(most, blocks.size() - first));
  } catch (const std::system_error& error) {
    last_error_.store(error.code().default_error_condition().value(), std::memory_order_relaxed);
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
  std::vector<const Block*> stored;
  std::vector<std::uint64_t> positions;
  for (const Block* block = blocks; block != blocks + count; ++block) {
    stored.push_back(block);
    positions.push_back(std::exchange(position, position + grains(block->size_bytes)));
  }
  const auto offset = [&](std::size_t i) { return offset_of(positions[i]); };
  for_each_stretch(stored, offset, [this](std::uint64_t at, std::byte* data, std::size_t size) {
    os::write_at(blocks_.number(), at, data, size);
  });
  const std::vector<std::uint64_t> checksums = checksums_of(stored);
  const Lock lock(folder_);
  read_or_zero(index_, 0, &position, sizeof position);
  for (std::size_t i = 0; i < count; ++i)
    list(blocks[i], {tag_of(blocks[i]) << kPositionBits | positions[i], checksums[i]}, position);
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

}  // namespace fastloader::read
