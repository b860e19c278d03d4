// Where bytes come from: named files, read by position.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "os/os.h"
#include "read/bytes.h"

namespace fastloader::read {

// Stands for the contents of one file: it differs between files, and after a change to one.
using Version = std::uint64_t;
constexpr Version kAbsent = 0;

struct Read {
  const std::string* name = nullptr;
  Version version = kAbsent;  // From Storage::version(). Other contents throw FileChanged.
  std::int64_t offset = 0;    // If negative, from the end of the file.
  std::size_t size_bytes = 0;
  std::byte* into = nullptr;
  // If set, takes the whole file in place of `into`. A file over `size_bytes` is a ReadError.
  Buffer* whole = nullptr;
  // If not zero, a storage that knows the file's size refuses any other.
  std::uint64_t file_bytes = 0;
  // Set by a storage that learns only now that there is no such file.
  bool absent = false;
};

// Used by many threads at once, without the GIL, and on both sides of a fork.
class Storage {
 public:
  virtual ~Storage() = default;

  // Asked once a batch for each file, so a slow storage answers from memory. It may give a
  // version for a file that it has not seen yet, and set Read::absent later.
  virtual Version version(const std::string& name) = 0;

  // Says whose versions will be asked next, so that a slow storage can find them out at once.
  virtual void look_up(const std::string* const* /*names*/, std::size_t /*count*/) {}

  // Does all the reads, in any order or at once. A file that ends too soon is a ReadError.
  virtual void read(Read* reads, std::size_t count) = 0;

  // The file's size, if the storage can tell it cheaply.
  virtual std::optional<std::uint64_t> file_bytes(const std::string&, Version) { return {}; }

  // Whether a request costs far more than its bytes. Readers then ask for more at a time.
  virtual bool is_slow() const { return false; }
};

Version version_of(const os::FileStatus& status);

// Names are paths. All of these in a process share one bounded set of open descriptors.
std::shared_ptr<Storage> local_storage();

// The one file behind a descriptor that stays the caller's. Names only serve for messages.
std::shared_ptr<Storage> descriptor_storage(int descriptor);

}  // namespace fastloader::read
