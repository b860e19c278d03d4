// One record, of which only the parts that somebody asked for are in memory.
//
// A parser peeks at what it needs. If that is not loaded, it gives up, and runs again once the
// misses of the whole batch have been read together. So a batch costs a few round trips, and the
// same parser serves a file and a decoded shard.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "storage/highway_hash.h"
#include "storage/read_batch.h"

namespace fastloader::read {

constexpr std::uint64_t kBlockBytes = 1 << 16;
constexpr std::uint64_t kBlockHeaderBytes = 24;
constexpr std::uint64_t kBlockPayloadBytes = kBlockBytes - kBlockHeaderBytes;

struct OpenFile {
  File file;
  // If set, offsets do not count the header that Riegeli puts at the start of every block.
  bool is_framed = false;

  void read(ReadBatch& reads, std::uint64_t offset, std::size_t size_bytes, std::byte* into) const;
};

struct Span {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint64_t end() const { return offset + size; }
};

// Of a record that is read whole from its file. Ready when the reads before it are done.
struct Checksum {
  HighwayHash hash;
  std::uint64_t expected = 0;
};

class Record {
 public:
  void place_in_memory(ByteView bytes);
  void place_in_file(const OpenFile& file, Span span);

  bool is_placed() const { return is_placed_; }
  bool is_in_file() const { return file_.file.storage != nullptr; }
  bool is_slow() const { return is_in_file() && file_.file.storage->is_slow(); }
  std::uint64_t size() const { return span_.size; }

  // The span must lie within the record. Null if it is not loaded.
  const std::byte* loaded(Span span) const;
  // Likewise, but a miss is noted for fetch_misses().
  const std::byte* peek(Span span);
  void fetch_misses(ReadBatch& reads);
  void fetch(Span span, std::byte* into, ReadBatch& reads) const;

  std::unique_ptr<Checksum> checksum;

 private:
  struct Piece {
    Span span;
    Buffer bytes;
  };

  OpenFile file_;
  Span span_;
  bool is_placed_ = false;
  const std::byte* memory_ = nullptr;
  std::vector<Piece> pieces_;
  std::vector<Span> misses_;
};

}  // namespace fastloader::read
