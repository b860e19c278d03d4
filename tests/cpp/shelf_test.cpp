// What is found on a shelf must be whole and its own key's, whoever is killed and whenever.
#include "cache/shelf.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "codecs/palette.h"
#include "read_test_kit.h"
#include "sources/kept_pixels.h"

namespace {

using namespace fastloader;
using namespace fastloader::read;
using namespace fastloader::read::test;
using Bytes = std::vector<std::byte>;

constexpr std::uint64_t kKeys = 200, kGroups = 3;

Bytes content_of(std::uint64_t key) {
  Bytes content(2 + mix(1, key) % 9000);
  for (std::size_t i = 0; i < content.size(); ++i) content[i] = std::byte(key * 31 + i);
  return content;
}

struct Fixture {
  Fixture(std::size_t memory_bytes, std::size_t disk_bytes) : memory(make_cache(memory_bytes)) {
    Shelf::Disk disk;
    if (disk_bytes) {
      auto block = std::make_shared<SharedBlock>(ChunkCache::block_bytes(disk_bytes, false));
      disk.index = std::make_shared<ChunkCache>(std::move(block), disk_bytes, false);
      disk.index->grow_budget(disk_bytes);
      disk.index->limit_kept(disk_bytes);
      disk.file = os::shared_memory("disk", 0, os::Extent::kGrowing);
    }
    memory->limit_kept(memory_bytes);
    shelf = std::make_shared<Shelf>(memory, std::move(disk), counters);
  }

  std::shared_ptr<ChunkCache> memory;
  std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  std::shared_ptr<Shelf> shelf;
};

// Returns whether it was a hit.
bool take_or_put(Shelf& shelf, std::uint64_t number) {
  const CacheKey key{1, number, 1 + number % kGroups};
  const Bytes wanted = content_of(number);
  if (const auto found = shelf.find(key)) {
    const ByteView bytes = found.bytes();
    require(Bytes(bytes.data, bytes.data + bytes.size) == wanted, "an entry is whole");
    return true;
  }
  shelf.put(key, {{wanted.data(), 1}, {wanted.data() + 1, wanted.size() - 1}});
  return false;
}

std::uint64_t hits_in_an_epoch(Shelf& shelf) {
  std::uint64_t hits = 0;
  for (std::uint64_t number = 0; number < kKeys; ++number) hits += take_or_put(shelf, number);
  return hits;
}

// Chunks come and go in the same memory.
void churn(Fixture& fixture, int seed, long rounds) {
  std::mt19937_64 luck(seed);
  for (long round = 0; round < rounds; ++round) {
    take_or_put(*fixture.shelf, luck() % kKeys);
    if (luck() % 40 == 0) fixture.shelf->release(1 + luck() % kGroups, luck() % 2);
    if (luck() % 4) continue;
    const std::uint64_t number = luck() % kKeys;
    const Bytes wanted = content_of(kKeys + number);
    auto lease = fixture.memory->acquire({2, number}, wanted.size(), ChunkCache::Mode::kIfRoom);
    if (lease && lease.must_fill()) {
      std::copy(wanted.begin(), wanted.end(), lease.data());
      lease.publish();
    }
    require(!lease || std::equal(wanted.begin(), wanted.end(), lease.data()), "a chunk is whole");
  }
}

void killed_processes_leave_nothing_half_written() {
  Fixture fixture(200'000, 1'000'000);
  std::mt19937 luck(0);
  for (int round = 0; round < scaled(20); ++round) {
    const pid_t child = fork();
    require(child >= 0, "fork");
    if (child == 0) {
      alarm(20);
      churn(fixture, round, 1L << 40);
    }
    churn(fixture, -round, 20 + luck() % 100);
    kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "a child ran until its end");
  }
  for (std::uint64_t group = 1; group <= kGroups; ++group) fixture.shelf->release(group, false);
  hits_in_an_epoch(*fixture.shelf);
  require(hits_in_an_epoch(*fixture.shelf) == kKeys, "the room is back");
}

void threads_find_only_their_entries() {
  Fixture fixture(200'000, 200'000);
  on_threads(3, [&](int thread) { churn(fixture, thread, scaled(600)); });
}

void it_fills_and_then_evicts_only_what_is_released() {
  Fixture fixture(450'000, 0);
  require(hits_in_an_epoch(*fixture.shelf) == 0, "it begins empty");
  const std::uint64_t hits = hits_in_an_epoch(*fixture.shelf);
  require(hits > kKeys * 2 / 5 && hits < kKeys * 3 / 5, "half fit");
  require(hits_in_an_epoch(*fixture.shelf) == hits, "the same stay");
  require(fixture.counters->cache_hits == 2 * hits, "hits are counted");
  const Bytes large(400'000);
  require(!fixture.shelf->put({3, 0, 9}, {{large.data(), large.size()}}), "nothing gives way");
  for (std::uint64_t group = 1; group <= kGroups; ++group) fixture.shelf->release(group, true);
  require(fixture.shelf->put({3, 0, 9}, {{large.data(), large.size()}}), "what is released does");
}

void tiny_entries_leave_some_for_chunks() {
  Fixture fixture(1 << 20, 0);
  const std::byte one{1};
  std::uint64_t kept = 0;
  while (fixture.shelf->put({1, kept, 1}, {{&one, 1}})) ++kept;
  require(kept > 4096 && bool(fixture.shelf->find({1, 0, 1})), "the first is still there");
  require(bool(fixture.memory->acquire({2, 0}, 100, ChunkCache::Mode::kIfRoom)), "a chunk fits");
}

void a_palette_gives_the_same_bits() {
  std::mt19937_64 luck(0);
  int coded_count = 0;
  for (int round = 0; round < scaled(200); ++round) {
    const PaletteForm form{std::size_t{2} << luck() % 3, 1 + luck() % 4};
    const std::size_t count = luck() % 3000 * form.lanes, kinds = 1 + luck() % 300;
    const std::size_t plane = 1 + luck() % 6000;
    Bytes elements(count * form.element_bytes), again(elements.size());
    for (std::size_t at = 0; at < count; ++at) {
      const std::uint64_t value = mix(round + at / plane, luck() % kinds);
      std::memcpy(&elements[at * form.element_bytes], &value, form.element_bytes);
    }
    Buffer coded;
    std::size_t size_bytes = 0;
    if (!code_by_palette({elements.data(), elements.size()}, form, coded, size_bytes)) continue;
    ++coded_count;
    const Bytes exact(coded.data(), coded.data() + size_bytes);
    expand_palette({exact.data(), size_bytes}, form, again.data(), again.size());
    require(again == elements && 4 * size_bytes <= 3 * elements.size(), "smaller, and the same");
  }
  require(coded_count > 40, "some had few values");
}

void kept_pixels_are_those_of_the_file() {
  using namespace image;
  Fixture fixture(64 << 20, 0);
  const KeptPixels kept{fixture.shelf, 1};
  std::mt19937 luck(0);
  const auto up_to = [&](std::int64_t most) { return 1 + std::int64_t(luck() % most); };
  const auto flat = [](const Pixels& pixels) {
    std::vector<std::uint32_t> all;
    for (int y = 0; y < pixels.height; ++y) {
      for (int x = 0; x < pixels.width; ++x) all.push_back(load_pixel(pixels.row(y), x) << 8);
    }
    return all;
  };
  for (int round = 0; round < scaled(100); ++round) {
    const bool is_grey = round % 4 == 0;
    const Bitmap form{{up_to(40), up_to(40)}, is_grey ? Packing::kGrey : Packing::kRgb};
    Bytes file(form.size_bytes() + sizeof round);
    for (std::byte& each : file) each = std::byte(luck());
    int decodings = 0;
    const auto from_file = [&](const Moves& moves) {
      ++decodings;
      return render(moves, file.data(), form);
    };
    Moves first(form.size);
    if (round % 2) first.resize({up_to(30), up_to(30)}, Filter::kBicubic, Rounding::kPillow, {});
    first.fixed = first.list.size();
    for (int epoch = 0; epoch < 3; ++epoch) {
      Moves moves = first;
      const Size size{up_to(moves.output.width), up_to(moves.output.height)};
      moves.crop(moves.output.width - size.width, 0, size);
      moves.flip(epoch == 1);
      const auto ours = flat(kept.render(moves, {file.data(), file.size()}, is_grey, from_file));
      require(ours == flat(render(moves, file.data(), form)), "the same pixels");
    }
    require(decodings == 1, "it is decoded once");
  }
}

}  // namespace

int main() {
  killed_processes_leave_nothing_half_written();  // First, while this process has no threads.
  threads_find_only_their_entries();
  it_fills_and_then_evicts_only_what_is_released();
  tiny_entries_leave_some_for_chunks();
  a_palette_gives_the_same_bits();
  kept_pixels_are_those_of_the_file();
}
