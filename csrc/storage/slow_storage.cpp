#include "storage/slow_storage.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>
#include <unordered_map>

#include "storage/read_batch.h"
#include "storage/versions.h"

namespace fastloader::read {
namespace {

// Ranges this close share a request. Long ones are split, as one connection is slower than many.
constexpr std::uint64_t kGapBytes = 4 << 10;
constexpr std::size_t kRequestBytes = 4 << 20;
// The backend holds a copy of what it has in flight.
constexpr std::size_t kInFlightBytes = 32 << 20;

std::atomic<std::uint64_t> forks{0};

class DriveBackend : public Backend {
 public:
  std::vector<FileFacts> describe(const std::vector<const std::string*>& names) override {
    std::vector<FileFacts> all;
    for (const std::string* name : names) {
      // In this order, a change between the two calls shows as a stale version.
      const Version version = drive_->version(*name);
      const auto status = os::status_of(*name);
      all.push_back(status ? FileFacts{version, status->size_bytes, is_settled(version)}
                           : FileFacts{});
    }
    return all;
  }

  const std::string* fetch(const std::vector<Range>& ranges) override {
    ReadBatch reads(nullptr);
    for (const auto& [name, version, offset, size_bytes, into] : ranges) {
      reads.add({drive_.get(), name, version}, offset, size_bytes, into);
    }
    reads.flush();
    // Bytes of a file that was rewritten meanwhile must not be staged under its old version.
    for (const Range& range : ranges) {
      if (!have_same_stamps(drive_->version(*range.name), range.version)) return range.name;
    }
    return nullptr;
  }

  bool describes_quickly() const override { return true; }

 private:
  std::shared_ptr<Storage> drive_ = local_storage();
};

}  // namespace

std::shared_ptr<Backend> drive_backend() { return std::make_shared<DriveBackend>(); }

// What the backend has said about files. A forked child starts anew, since the lock may be held.
class SlowStorage::Memory {
 public:
  const std::uint64_t fork_number = forks.load();

  std::optional<FileFacts> recall(const std::string& name, std::uint64_t generation,
                                  double lifetime_s) {
    const std::lock_guard lock(mutex_);
    const auto entry = entries_.find(name);
    if (entry == entries_.end() || entry->second.generation < generation) return std::nullopt;
    if (os::monotonic_s() - entry->second.told_at_s > lifetime_s) return std::nullopt;
    return entry->second.facts;
  }

  void remember(const std::string& name, FileFacts facts, std::uint64_t generation,
                double asked_at_s = 0) {
    const std::lock_guard lock(mutex_);
    entries_[name] = {facts, generation, os::monotonic_s(), asked_at_s};
  }

  // Whether the question about `name` went out after the answer about `other` had come.
  bool was_asked_after(const std::string& name, const std::string& other) {
    const std::lock_guard lock(mutex_);
    const auto one = entries_.find(name), earlier = entries_.find(other);
    return one != entries_.end() && earlier != entries_.end() &&
           one->second.asked_at_s > earlier->second.told_at_s;
  }

 private:
  struct Entry {
    FileFacts facts;
    std::uint64_t generation;
    double told_at_s, asked_at_s;
  };
  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
};

SlowStorage::SlowStorage(std::shared_ptr<Backend> backend, std::shared_ptr<Staging> staging,
                         double facts_lifetime_s)
    : backend_(std::move(backend)),
      staging_(std::move(staging)),
      facts_lifetime_s_(facts_lifetime_s) {
  static std::once_flag once;
  std::call_once(once, [] { os::at_fork(nullptr, nullptr, [] { ++forks; }); });
  memory_ = new Memory;
}

SlowStorage::~SlowStorage() {
  if (memory_.load()->fork_number == forks) delete memory_.load();
}

SlowStorage::Memory& SlowStorage::memory() {
  Memory* current = memory_.load();
  if (current->fork_number == forks) return *current;
  auto fresh = std::make_unique<Memory>();
  return memory_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

FileFacts SlowStorage::facts(const std::string& name) {
  if (backend_->describes_quickly()) return backend_->describe({&name}).at(0);
  const std::uint64_t generation = generation_;
  if (const auto known = memory().recall(name, generation, facts_lifetime_s_)) return *known;
  const FileFacts facts = backend_->describe({&name}).at(0);
  memory().remember(name, facts, generation);
  return facts;
}

std::uint64_t SlowStorage::file_bytes(const std::string& name, Version version) {
  const FileFacts file = facts(name);
  if (!have_same_stamps(file.version, version)) throw_changed(name);
  return file.size_bytes;
}

void SlowStorage::look_up(const std::string* const* names, std::size_t count) {
  if (backend_->describes_quickly()) return;
  const std::uint64_t generation = generation_;
  // Sooner than facts() would, which asks about one file at a time.
  const double lifetime_s = facts_lifetime_s_ / 2;
  std::vector<const std::string*> unknown;
  std::copy_if(names, names + count, std::back_inserter(unknown), [&](const std::string* name) {
    return !memory().recall(*name, generation, lifetime_s);
  });
  if (unknown.empty()) return;
  std::sort(unknown.begin(), unknown.end(), [](auto a, auto b) { return *a < *b; });
  unknown.erase(
      std::unique(unknown.begin(), unknown.end(), [](auto a, auto b) { return *a == *b; }),
      unknown.end());
  const std::vector<FileFacts> facts = backend_->describe(unknown);
  for (std::size_t i = 0; i < unknown.size(); ++i)
    memory().remember(*unknown[i], facts.at(i), generation);
}

void SlowStorage::prove_absent(const std::string& name, const std::string& witness, Version known) {
  if (!memory().was_asked_after(witness, name)) {
    const double asked_at_s = os::monotonic_s();
    memory().remember(witness, backend_->describe({&witness}).at(0), generation_, asked_at_s);
  }
  if (!have_same_stamps(facts(witness).version, known)) throw_changed(witness);
}

void SlowStorage::throw_changed(const std::string& name) {
  // Files change together, as a shard does with its index.
  refresh();
  throw ReadError(in_quotes(name) + " changed while it was being read.", ReadError::Kind::kChanged,
                  true);
}

void SlowStorage::read(Read* reads, std::size_t count) {
  std::vector<const std::string*> names;
  for (std::size_t i = 0; i < count; ++i) {
    if (names.empty() || names.back() != reads[i].name) names.push_back(reads[i].name);
  }
  look_up(names.data(), names.size());

  std::vector<Range> staged, unstaged;
  std::vector<std::uint64_t> file_sizes;
  FileFacts file;
  for (std::size_t i = 0; i < count; ++i) {
    Read& wanted = reads[i];
    const std::string& name = *wanted.name;
    if (i == 0 || wanted.name != reads[i - 1].name) file = facts(name);
    const bool is_any = wanted.version == kAnyVersion;
    if (file.version == kAbsent || !(is_any || have_same_stamps(file.version, wanted.version)))
      throw_changed(name);
    const Read plain = naming_file(name, [&] { return wanted.resolved(file.size_bytes); });
    const Range range{&name, file.version, static_cast<std::uint64_t>(plain.offset),
                      plain.size_bytes, plain.into};
    if (range.size_bytes == 0) continue;
    if (staging_ && file.shows_changes) {
      staged.push_back(range);
      file_sizes.push_back(file.size_bytes);
    } else {
      unstaged.push_back(range);
    }
  }
  read_through_staging(staged, file_sizes);
  fetch(std::move(unstaged));
}

void SlowStorage::read_through_staging(const std::vector<Range>& ranges,
                                       const std::vector<std::uint64_t>& file_sizes) {
  constexpr std::uint64_t kBlockBytes = Staging::kBlockBytes;
  // A block that a range covers only in part is loaded aside, and copied from when it is there.
  struct Part {
    std::size_t skip_bytes, size_bytes;
    std::byte* into;
  };
  struct Missing {
    const std::string* name;
    Staging::Block block;
    std::unique_ptr<std::byte[]> aside;
    std::vector<Part> parts;
  };
  std::map<std::pair<Version, std::uint64_t>, Missing> missing;
  std::vector<Staging::Block> blocks;
  std::byte edges[2][kBlockBytes];
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    const Range& range = ranges[i];
    const auto part_of = [&range](const Staging::Block& block) {
      const std::uint64_t start = block.number * kBlockBytes, from = std::max(start, range.offset);
      const std::uint64_t to = std::min(start + block.size_bytes, range.offset + range.size_bytes);
      return Part{from - start, to - from, range.into + (from - range.offset)};
    };
    blocks.clear();
    const std::uint64_t last = (range.offset + range.size_bytes - 1) / kBlockBytes;
    for (std::uint64_t number = range.offset / kBlockBytes; number <= last; ++number) {
      const std::size_t size_bytes = std::min(kBlockBytes, file_sizes[i] - number * kBlockBytes);
      Staging::Block block{range.version, number, size_bytes, nullptr};
      const Part part = part_of(block);
      block.data = part.size_bytes == size_bytes ? part.into : edges[number == last];
      blocks.push_back(block);
    }
    staging_->load(blocks);
    for (const Staging::Block& block : blocks) {
      const Part part = part_of(block);
      if (block.is_loaded) {
        if (block.data != part.into)
          std::memcpy(part.into, block.data + part.skip_bytes, part.size_bytes);
        continue;
      }
      auto [entry, is_new] =
          missing.try_emplace({block.version, block.number}, Missing{range.name, block, {}, {}});
      Missing& miss = entry->second;
      if (is_new && block.data == part.into) continue;
      if (is_new) {
        miss.aside.reset(new std::byte[block.size_bytes]);
        miss.block.data = miss.aside.get();
      }
      miss.parts.push_back(part);
    }
  }
  if (missing.empty()) return;

  std::vector<Range> wanted;
  blocks.clear();
  for (const auto& [key, miss] : missing) {
    const Staging::Block& block = blocks.emplace_back(miss.block);
    wanted.push_back(
        {miss.name, block.version, block.number * kBlockBytes, block.size_bytes, block.data});
  }
  fetch(std::move(wanted));
  staging_->store(blocks);
  for (const auto& [key, miss] : missing) {
    for (const Part& part : miss.parts)
      std::memcpy(part.into, miss.block.data + part.skip_bytes, part.size_bytes);
  }
}

void SlowStorage::fetch(std::vector<Range> ranges) {
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    if (ranges[i].size_bytes <= kRequestBytes) continue;
    const Range whole = ranges[i];
    ranges[i].size_bytes = kRequestBytes;
    ranges.push_back({whole.name, whole.version, whole.offset + kRequestBytes,
                      whole.size_bytes - kRequestBytes, whole.into + kRequestBytes});
  }
  std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) {
    return std::tie(a.version, a.offset) < std::tie(b.version, b.offset);
  });
  std::vector<Range> wave;
  std::size_t wave_bytes = 0;
  for (const Range& range : ranges) {
    wave.push_back(range);
    wave_bytes += range.size_bytes;
    if (wave_bytes < kInFlightBytes && &range != &ranges.back()) continue;
    fetch_at_once(wave);
    wave.clear();
    wave_bytes = 0;
  }
}

// The ranges are sorted.
void SlowStorage::fetch_at_once(const std::vector<Range>& ranges) {
  std::vector<Range> requests;
  std::vector<std::size_t> request_of;
  for (const Range& range : ranges) {
    Range* last = requests.empty() ? nullptr : &requests.back();
    const std::uint64_t end = range.offset + range.size_bytes;
    if (last && last->version == range.version &&
        range.offset <= last->offset + last->size_bytes + kGapBytes &&
        end - last->offset <= kRequestBytes) {
      last->size_bytes = std::max<std::size_t>(last->size_bytes, end - last->offset);
      last->into = nullptr;
    } else {
      requests.push_back(range);
    }
    request_of.push_back(requests.size() - 1);
  }
  std::vector<Buffer> shared(requests.size());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    if (!requests[i].into) requests[i].into = shared[i].resize(requests[i].size_bytes);
  }
  if (const std::string* changed = backend_->fetch(requests)) throw_changed(*changed);
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    const Range &range = ranges[i], &request = requests[request_of[i]];
    if (shared[request_of[i]].data())
      std::memcpy(range.into, request.into + (range.offset - request.offset), range.size_bytes);
  }
}

}  // namespace fastloader::read
