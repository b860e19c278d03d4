#include "storage/digest.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "storage/highway_hash.h"

namespace fastloader::read {
namespace {

constexpr std::size_t kStreams = HighwayHash::kTogether;
constexpr std::size_t kStreamBytes = 256 << 10, kBlockBytes = kStreams * kStreamBytes;
constexpr std::size_t kBlocksPerThread = 4;  // Fewer take less time than starting it.
constexpr HighwayHash::Lanes kKey = {1, 2, 3, 4};

void hash_block(const std::byte* block, std::uint64_t* values) {
  std::vector<HighwayHash> hashes(kStreams, HighwayHash(kKey));
  HighwayHash* pointers[kStreams];
  ByteView streams[kStreams];
  for (std::size_t i = 0; i < kStreams; ++i) {
    pointers[i] = &hashes[i];
    streams[i] = {block + i * kStreamBytes, kStreamBytes};
  }
  HighwayHash::add_together(pointers, streams, kStreams);
  for (std::size_t i = 0; i < kStreams; ++i) values[i] = hashes[i].value();
}

}  // namespace

std::uint64_t digest(ByteView bytes, std::size_t threads) {
  const std::size_t blocks = bytes.size / kBlockBytes;
  std::vector<std::uint64_t> values(blocks * kStreams);
  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t block; (block = next++) < blocks;) {
      hash_block(bytes.data + block * kBlockBytes, &values[block * kStreams]);
    }
  };
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < std::min(threads, blocks / kBlocksPerThread)) {
      helpers.emplace_back(work);
    }
  } catch (const std::system_error&) {
    // No more threads are allowed. Those that started share the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  return HighwayHash(kKey)
      .add({reinterpret_cast<const std::byte*>(values.data()), values.size() * sizeof values[0]})
      .add({bytes.data + blocks * kBlockBytes, bytes.size % kBlockBytes})
      .value();
}

}  // namespace fastloader::read
