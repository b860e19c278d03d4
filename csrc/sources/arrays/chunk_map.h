// What every format comes down to: a grid of chunks, and where each one's bytes are.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cache/chunk_cache.h"
#include "codecs/codecs.h"
#include "ops/convert.h"
#include "storage/storage.h"

namespace fastloader::read {

// The chunk index is still being built, and this thread cannot ask the format's library.
inline constexpr char kIndexNotReady[] = "the list of its chunks was still being made";
[[noreturn]] inline void throw_not_ready() {
  throw ReadError(kIndexNotReady, ReadError::Kind::kUnreadable, true);
}

struct Layout {
  std::string name;            // For messages.
  std::uint64_t identity = 0;  // Tells this array's cache entries from those of others.
  std::vector<std::int64_t> shape, chunk_shape;
  std::vector<std::int64_t> strides;  // In bytes, inside a decoded chunk.
  std::size_t header_bytes = 0;       // Before the elements of a decoded chunk.
  Element element;
  std::string fill;  // One element as stored, for chunks that were never written.
  std::vector<Stage> stages;
};

// One chunk's place.
struct Stored {
  enum class Kind { kUnwritten, kRange, kWholeFile, kInShard, kFromLibrary };
  Kind kind = Kind::kUnwritten;
  const std::string* shared_name = nullptr;
  std::string own_name;
  Version version = kAbsent;
  std::uint64_t offset = 0, size_bytes = 0;
  std::uint32_t skipped_stages = 0;

  const std::string& name() const { return shared_name ? *shared_name : own_name; }
};

// What one batch has found out about one map, so that it asks once.
struct Lookup {
  Version version = kAbsent;
  std::string last_name;
  Version last_version = kAbsent;
  const void* map = nullptr;
};

// Writes the chunk with this number, in C order, by way of the format's Python library.
using LibraryReader = std::function<void(std::uint64_t chunk, std::byte* into)>;

class ChunkMap;

// A CSR matrix. Row i has the entries from `starts[i]` to `starts[i + 1]`.
struct SparseParts {
  std::shared_ptr<ChunkMap> values, columns;
  const std::int64_t* starts;
  std::shared_ptr<void> owner;
};

// Immutable. Chunks are numbered in C order over the grid.
class ChunkMap {
 public:
  // Throws std::invalid_argument unless every element of a chunk lies inside it.
  ChunkMap(Layout layout, std::shared_ptr<Storage> storage, LibraryReader library = {});
  virtual ~ChunkMap() = default;

  const Layout& layout() const { return layout_; }
  const std::vector<std::int64_t>& grid() const { return grid_; }
  std::uint64_t chunk_count() const { return chunk_count_; }
  std::size_t chunk_bytes() const { return chunk_bytes_; }
  Storage* storage() const { return storage_.get(); }
  bool is_slow() const { return storage_ && storage_->is_slow(); }
  // Whether parts of a chunk are read on their own, with nothing to decode or to cache.
  bool is_read_in_place() const { return in_place_; }
  // Not null for an array that is in memory, as one chunk.
  virtual const std::byte* memory() const { return nullptr; }
  // Not null if its elements are not those of the layout, but made from them.
  virtual const Converter* converter() const { return nullptr; }
  virtual const SparseParts* sparse() const { return nullptr; }

  // The file that begin() asks about, and the one that identify() does. Either may be empty.
  virtual std::string main_file() const { return {}; }
  virtual std::string chunk_file(std::uint64_t) const { return {}; }

  // Once a batch. Throws file_changed if this map no longer describes its file.
  virtual Lookup begin() const = 0;
  // Reads nothing, so it may leave kInShard for locate().
  virtual Stored identify(std::uint64_t chunk, Lookup& lookup) const = 0;
  virtual void locate(std::uint64_t, Stored&, ChunkCache&, Counters&) const {}
  void read_from_library(std::uint64_t chunk, std::byte* into) const { library_(chunk, into); }

  void coordinates(std::uint64_t chunk, std::int64_t* into) const;

 protected:
  // The same chunks, with other elements in them.
  ChunkMap(const ChunkMap& whole, Layout layout);

  // Wraps `version` in a Lookup if `name` still has it.
  Lookup expect_version(const std::string& name, Version version) const;
  void check_stored_size(const Stored& stored) const;
  bool has_library() const { return static_cast<bool>(library_); }

  bool in_place_ = false;

 private:
  Layout layout_;
  std::shared_ptr<Storage> storage_;
  LibraryReader library_;
  std::vector<std::int64_t> grid_;
  std::uint64_t chunk_count_ = 1;
  std::size_t chunk_bytes_ = 0;
};

// Chunks in one file (HDF5, .npy, .npz). Two words of state come first, then two for each chunk:
// its offset, and its size with the skipped stages in the top 16 bits. Size 0 is unwritten.
struct ChunkTable {
  static constexpr std::uint64_t kPending = 0, kReady = 1, kFailed = 2;
  static constexpr int kSizeBits = 48;

  std::uint64_t* words;
  std::size_t word_count;
  std::shared_ptr<void> owner;

  // Another process may be filling the table. Acquire pairs with the release of its state.
  bool is_ready() const { return state().load(std::memory_order_acquire) == kReady; }
  void set_state(std::uint64_t value) const { state().store(value, std::memory_order_release); }
  std::atomic<std::uint64_t>& state() const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(words);
  }
};

// Until the table is ready, chunks come from `library`.
std::shared_ptr<ChunkMap> table_map(Layout layout, std::shared_ptr<Storage> storage,
                                    std::string file, Version version, ChunkTable table,
                                    LibraryReader library);

// A file for each chunk or shard, named by its coordinates.
struct ZarrFiles {
  std::string metadata_file;
  Version metadata_version = kAbsent;
  std::string prefix, separator;
  bool is_scalar = false;  // Then the prefix is the whole name.
  // The rest is for shards only.
  std::vector<std::int64_t> chunks_per_shard;
  bool index_at_end = true;
  bool index_has_checksum = true;
};

// With a `library`, the files only tell when a cached chunk is out of date.
std::shared_ptr<ChunkMap> zarr_map(Layout layout, std::shared_ptr<Storage> storage, ZarrFiles files,
                                   LibraryReader library);

// `generation` is a Counters whose generation stands for the contents.
std::shared_ptr<ChunkMap> library_map(Layout layout, LibraryReader library,
                                      std::shared_ptr<Counters> generation);

// The caller vouches for the layout's strides, which may be negative.
std::shared_ptr<ChunkMap> memory_map(Layout layout, const std::byte* data,
                                     std::shared_ptr<void> owner);

}  // namespace fastloader::read
