#include "read/storage.h"

#include <algorithm>
#include <mutex>
#include <system_error>
#include <vector>

namespace fastloader::read {
namespace {

struct OpenFile {
  os::Descriptor descriptor;
  std::uint64_t size_bytes;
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

  void keep(Version version, const void* owner, std::shared_ptr<OpenFile> file) {
    const auto limit = std::clamp<std::size_t>(os::descriptor_limit() / 16, 1, 128);
    const std::lock_guard lock(mutex_);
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
    const auto unlock = [] { instance().mutex_.unlock(); };
    os::at_fork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  std::vector<Slot> slots_;
  std::uint64_t clock_ = 0;
};

// Made at load, so that no fork can come in the middle of it.
[[maybe_unused]] const OpenFiles& open_files_at_load = OpenFiles::instance();

[[noreturn]] void throw_too_short(std::uint64_t needed_bytes, std::uint64_t file_bytes) {
  throw ReadError("it needs " + std::to_string(needed_bytes) + " bytes of the file, which has " +
                  std::to_string(file_bytes) + ". The file is cut short or damaged");
}

struct Range {
  std::uint64_t offset;
  std::byte* into;
  std::size_t size_bytes;
};

Range range_of(const Read& read, std::uint64_t file_bytes) {
  if (read.whole) {
    if (file_bytes > read.size_bytes) {
      throw ReadError("the file has " + std::to_string(file_bytes) +
                      " bytes, more than a chunk of this array can take");
    }
    return {0, read.whole->resize(file_bytes), file_bytes};
  }
  if (read.file_bytes != 0 && read.file_bytes != file_bytes) {
    throw ReadError("the file has " + std::to_string(file_bytes) + " bytes and should have " +
                    std::to_string(read.file_bytes));
  }
  auto offset = static_cast<std::uint64_t>(read.offset);
  if (read.offset < 0) {
    if (-offset > file_bytes) throw_too_short(-offset, file_bytes);
    offset += file_bytes;
  }
  if (offset > file_bytes || read.size_bytes > file_bytes - offset) {
    throw_too_short(offset + read.size_bytes, file_bytes);
  }
  return {offset, read.into, read.size_bytes};
}

// Reads from one file. At the first range that is not in memory, the disk is told of all the
// others, so that it works on them at once.
void read_ranges(int descriptor, std::uint64_t file_bytes, const Read* reads, std::size_t count) {
  constexpr std::size_t kSmallBytes = 1 << 20;
  bool advised = false;
  for (std::size_t i = 0; i < count; ++i) {
    const auto [offset, into, size_bytes] = range_of(reads[i], file_bytes);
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

class LocalStorage final : public Storage {
 public:
  ~LocalStorage() override { OpenFiles::instance().close(this); }

  Version version(const std::string& name) override {
    const auto status = os::status_of(name);
    return status ? version_of(*status) : kAbsent;
  }

  void read(Read* reads, std::size_t count) override {
    for (std::size_t first = 0, last = 0; first < count; first = last) {
      while (last < count && reads[last].version == reads[first].version) ++last;
      const auto file = open(reads[first]);
      read_ranges(file->descriptor.number(), file->size_bytes, reads + first, last - first);
    }
  }

  std::optional<std::uint64_t> file_bytes(const std::string& name, Version version) override {
    Read read;
    read.name = &name;
    read.version = version;
    return open(read)->size_bytes;
  }

 private:
  std::shared_ptr<OpenFile> open(const Read& read) {
    auto& files = OpenFiles::instance();
    if (auto file = files.find(read.version)) return file;
    os::Descriptor descriptor;
    try {
      descriptor = os::open_to_read(*read.name);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::too_many_files_open) throw;
      files.close(nullptr);
      descriptor = os::open_to_read(*read.name);
    }
    if (!descriptor) throw FileChanged("the file was removed");
    const auto status = os::status_of(descriptor.number());
    if (version_of(status) != read.version) throw FileChanged("the file changed while it was read");
    auto file = std::make_shared<OpenFile>(OpenFile{std::move(descriptor), status.size_bytes});
    if (!read.whole) files.keep(read.version, this, file);
    return file;
  }
};

class DescriptorStorage final : public Storage {
 public:
  explicit DescriptorStorage(int descriptor) : descriptor_(descriptor) {}

  Version version(const std::string&) override {
    const auto status = os::status_of(descriptor_);
    size_bytes_.store(status.size_bytes, std::memory_order_relaxed);
    return version_of(status);
  }

  void read(Read* reads, std::size_t count) override {
    read_ranges(descriptor_, size_bytes_.load(std::memory_order_relaxed), reads, count);
  }

 private:
  int descriptor_;
  std::atomic<std::uint64_t> size_bytes_{0};
};

}  // namespace

Version version_of(const os::FileStatus& status) {
  Version version = status.size_bytes;
  for (const auto part : status.identity) version = mix(version, part);
  return version | 1;  // Never kAbsent.
}

std::shared_ptr<Storage> local_storage() { return std::make_shared<LocalStorage>(); }

std::shared_ptr<Storage> descriptor_storage(int descriptor) {
  return std::make_shared<DescriptorStorage>(descriptor);
}

}  // namespace fastloader::read
