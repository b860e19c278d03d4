// An array that is put together from selections of stored ones: what views and stacks come to.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "sources/arrays/box_reader.h"
#include "sources/arrays/runs.h"

namespace fastloader::read {

// The part of the whole that one stored array gives.
struct Tile {
  std::shared_ptr<JoinedArray> array;
  std::vector<std::int64_t> fixed;  // For each stored axis: the position, unless `axes` names it.
  // For each axis of the whole: the stored one or -1, and which positions of that stand where.
  std::vector<int> axes;
  Selection runs;
};

// Immutable. The caller vouches that the tiles cover the whole, each element once.
class TiledArray {
 public:
  // For `overlap`, see BoxReader.
  TiledArray(std::vector<std::int64_t> shape, std::size_t element_bytes, std::vector<Tile> tiles,
             bool overlap);

  const std::vector<std::int64_t>& shape() const { return shape_; }
  std::size_t element_bytes() const { return element_bytes_; }

  // Selections of one shape, read together so that each chunk is visited once.
  class Request {
   public:
    Request(const TiledArray& array, std::vector<std::int64_t> extents);

    std::size_t selection_bytes() const { return selection_bytes_; }
    // Throws std::out_of_range unless it has those extents and lies inside the array.
    void add(const Selection& selection);
    // Writes the selections end to end, each in C order.
    void read(std::byte* output, Counters& counters, const std::atomic<bool>* cancelled) const;
    // The cached chunks that read() would use, each with the first selection that needs it.
    std::vector<Upcoming> upcoming(const std::shared_ptr<Counters>& counters) const;

   private:
    void add(std::size_t tile, const Selection& selection);
    Boxes boxes(std::size_t reader, const BoxList& list, std::byte* output) const;

    const TiledArray& array_;
    std::vector<std::int64_t> extents_, strides_;
    std::size_t selection_bytes_, count_ = 0;
    std::map<std::size_t, BoxList> by_reader_;
    Selection stored_;  // Room to work in.
    Runs composed_;
    std::vector<std::size_t> turns_;
  };

 private:
  // For the tiles that take the same axes of the same array.
  struct Reader {
    BoxReader boxes;
    std::vector<int> axes;
  };

  std::vector<std::int64_t> shape_;
  std::size_t element_bytes_;
  std::vector<Tile> tiles_;                // By their first row.
  std::vector<std::int64_t> rows_so_far_;  // For each tile, where it and all before it end.
  std::vector<std::size_t> reader_of_;
  std::vector<Reader> readers_;
};

}  // namespace fastloader::read
