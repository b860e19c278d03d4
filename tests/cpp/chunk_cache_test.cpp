// Threads and processes share one small cache. A lease must always hold its own key's bytes, and
// a process that is killed at any moment must cost the others nothing but time.
#include "cache/chunk_cache.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "cache/read_ahead.h"
#include "read_test_kit.h"

namespace {

using namespace fastloader;
using namespace fastloader::read;
using namespace fastloader::read::test;
using Mode = ChunkCache::Mode;

constexpr std::size_t kKeys = 300, kLargestBytes = 3000;

CacheKey key_of(std::uint64_t chunk) { return {7, chunk}; }
std::size_t size_of(std::uint64_t chunk) { return 1 + mix(1, chunk) % (chunk % 4 ? 99 : 3000); }

void fill(std::byte* into, std::uint64_t chunk) {
  for (std::size_t i = 0; i < size_of(chunk); ++i) into[i] = std::byte(chunk * 31 + i);
}

void check(const ChunkCache::Lease& lease, std::uint64_t chunk) {
  std::byte wanted[kLargestBytes];
  fill(wanted, chunk);
  require(!std::memcmp(lease.data(), wanted, size_of(chunk)), "a lease holds its chunk");
}

class MadeChunk : public Chunk {
 public:
  MadeChunk(std::uint64_t number, std::size_t size_bytes, std::function<void(std::byte*)> make)
      : number_(number), size_bytes_(size_bytes), make_(std::move(make)) {}
  std::string describe() const override { return "a chunk"; }
  CacheKey key() const override { return key_of(number_); }
  std::size_t size_bytes() const override { return size_bytes_; }
  bool is_slow() const override { return false; }
  void request(ReadBatch&, Counters&) override {}
  void decode(const ReadBatch&, std::byte* into, Counters&) override { make_(into); }

 private:
  std::uint64_t number_;
  std::size_t size_bytes_;
  std::function<void(std::byte*)> make_;
};

// Through a loader, as one announced use. Empty if it was cancelled.
std::vector<std::byte> load(ChunkCache& cache, MadeChunk chunk, Counters& counters,
                            const std::atomic<bool>* cancelled = nullptr) {
  std::vector<std::byte> bytes;
  ChunkLoader loader(&cache, counters, cancelled, [&](Chunk&, const std::byte* decoded) {
    bytes.assign(decoded, decoded + chunk.size_bytes());
    return 1;
  });
  if (!loader.use_if_ready(chunk)) loader.add({&chunk, true});
  loader.finish();
  return bytes;
}

// Every mode, with some fills given up and some leases held across others.
void churn(ChunkCache& cache, int seed, long rounds) {
  std::mt19937_64 luck(seed);
  ChunkCache::Lease held;
  std::uint64_t held_chunk = 0;
  for (long round = 0; round < rounds; ++round) {
    const std::uint64_t chunk = luck() % kKeys, ticket = luck();
    const bool is_announced = luck() % 8 == 0;
    if (is_announced) cache.expect(key_of(chunk), 1, ticket);
    auto lease = cache.acquire(key_of(chunk), size_of(chunk), static_cast<Mode>(luck() % 6));
    if (is_announced) cache.forget(key_of(chunk), ticket);
    if (!lease || (lease.must_fill() && luck() % 16 == 0)) continue;
    if (lease.must_fill()) {
      fill(lease.data(), chunk);
      lease.publish();
    }
    check(lease, chunk);
    lease.used(1);
    if (held) check(held, held_chunk);
    held = std::move(lease);
    held_chunk = chunk;
  }
}

void killed_processes_block_nobody() {
  constexpr std::size_t kBudgetBytes = 40'000;
  const auto cache = make_cache(kBudgetBytes);
  std::mt19937 luck(0);
  for (int round = 0; round < scaled(25); ++round) {
    pid_t children[2];
    for (auto& child : children) {
      const int seed = static_cast<int>(luck());
      child = fork();
      require(child >= 0, "fork");
      if (child == 0) {
        alarm(20);
        churn(*cache, seed, 1L << 40);
      }
    }
    for (const auto child : children) {
      usleep(2000 + luck() % 8000);
      kill(child, SIGKILL);
      churn(*cache, round, 200);
      int status = 0;
      waitpid(child, &status, 0);
      require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "a child ran until its end");
    }
  }
  // What they announced may stay until it stalls, but a reader that waits gets past that.
  usleep(60'000);
  cache->acquire({8, 0}, kBudgetBytes, Mode::kWait).publish();
  require(bool(cache->acquire({8, 0}, kBudgetBytes, Mode::kIfReady)), "the whole budget is back");
}

void threads_see_only_their_chunks() {
  for (const std::size_t budget_bytes : {0, 20'000, 1'000'000}) {
    const auto cache = make_cache(budget_bytes);
    on_threads(4, [&](int seed) { churn(*cache, seed, scaled(3000)); });
  }
}

void a_chunk_that_fits_is_decoded_once() {
  const auto cache = make_cache(kKeys * kLargestBytes);
  std::vector<int> decodes(kKeys);  // Not atomic: a second decoder would be a race.
  Counters counters;
  on_threads(4, [&](int) {
    for (std::uint64_t chunk = 0; chunk < kKeys; ++chunk) {
      const auto decode = [&](std::byte* into) {
        ++decodes[chunk];
        std::this_thread::yield();
        fill(into, chunk);
      };
      const auto bytes = load(*cache, {chunk, size_of(chunk), decode}, counters);
      require(bytes.at(0) == std::byte(chunk * 31), "the chunk's own bytes");
    }
  });
  require(std::count(decodes.begin(), decodes.end(), 1) == kKeys, "one decode each");
  require(counters.cache_hits == 3 * kKeys, "the others were hits");
}

void a_chunk_gives_way_to_one_that_is_due_before_it() {
  const auto cache = make_cache(100);
  cache->acquire(key_of(3), 100, Mode::kWait).publish();
  for (const std::uint64_t chunk : {1, 3, 4}) cache->expect(key_of(chunk), 2, 9);
  require(!cache->acquire(key_of(4), 100, Mode::kExpected), "not to one that is due after it");
  auto first = cache->acquire(key_of(1), 100, Mode::kExpected);
  require(bool(first), "room for the chunk that is due first");
  first.publish();
  first = {};
  require(!cache->acquire(key_of(3), 100, Mode::kExpected), "which then keeps it");
}

void gaps_between_expected_chunks_are_joined() {
  const std::uint64_t first = 4, second = 8;
  const auto cache = make_cache(size_of(first) + size_of(second) + 3 * 500);
  Counters counters;
  for (const auto chunk : {first, second}) {
    cache->acquire({8, chunk}, 500, Mode::kWait).publish();
    load(*cache, {chunk, size_of(chunk), [&](std::byte* to) { fill(to, chunk); }}, counters);
    cache->expect(key_of(chunk), 1, 9);
  }
  const auto large = cache->acquire({8, 0}, 3 * 500, Mode::kIfRoom);
  require(bool(large), "room in three gaps");
  std::memset(large.data(), 0, 3 * 500);
  for (const auto chunk : {first, second}) {
    const auto moved = cache->acquire(key_of(chunk), size_of(chunk), Mode::kIfReady);
    require(bool(moved), "an expected chunk stays");
    check(moved, chunk);
  }
}

void reading_ahead_stays_in_order_and_within_the_budget() {
  constexpr std::size_t kChunkBytes = 64;
  const auto cache = make_cache(3 * kChunkBytes);
  std::atomic<std::size_t> decodes{0};
  const auto decoder = [&](std::uint64_t chunk) {
    return [&decodes, chunk](std::byte* into) {
      std::memset(into, static_cast<int>(chunk), kChunkBytes);
      ++decodes;
    };
  };
  std::vector<Upcoming> chunks;
  for (std::uint64_t chunk = 0; chunk < kKeys; ++chunk) {
    const auto made = std::make_shared<MadeChunk>(chunk, kChunkBytes, decoder(chunk));
    chunks.push_back({cache, made, std::make_shared<Counters>(), 1});
  }
  ReadAhead ahead;
  ahead.announce(std::move(chunks));
  Counters counters;
  for (std::uint64_t chunk = 0; chunk < kKeys; ++chunk) {
    const auto bytes = load(*cache, {chunk, kChunkBytes, decoder(chunk)}, counters);
    require(bytes.back() == std::byte(chunk), "the right chunk");
    require(decodes <= chunk + 4, "no further ahead than the budget");
  }
  stop_reading_ahead();
}

void memory_that_could_not_be_reserved_is_asked_for_again() {
  constexpr std::size_t kBytes = 1 << 20;
  const auto block = std::make_shared<SharedBlock>(ChunkCache::block_bytes(kBytes));
  ChunkCache cache(block, kBytes);
  cache.grow_budget(kBytes);
  // Beyond the file's end, a write is a SIGBUS just as in a hole that cannot be backed.
  require(ftruncate(block->file().number(), block->size() - kBytes) == 0, "a shorter file");
  rlimit usual;
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{1, usual.rlim_max};
  signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  bool was_refused = false;
  try {
    cache.acquire(key_of(1), kBytes, Mode::kWait);
  } catch (const std::system_error&) {
    was_refused = true;
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  require(was_refused, "a shortage is an error");
  std::memset(cache.acquire(key_of(1), kBytes, Mode::kWait).data(), 1, kBytes);
}

void a_wait_for_another_reader_ends() {
  const auto cache = make_cache(1000);
  const auto stuck = cache->acquire(key_of(1), 100, Mode::kWait);
  const MadeChunk chunk(1, 100, [](std::byte* into) { std::memset(into, 7, 100); });
  Counters counters;
  static std::atomic<bool> cancelled{false};
  ChunkCache::while_waiting = [] { cancelled = true; };
  require(load(*cache, chunk, counters, &cancelled).empty(), "when its batch is cancelled");
  ChunkCache::while_waiting = [] { throw std::domain_error("Ctrl-C"); };
  try {
    load(*cache, chunk, counters);
    require(false, "on a signal");
  } catch (const std::domain_error&) {
  }
  ChunkCache::while_waiting = nullptr;
  require(load(*cache, chunk, counters).at(99) == std::byte{7}, "when the other is overdue");
}

}  // namespace

int main() {
  killed_processes_block_nobody();  // First, while this process has no threads.
  memory_that_could_not_be_reserved_is_asked_for_again();
  a_wait_for_another_reader_ends();
  threads_see_only_their_chunks();
  a_chunk_that_fits_is_decoded_once();
  a_chunk_gives_way_to_one_that_is_due_before_it();
  gaps_between_expected_chunks_are_joined();
  reading_ahead_stays_in_order_and_within_the_budget();
}
