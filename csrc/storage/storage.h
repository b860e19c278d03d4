// Where bytes come from: named files, read by position.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "os/os.h"
#include "storage/bytes.h"

namespace fastloader::read {

// Stands for the contents of one file: it differs between files, and after a change to one.
// Compare two looks at a file with have_same_stamps(), in versions.h.
using Version = std::uint64_t;
constexpr Version kAbsent = 0;
// For a file that is read once and in one go, whatever it holds by then.
constexpr Version kAnyVersion = 2;

struct Read {
  const std::string* name = nullptr;
  Version version = kAbsent;  // From Storage::version(). Other contents throw file_changed.
  std::int64_t offset = 0;    // If negative, from the end of the file.
  std::size_t size_bytes = 0;
  std::byte* into = nullptr;
  // If set, takes the whole file in place of `into`. A file over `size_bytes` is a ReadError.
  Buffer* whole = nullptr;
  // If not zero, a storage that knows the file's size refuses any other.
  std::uint64_t file_bytes = 0;

  // Equal for reads of one file.
  std::uint64_t file() const {
    return version == kAnyVersion ? reinterpret_cast<std::uintptr_t>(name) : version;
  }
  // The plain range that it stands for in a file of this size. Throws if there is none.
  Read resolved(std::uint64_t actual_bytes) const;
};

// Used by many threads at once, without the GIL, and on both sides of a fork.
class Storage {
 public:
  virtual ~Storage() = default;

  // Asked once a batch for each file, so a slow storage answers from memory.
  virtual Version version(const std::string& name) = 0;

  // Says whose versions will be asked next, so that a slow storage can find them out at once.
  virtual void look_up(const std::string* const* /*names*/, std::size_t /*count*/) {}

  // `name` has no version. Throws unless `witness`, a file that must be there, has had its own
  // since that was found out: a server that has locked us out, or a drive that is gone, has no file
  // at all.
  virtual void prove_absent(const std::string& /*name*/, const std::string& witness,
                            Version known) {
    if (version(witness) != known) throw file_changed("the store changed while it was read");
  }

  // Does all the reads, in any order or at once. A file that ends too soon is a ReadError,
  // which only a slow storage gives the name of its file.
  virtual void read(Read* reads, std::size_t count) = 0;

  virtual std::uint64_t file_bytes(const std::string& name, Version version) = 0;

  // Whether a request costs far more than its bytes. Readers then ask for more at a time.
  virtual bool is_slow() const { return false; }
};

// The end of any of these closes the files that were kept open between reads. Where an open file
// cannot be replaced, they are kept only while one lives.
class PassOverFiles {
 public:
  PassOverFiles();
  PassOverFiles(const PassOverFiles&) = delete;
  ~PassOverFiles();
};

// Names are paths. All of these in a process share one bounded set of open descriptors.
std::shared_ptr<Storage> local_storage();

// For a shortcut, which asks the file system no more than its library would, and keeps no file
// open. The library has opened one file, and goes by what it found then. So does this.
class LibraryFiles final : public Storage {
 public:
  // On Windows a read moves the file's offset, on which the library may rely.
  static constexpr bool kCanBorrow = !os::kOpenFilesStay;

  LibraryFiles(std::string opened, Version version)
      : opened_(std::move(opened)), version_(version) {}

  // The library's descriptor of that file. The caller keeps it open until its reads have ended.
  void borrow(int descriptor) { borrowed_ = descriptor; }

  Version version(const std::string& name) override;
  // The library takes a missing file for a chunk that was never written.
  void prove_absent(const std::string&, const std::string&, Version) override {}
  void read(Read* reads, std::size_t count) override;
  std::uint64_t file_bytes(const std::string& name, Version version) override;

 private:
  std::string opened_;
  Version version_;
  std::atomic<int> borrowed_{-1};
};

}  // namespace fastloader::read
