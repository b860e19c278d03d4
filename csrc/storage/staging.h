// Blocks of slow files, kept on a local disk within a limit.
//
// There are two files. `blocks` is a ring, written from start to end and over again, so the limit
// holds by construction and the oldest block leaves first. `index` is a page that holds the
// ring's head, then a hash table that gives each block's position and checksum. The checksum is
// keyed by the file's version and the block's number, and tested on every read. So nothing in
// either file is trusted: whatever a killed writer, a full disk or another job leaves there is a
// miss, never a wrong byte.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "os/os.h"
#include "storage/storage.h"

namespace fastloader::read {

// Threads and processes may share the files and the object.
class Staging {
 public:
  static constexpr std::size_t kBlockBytes = 16 << 10;

  struct Block {
    Version version;
    std::uint64_t number;
    std::size_t size_bytes;  // Less than kBlockBytes only at the end of a file.
    std::byte* data;
    bool is_loaded = false;
  };

  // The size of `index` gives that of the table. `folder` serves as the lock.
  Staging(std::string folder, os::Descriptor index, os::Descriptor blocks,
          std::uint64_t ring_bytes);

  // Sets is_loaded for those that it has. It may scribble on the data of the others.
  void load(std::vector<Block>& blocks) const;
  // Never fails: what cannot be written is not staged.
  void store(const std::vector<Block>& blocks);

  // The errno of the last write that failed, or zero.
  int last_error() const { return last_error_.load(std::memory_order_relaxed); }

 private:
  struct Slot;
  struct Bucket;
  class Lock;

  std::uint64_t bucket_of(const Block& block) const;
  void load_neighbours(Block* blocks, std::size_t count) const;
  void store_run(const Block* blocks, std::size_t count);
  void list(const Block& block, const Slot& slot, std::uint64_t head);

  std::string folder_;
  os::Descriptor index_, blocks_;
  std::uint64_t ring_bytes_, bucket_count_;
  std::atomic<int> last_error_{0};
};

}  // namespace fastloader::read
