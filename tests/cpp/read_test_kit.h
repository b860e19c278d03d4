// What the tests of the read engine share.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "cache/chunk_cache.h"

namespace fastloader::read::test {

inline void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

inline int scaled(int rounds) {
  const char* factor = std::getenv("FASTLOADER_TEST_ROUNDS");
  return rounds * std::max(1, factor ? std::atoi(factor) : 1);
}

// For a loop of `rounds` that must also meet something that depends on the scheduler. It goes on
// until that has happened, or for a minute.
class Rounds {
 public:
  explicit Rounds(int rounds) : rounds_(rounds) {}
  bool has_more(std::uint64_t done, bool has_happened) const {
    return done < rounds_ || (!has_happened && os::monotonic_s() < give_up_s_);
  }

 private:
  std::uint64_t rounds_;
  double give_up_s_ = os::monotonic_s() + 60;
};

inline std::uint64_t fold(std::uint64_t digest, const void* data, std::size_t size_bytes) {
  for (std::size_t i = 0; i < size_bytes; ++i) {
    digest = mix(digest, static_cast<const std::uint8_t*>(data)[i]);
  }
  return digest;
}

// For .ci/arm, which requires the same lines of two processors.
inline void print_digest(const char* name, unsigned long long digest) {
  std::printf("digest of %s: %016llx\n", name, digest);
}

inline std::shared_ptr<ChunkCache> make_cache(std::size_t budget_bytes) {
  const std::size_t capacity = std::max<std::size_t>(1, budget_bytes);
  auto block = std::make_shared<SharedBlock>(ChunkCache::block_bytes(capacity));
  auto cache = std::make_shared<ChunkCache>(std::move(block), capacity);
  cache->grow_budget(budget_bytes);
  return cache;
}

template <class Work>
void on_threads(int count, Work work) {
  std::vector<std::thread> threads;
  for (int number = 0; number < count; ++number) threads.emplace_back(work, number);
  for (auto& thread : threads) thread.join();
}

}  // namespace fastloader::read::test
