#pragma once

#include <memory>
#include <vector>

#include "ops/operation.h"
#include "pool/batch_source.h"
#include "sources/arrays/box_reader.h"

namespace fastloader::read {

// Sample i is a box of each array, at the i-th point of a grid over the leading axes.
class ArraySource final : public BatchSource, public ChunkUser {
 public:
  struct Field {
    std::shared_ptr<JoinedArray> array;
    std::vector<std::int64_t> shape;  // Of a box.
    Chain chain;
    bool overlap;  // See BoxReader.
  };
  struct Grid {
    std::vector<std::int64_t> counts, steps;
    std::vector<std::int64_t> origin;  // Empty for zeros. Only with one field.
  };

  ArraySource(const std::vector<Field>& fields, Grid grid, std::shared_ptr<Counters> counters);

  std::vector<std::size_t> field_bytes() const override;
  void fill(const BatchRequest& request) override;
  // As fill(), for a caller whose neighbouring batches may be far behind.
  void read(const BatchRequest& request);

 private:
  std::vector<Upcoming> upcoming(const std::vector<std::int64_t>& indices) const override;
  void read(const BatchRequest& request, bool is_native_lane);
  std::vector<std::int64_t> starts(const BoxReader& field,
                                   const std::vector<std::int64_t>& indices) const;
  void guess_if_in_order(const std::vector<std::int64_t>& indices, bool is_native_lane);

  std::vector<BoxReader> fields_;
  std::vector<Chain> chains_;
  Grid grid_;
  std::int64_t length_ = 1;
  std::shared_ptr<Counters> counters_;
};

}  // namespace fastloader::read
