#include "storage/storage.h"

#include <algorithm>
#include <mutex>
#include <system_error>
#include <tuple>
#include <vector>

#include "storage/versions.h"

namespace fastloader::read {
namespace {

struct OpenFile {
  os::Descriptor descriptor;
  std::uint64_t size_bytes;
  std::string name;
};

// Recently read files, by version, so that a replaced file is never read through an old
// descriptor. Opening costs a round trip on a network drive.
class OpenFiles {
 public:
  static OpenFiles& instance() {
    // Never destroyed: threads may still read while the program ends.
    static auto* files = new OpenFiles;
    return *files;
  }

  std::shared_ptr<OpenFile> find(Version version) {
    const std::lock_guard lock(mutex_);
    for (auto& slot : slots_) {
      if (slot.version != version) continue;
      slot.last_use = ++clock_;
      return slot.file;
    }
    return nullptr;
  }

  // A number for the passes that are going on, or zero if none is.
  std::uint64_t era() const { return passes_ > 0 ? era_.load() : 0; }

  void count_pass(int change) {
    const std::lock_guard lock(mutex_);
    ++era_;
    passes_ += change;
    if (change < 0) slots_.clear();
  }

  void keep(Version version, const void* owner, std::shared_ptr<OpenFile> file) {
    const auto limit = os::open_files_allowed();
    close_deleted(limit);
    const std::lock_guard lock(mutex_);
    if (os::kOpenFilesStay && passes_ == 0) return;
    while (slots_.size() >= limit) {
      slots_.erase(std::min_element(slots_.begin(), slots_.end(),
                                    [](auto& a, auto& b) { return a.last_use < b.last_use; }));
    }
    slots_.push_back({version, ++clock_, owner, std::move(file)});
  }

  // Closes the files that `owner` opened, or all for null.
  void close(const void* owner) {
    const std::lock_guard lock(mutex_);
    const auto is_owned = [&](const Slot& slot) { return !owner || slot.owner == owner; };
    slots_.erase(std::remove_if(slots_.begin(), slots_.end(), is_owned), slots_.end());
  }

 private:
  struct Slot {
    Version version;
    std::uint64_t last_use;
    const void* owner;
    std::shared_ptr<OpenFile> file;
  };

  OpenFiles() {
    // A child that kept its parent's files could sit idle on them long after they were deleted.
    os::at_fork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                [] {
                  instance().slots_.clear();
                  instance().mutex_.unlock();
                });
  }

  // A stream deletes each file as it moves on to the next, so only the latest are asked about.
  // When all the slots are taken, files leave soon enough by themselves.
  void close_deleted(std::size_t limit) {
    constexpr std::size_t kLatest = 4;
    std::vector<std::shared_ptr<OpenFile>> gone;
    std::unique_lock lock(mutex_);
    if (os::kOpenFilesStay || slots_.size() >= limit) return;
    for (std::size_t i = slots_.size(); i > 0 && gone.size() < kLatest; --i) {
      gone.push_back(slots_[i - 1].file);
    }
    lock.unlock();
    const auto exists = [](const auto& file) {
      try {
        return os::status_of(file->name).has_value();
      } catch (const std::system_error&) {
        return false;  // Its next read reports this.
      }
    };
    gone.erase(std::remove_if(gone.begin(), gone.end(), exists), gone.end());
    const auto is_gone = [&](const Slot& slot) {
      return std::count(gone.begin(), gone.end(), slot.file) > 0;
    };
    lock.lock();
    slots_.erase(std::remove_if(slots_.begin(), slots_.end(), is_gone), slots_.end());
  }

  std::mutex mutex_;
  std::vector<Slot> slots_;
  std::uint64_t clock_ = 0;
  std::atomic<int> passes_{0};
  std::atomic<std::uint64_t> era_{0};
};

// Made at load, so that no fork can come in the middle of it.
[[maybe_unused]] const OpenFiles& open_files_at_load = OpenFiles::instance();

[[noreturn]] void throw_too_short(std::uint64_t needed_bytes, std::uint64_t file_bytes) {
  throw ReadError("it needs " + std::to_string(needed_bytes) + " bytes of the file, which has " +
                  std::to_string(file_bytes) + ". The file is cut short or damaged");
}

// Reads from one file. At the first range that is not in memory, the disk is told of all the
// others, so that it works on them at once.
void read_ranges(int descriptor, std::uint64_t file_bytes, const Read* reads, std::size_t count) {
  constexpr std::size_t kSmallBytes = 1 << 20;
  bool advised = false;
  for (std::size_t i = 0; i < count; ++i) {
    const Read range = reads[i].resolved(file_bytes);
    const auto [offset, into, size_bytes] = std::tuple(range.offset, range.into, range.size_bytes);
    std::size_t done = 0;
    if (!advised && i + 1 < count && size_bytes <= kSmallBytes) {
      done = os::read_cached_at(descriptor, offset, into, size_bytes);
      advised = done < size_bytes;
      for (std::size_t later = i + 1; advised && later < count; ++later) {
        if (reads[later].whole || reads[later].offset < 0) continue;
        os::will_read(descriptor, reads[later].offset, reads[later].size_bytes);
      }
    }
    done += os::read_at(descriptor, offset + done, into + done, size_bytes - done);
    if (done < size_bytes) throw_too_short(offset + size_bytes, offset + done);
  }
}

Version version_at(const std::string& path) {
  const auto status = os::status_of(path);
  return status ? version_of(path, *status, /*may_wait=*/true) : kAbsent;
}

// On Windows it takes opening a file to ask, which costs more than reading a small sample. So
// within a pass a thread's last answer stands for a moment, shorter than a step of the file's own
// clock.
Version recent_version_at(const std::string& path, std::uint64_t era) {
  struct Answer {
    std::string path;
    std::uint64_t era = 0;
    Version version = kAbsent;
    double until_s = 0;
  };
  auto& last = FASTLOADER_PER_THREAD(Answer);
  const double start_s = os::monotonic_s();
  if (last.era != era || start_s >= last.until_s || last.path != path ||
      !is_settled(last.version)) {
    const Version version = version_at(path);
    last = {path, era, version, start_s + std::min(20 * (os::monotonic_s() - start_s), 0.01)};
  }
  return last.version;
}

Version present_version(const std::string& path) {
  const std::uint64_t era = os::kOpenFilesStay ? OpenFiles::instance().era() : 0;
  return era ? recent_version_at(path, era) : version_at(path);
}

std::shared_ptr<OpenFile> open_anew(const std::string& name, Version version) {
  os::Descriptor descriptor;
  try {
    descriptor = os::open_to_read(name);
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::too_many_files_open) throw;
    OpenFiles::instance().close(nullptr);
    descriptor = os::open_to_read(name);
  }
  if (!descriptor) throw file_changed("the file was removed");
  const auto status = os::status_of(descriptor.number());
  if (version != kAnyVersion && !have_same_stamps(version_of(name, status, false), version)) {
    throw file_changed("the file changed while it was read");
  }
  return std::make_shared<OpenFile>(OpenFile{std::move(descriptor), status.size_bytes, {}});
}

// `open(read)` gives the file of a read.
template <class Open>
void read_by_file(const Read* reads, std::size_t count, Open&& open) {
  for (std::size_t first = 0, last = 0; first < count; first = last) {
    while (last < count && reads[last].file() == reads[first].file()) ++last;
    const auto file = open(reads[first]);
    read_ranges(file->descriptor.number(), file->size_bytes, reads + first, last - first);
  }
}

class LocalStorage final : public Storage {
 public:
  ~LocalStorage() override { OpenFiles::instance().close(this); }

  Version version(const std::string& name) override { return present_version(name); }

  void prove_absent(const std::string& name, const std::string& witness, Version known) override {
    if (!have_same_stamps(version(witness), known)) {
      throw file_changed("the store changed while it was read");
    }
    if (os::is_behind_broken_link(name)) throw ReadError("it is a link that leads nowhere");
  }

  void read(Read* reads, std::size_t count) override {
    read_by_file(reads, count, [this](const Read& first) { return open(first); });
  }

  std::uint64_t file_bytes(const std::string& name, Version version) override {
    Read read;
    read.name = &name;
    read.version = version;
    return open(read)->size_bytes;
  }

 private:
  std::shared_ptr<OpenFile> open(const Read& read) {
    auto& files = OpenFiles::instance();
    const bool is_versioned = read.version != kAnyVersion;
    if (auto file = is_versioned ? files.find(read.version) : nullptr) return file;
    auto file = open_anew(*read.name, read.version);
    if (is_versioned && !read.whole) {
      file->name = *read.name;
      files.keep(read.version, this, file);
    }
    return file;
  }
};

}  // namespace

Read Read::resolved(std::uint64_t actual_bytes) const {
  if (whole ? actual_bytes > size_bytes : file_bytes != 0 && file_bytes != actual_bytes) {
    throw ReadError("the file has " + std::to_string(actual_bytes) + " bytes and should have " +
                    (whole ? "at most " : "") + std::to_string(whole ? size_bytes : file_bytes));
  }
  if (whole) return {name, version, 0, actual_bytes, whole->resize(actual_bytes)};
  auto start = static_cast<std::uint64_t>(offset);
  if (offset < 0) {
    if (-start > actual_bytes) throw_too_short(-start, actual_bytes);
    start += actual_bytes;
  }
  if (start > actual_bytes || size_bytes > actual_bytes - start) {
    throw_too_short(start + size_bytes, actual_bytes);
  }
  return {name, version, static_cast<std::int64_t>(start), size_bytes, into};
}

PassOverFiles::PassOverFiles() { OpenFiles::instance().count_pass(1); }

PassOverFiles::~PassOverFiles() { OpenFiles::instance().count_pass(-1); }

Version LibraryFiles::version(const std::string& name) {
  return name == opened_ ? version_ : present_version(name);
}

void LibraryFiles::read(Read* reads, std::size_t count) {
  constexpr std::uint64_t kUnknownBytes = std::uint64_t{1} << 62;  // A short read still fails.
  if (const int borrowed = borrowed_; borrowed >= 0) {
    return read_ranges(borrowed, kUnknownBytes, reads, count);
  }
  read_by_file(reads, count,
               [](const Read& first) { return open_anew(*first.name, first.version); });
}

std::uint64_t LibraryFiles::file_bytes(const std::string& name, Version version) {
  return open_anew(name, version)->size_bytes;
}

std::shared_ptr<Storage> local_storage() { return std::make_shared<LocalStorage>(); }

}  // namespace fastloader::read
