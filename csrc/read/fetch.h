// From a chunk's place to its decoded bytes.
#pragma once

#include <functional>
#include <vector>

#include "read/chunk_map.h"

namespace fastloader::read {

struct Chunk {
  const ChunkMap* map;
  std::uint64_t number;
  Stored stored;
};

// Ranges of one storage that are read together, with neighbours merged into one request.
class RangeReader {
 public:
  explicit RangeReader(Counters& counters) : counters_(counters) {}

  // The chunk must stay where it is until read() returns. With `into` null, the bytes go to a
  // buffer of this thread, which lasts until it next calls read().
  std::size_t add(const Chunk& chunk, std::uint64_t offset, std::size_t size_bytes,
                  std::byte* into);
  std::size_t add_whole_file(const Chunk& chunk);
  void read();
  void clear();

  // After read(), by the number that add() gave. Empty if the file turned out not to exist.
  std::optional<ByteView> bytes(std::size_t range) const;

 private:
  struct Range {
    const Chunk* chunk;
    std::uint64_t offset;
    std::size_t size_bytes;
    std::byte* into;
    bool is_whole_file;
    std::size_t read = 0;  // The request that covers it.
  };

  void merge();
  void run_reads();

  Counters& counters_;
  std::vector<Range> ranges_;
  std::vector<Read> reads_;
  std::vector<const Chunk*> first_chunks_;  // Of each read.
};

struct Fetch {
  Chunk* chunk;
  std::byte* into;  // Null for a buffer that lasts until `done` returns.
};

// Reads chunks of one storage together, then decodes each and calls done(its position, its bytes).
void fetch_chunks(const std::vector<Fetch>& fetches, ChunkCache& cache, Counters& counters,
                  const std::function<void(std::size_t, const std::byte*)>& done);

}  // namespace fastloader::read
