// The rows of a CSR matrix, made dense.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "sources/arrays/box_reader.h"

namespace fastloader::read {

// Immutable.
class SparseRows {
 public:
  // `map` has SparseParts, and must outlive this.
  SparseRows(const ChunkMap& map, const std::shared_ptr<ChunkCache>& cache);

  // Calls `use(i, dense)` for each of the rows in turn, with `dense` valid until it returns.
  void read(const std::vector<std::int64_t>& rows, Counters& counters,
            const std::atomic<bool>* cancelled,
            const std::function<void(std::size_t, const std::byte*)>& use) const;

  // The cached chunks that read() would use, each with the first i that needs it.
  std::vector<Upcoming> upcoming(const std::vector<std::int64_t>& rows,
                                 const std::shared_ptr<Counters>& counters) const;

 private:
  std::int64_t entries_in(std::int64_t row) const { return starts_[row + 1] - starts_[row]; }
  // The entries of those rows that have any, end to end.
  BoxList boxes(const std::int64_t* rows, std::size_t count, std::int64_t entry_bytes) const;

  const Layout& layout_;
  const std::int64_t* starts_;
  BoxReader values_, columns_;
};

}  // namespace fastloader::read
