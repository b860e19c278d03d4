// Reads boxes of one shape out of an array: the samples of a batch, or one slice.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "cache/read_ahead.h"
#include "sources/arrays/chunk_map.h"
#include "sources/arrays/order_watch.h"

namespace fastloader::read {

class SparseRows;
struct Boxes;

// Chunk maps joined along axis 0, with their cache.
class JoinedArray {
 public:
  // With `keeps_all`, the cache also takes chunks that one box uses up.
  JoinedArray(std::vector<std::shared_ptr<ChunkMap>> parts, std::shared_ptr<ChunkCache> cache,
              bool keeps_all);

  const std::vector<std::int64_t>& shape() const { return shape_; }
  std::size_t part_of(std::int64_t row) const;
  Element element() const { return element_; }  // As it is delivered.
  std::size_t stored_element_bytes() const { return parts[0]->layout().element.size_bytes; }
  bool converts() const { return converts_; }  // Whether a part has a converter of its own.
  // Not null for a part that is sparse.
  const SparseRows* sparse(std::size_t part) const { return sparse_[part].get(); }
  // Lets a cache that can grow do so, if these boxes and the last show reading in order.
  void watch_order(const Boxes& boxes);

  const std::vector<std::shared_ptr<ChunkMap>> parts;
  const std::shared_ptr<ChunkCache> cache;  // May be null if all parts are in memory.
  const bool keeps_all;
  std::vector<std::int64_t> first_rows;

  // To notice reading in order. Only hints, so any interleaving will do.
  std::atomic<std::int64_t> last_row_read{-1}, last_row_guessed{-1};
  ReadAhead guesses;

 private:
  std::vector<std::int64_t> shape_;
  Element element_;
  bool converts_ = false;
  std::vector<std::shared_ptr<const SparseRows>> sparse_;
  OrderWatch order_;
};

struct BoxList;

// Boxes that lie inside the array. Box i goes to `output + i * output_bytes`.
struct Boxes {
  const std::int64_t* starts;  // A row of coordinates for each box.
  std::size_t count;
  std::vector<std::int64_t> shape, output_strides;
  std::size_t output_bytes;
  std::byte* output;
  const BoxList* list = nullptr;  // If not null, it says how large each is and where it goes.
};

// Boxes that differ. The first three have a row for each box, with a number for each axis.
struct BoxList {
  // A box takes `count` elements from its start upward, `abs(step)` apart. With a negative step
  // they are written backward.
  std::vector<std::int64_t> starts, counts, steps;
  std::vector<std::int64_t> offsets;  // In the output, of the element at the start.

  Boxes boxes(std::vector<std::int64_t> output_strides, std::byte* output) const;
};

// The part of one box that is in one chunk.
struct Piece {
  std::uint64_t chunk;
  std::uint32_t part, box;
};

// In the order of the boxes.
std::vector<Piece> cut_into_pieces(const JoinedArray& array, const Boxes& boxes);

// Lets each slow storage ask about all the files of these pieces at once.
void look_up_files(const JoinedArray& array, const std::vector<Piece>& pieces);

// Where a piece is, in its decoded chunk and in the output.
struct Placement {
  Placement(const JoinedArray& array, const Boxes& boxes, Piece piece);

  Extents counts, from_strides, to_strides;
  std::int64_t from_offset, to_offset, first_channel = 0;
  bool is_whole_chunk = true;

  // Of a sparse part, whose one chunk is the dense matrix: the row that holds its row `i`.
  std::int64_t row(const Layout& layout, std::int64_t i) const {
    return (from_offset + i * from_strides[0]) / layout.strides[0];
  }
};

class BoxReader {
 public:
  // What `fused` does, if it is not null, is done in the gather. Not if the array converts.
  // With `overlap`, neighbouring boxes share elements, so every chunk is worth caching.
  BoxReader(std::shared_ptr<JoinedArray> array, std::vector<std::int64_t> shape,
            const Converter* fused, bool overlap);

  JoinedArray& array() const { return *array_; }
  const std::vector<std::int64_t>& shape() const { return shape_; }
  std::size_t output_bytes() const { return converters_[0].output_bytes(); }
  const Converter& converter(const ChunkMap& map) const {
    if (const Converter* own = map.converter()) return *own;
    return converters_[map.layout().element.swap_bytes != 0];
  }
  bool is_cached(const ChunkMap& map, const Placement& placement) const;

  // Throws std::out_of_range for a box that leaves the array. Stops early if `cancelled`.
  void read(const std::int64_t* starts, std::size_t count, std::byte* output, Counters& counters,
            const std::atomic<bool>* cancelled) const;

  // The cached chunks that read() would use. Each box counts as a sample.
  std::vector<Upcoming> upcoming(const std::int64_t* starts, std::size_t count,
                                 const std::shared_ptr<Counters>& counters) const;
  std::vector<Upcoming> upcoming(const Boxes& boxes,
                                 const std::shared_ptr<Counters>& counters) const;

  // Decodes up to `depth` rows of chunks beyond the box at `start` in the background. They
  // replace none from `rows_behind` rows of chunks before that box, up to what a reader has
  // guessed that is `lead_rows` ahead.
  void guess_after(const std::int64_t* start, int depth, int rows_behind, std::int64_t lead_rows,
                   const std::shared_ptr<Counters>& counters) const;
  // What a row of chunks under this box takes in the cache.
  std::size_t chunk_row_bytes(std::int64_t row) const;

 private:
  Boxes boxes(const std::int64_t* starts, std::size_t count, std::byte* output) const;

  std::shared_ptr<JoinedArray> array_;
  std::vector<std::int64_t> shape_;
  std::vector<Converter> converters_;  // For our byte order, then for the other if a part has it.
  bool overlap_;
};

// Does the reading for BoxReader::read().
void gather(const BoxReader& reader, const Boxes& boxes, Counters& counters,
            const std::atomic<bool>* cancelled);

}  // namespace fastloader::read
