// Threads read through two SlowStorages that share one small, wrapping ring, while another thread
// scribbles on its files. Every byte must be the origin's.
#include "storage/staging.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <thread>

#include "storage/highway_hash.h"
#include "storage/slow_storage.h"

namespace {

using namespace fastloader;
using namespace fastloader::read;

constexpr std::uint64_t kFileBytes = 300'001, kRingBytes = 400 << 10, kIndexBytes = 16 << 10;
const std::string kNames[] = {"a", "bb", "ccc"};

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

std::byte byte_at(Version version, std::uint64_t offset) {
  return static_cast<std::byte>((offset + version * 977) * 2654435761 >> 13);
}

class CountingOrigin : public Backend {
 public:
  std::vector<FileFacts> describe(const std::vector<const std::string*>& names) override {
    std::vector<FileFacts> facts;
    for (const std::string* name : names) facts.push_back({name->size(), kFileBytes});
    described += names.size();
    return facts;
  }
  const std::string* fetch(const std::vector<Range>& ranges) override {
    for (const Range& range : ranges) {
      require(range.offset + range.size_bytes <= kFileBytes, "a request within the file");
      for (std::size_t i = 0; i < range.size_bytes; ++i)
        range.into[i] = byte_at(range.version, range.offset + i);
      fetched_bytes += range.size_bytes;
    }
    return nullptr;
  }
  std::atomic<std::uint64_t> fetched_bytes{0}, described{0};
};

void read_and_check(SlowStorage& storage, int seed, int files, int rounds) {
  std::mt19937_64 luck(seed);
  for (int round = 0; round < rounds; ++round) {
    Buffer buffers[4];
    Read reads[4];
    for (int i = 0; i < 4; ++i) {
      const std::string& name = kNames[luck() % files];
      const std::size_t size = luck() % (luck() % 2 ? 100 : 50'000);
      const auto offset = static_cast<std::int64_t>(luck() % (kFileBytes - size + 1));
      reads[i] = {&name, storage.version(name), offset, size, buffers[i].resize(size)};
    }
    storage.read(reads, 4);
    for (const Read& done : reads) {
      for (std::size_t i = 0; i < done.size_bytes; ++i)
        require(done.into[i] == byte_at(done.version, done.offset + i), "the origin's bytes");
    }
    if (round % 16 == 0) storage.refresh();
  }
}

void check_that_both_hashes_agree() {
  std::vector<std::byte> bytes(200);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = byte_at(1, i);
  for (std::size_t size = 0; size <= bytes.size(); ++size) {
    HighwayHash whole({1, 2, 3, 4}), parts({1, 2, 3, 4}, false);
    whole.add({bytes.data(), size});
    parts.add({bytes.data(), size / 3}).add({bytes.data() + size / 3, size - size / 3});
    require(whole.value() == parts.value(), "one hash, however it is computed");
  }
}

void check_that_hashing_together_changes_nothing() {
  std::mt19937_64 luck(0);
  std::vector<std::byte> bytes(600);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = byte_at(2, i);
  for (int round = 0; round < 2000; ++round) {
    std::vector<HighwayHash> together, alone;
    ByteView parts[HighwayHash::kTogether];
    HighwayHash* pointers[HighwayHash::kTogether];
    for (std::uint64_t i = 0, count = 1 + luck() % HighwayHash::kTogether; i < count; ++i) {
      const ByteView start{bytes.data(), luck() % 40};
      parts[i] = {bytes.data() + luck() % 300, luck() % 300};
      together.emplace_back(HighwayHash::Lanes{i}, round % 2).add(start);
      alone.emplace_back(HighwayHash::Lanes{i}, false).add(start).add(parts[i]);
    }
    for (std::size_t i = 0; i < together.size(); ++i) pointers[i] = &together[i];
    HighwayHash::add_together(pointers, parts, together.size());
    for (std::size_t i = 0; i < together.size(); ++i)
      require(together[i].value() == alone[i].value(), "the same hash beside others");
  }
}

void check_that_facts_expire() {
  const auto origin = std::make_shared<CountingOrigin>();
  SlowStorage lasting(origin, nullptr), fleeting(origin, nullptr, 0.001);
  for (SlowStorage* storage : {&lasting, &fleeting}) storage->version(kNames[0]);
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  lasting.version(kNames[0]);
  require(origin->described == 2, "a fact is remembered");
  fleeting.version(kNames[0]);
  require(origin->described == 3, "an old fact is asked again");
}

}  // namespace

int main() {
  check_that_both_hashes_agree();
  check_that_hashing_together_changes_nothing();
  check_that_facts_expire();
  std::string folder = std::filesystem::temp_directory_path() / "staging-XXXXXX";
  require(::mkdtemp(folder.data()), "a folder");
  const auto open = [&](const char* name) {
    return os::Descriptor(::open((folder + name).c_str(), O_RDWR | O_CREAT, 0600));
  };
  const os::Descriptor index = open("/index"), blocks = open("/blocks");
  require(::ftruncate(index.number(), kIndexBytes) == 0, "an index");
  const auto origin = std::make_shared<CountingOrigin>();
  const auto staging = [&] {
    return std::make_shared<Staging>(folder, open("/index"), open("/blocks"), kRingBytes);
  };
  SlowStorage first(origin, staging()), second(origin, staging()), unstaged(origin, nullptr);

  read_and_check(first, 0, 1, 100);
  read_and_check(second, 0, 1, 100);
  require(origin->fetched_bytes <= kFileBytes, "a file that fits is fetched once");
  read_and_check(unstaged, 0, 3, 50);

  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i)
    threads.emplace_back([&, i] { read_and_check(i % 2 ? first : second, i, 3, 150); });
  threads.emplace_back([&] {
    std::mt19937_64 luck(9);
    for (int i = 0; i < 300; ++i) {
      const std::uint64_t junk = luck();
      const auto* bytes = reinterpret_cast<const std::byte*>(&junk);
      os::write_at(index.number(), i % 10 ? luck() % (kIndexBytes - 8) : 0, bytes, 8);
      os::write_at(blocks.number(), luck() % (kRingBytes - 8), bytes, 8);
      std::this_thread::sleep_for(std::chrono::microseconds(300));
    }
  });
  for (std::thread& thread : threads) thread.join();
  require(os::status_of(blocks.number()).size_bytes <= kRingBytes, "the limit");
  std::filesystem::remove_all(folder);
}
