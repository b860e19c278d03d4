#include "sources/arrays/array_source.h"

#include <algorithm>

#include "os/compiler.h"
#include "sources/arrays/array_fields.h"

namespace fastloader::read {
namespace {

// The first operation, if the gather can do it.
const Converter* fused(const Chain& chain, const JoinedArray& array) {
  return chain.size() > 0 && !array.converts() ? chain[0].as_converter() : nullptr;
}

}  // namespace

ArraySource::ArraySource(const std::vector<Field>& fields, Grid grid,
                         std::shared_ptr<Counters> counters)
    : grid_(std::move(grid)), counters_(std::move(counters)) {
  bool fits = !grid_.counts.empty() && grid_.counts.size() == grid_.steps.size();
  for (const auto& [array, shape, chain, overlap] : fields) {
    const BoxReader& reader = fields_.emplace_back(array, shape, fused(chain, *array), overlap);
    chains_.push_back(chain);
    fits &= grid_.counts.size() <= shape.size() &&
            (grid_.origin.empty() || grid_.origin.size() == shape.size()) &&
            reader.output_bytes() ==
                (fused(chain, *array) ? chain[0].output_bytes() : chain.input_bytes());
  }
  for (const auto count : grid_.counts) fits &= !os::product_overflows(length_, count, &length_);
  if (!fits) throw std::invalid_argument("the grid of samples does not fit the arrays");
}

std::vector<std::size_t> ArraySource::field_bytes() const {
  std::vector<std::size_t> sizes;
  for (const Chain& chain : chains_) sizes.push_back(chain.output_bytes());
  return sizes;
}

std::vector<std::int64_t> ArraySource::starts(const BoxReader& field,
                                              const std::vector<std::int64_t>& indices) const {
  const std::size_t rank = field.shape().size();
  std::vector<std::int64_t> all(indices.size() * rank);
  std::int64_t* start = all.data();
  for (std::int64_t index : indices) {
    check_index(index, length_);
    std::copy(grid_.origin.begin(), grid_.origin.end(), start);
    for (std::size_t axis = grid_.counts.size() - 1; axis > 0; --axis) {
      start[axis] += index % grid_.counts[axis] * grid_.steps[axis];
      index /= grid_.counts[axis];
    }
    start[0] += index * grid_.steps[0];
    start += rank;
  }
  return all;
}

void ArraySource::guess_if_in_order(const std::vector<std::int64_t>& indices, bool is_native_lane) {
  // Handing over a smaller chunk costs about what decoding it does.
  constexpr std::size_t kWorthwhileBytes = 512 << 10;
  constexpr std::int64_t kMaxDepth = 8, kBatchesInFlight = 16;
  if (indices.empty() || grid_.counts.size() > 1) return;
  check_index(indices.front(), length_);
  check_index(indices.back(), length_);
  for (std::size_t i = 1; i < indices.size(); ++i) {
    if (indices[i] - 1 != indices[i - 1] || indices[i] < 1) return;
  }
  const std::int64_t origin = grid_.origin.empty() ? 0 : grid_.origin[0];
  const std::int64_t first_row = origin + indices.front() * grid_.steps[0];
  const std::int64_t rows =
      (indices.back() - indices.front()) * grid_.steps[0] + fields_[0].shape()[0];
  JoinedArray& lead = fields_[0].array();
  if (rows < 1 || first_row < 0 || first_row + rows > lead.shape()[0]) return;
  const std::int64_t previous = lead.last_row_read.exchange(first_row);
  // A loader's batch of several samples in a row is proof enough. Slices need two in a row.
  const bool continues =
      previous >= 0 && first_row > previous &&
      first_row - previous <=
          (indices.size() > 1 ? kBatchesInFlight * rows : std::max(rows, grid_.steps[0]));
  if (!continues && !(is_native_lane && indices.size() >= 8)) return;

  std::size_t row_bytes = 0;
  for (const auto& field : fields_) row_bytes += field.chunk_row_bytes(first_row);
  for (const auto& field : fields_) {
    const auto& array = field.array();
    const ChunkMap& map = *array.parts[array.part_of(first_row)];
    if (field.chunk_row_bytes(first_row) < (map.is_slow() ? 1 : kWorthwhileBytes) ||
        map.layout().chunk_shape[0] < rows) {
      continue;
    }
    // One row of chunks is in use. One more stays for workers that lag, but threads hardly do.
    const auto held = static_cast<std::int64_t>(array.cache->budget_bytes() / row_bytes);
    const std::int64_t depth = is_native_lane && held == 2 ? 1 : std::min(held - 2, kMaxDepth);
    if (depth < 1) continue;
    field.guess_after(starts(field, {indices.back()}).data(), static_cast<int>(depth), held > 2,
                      kBatchesInFlight * rows, counters_);
  }
}

void ArraySource::fill(const BatchRequest& request) { read(request, true); }

void ArraySource::read(const BatchRequest& request) { read(request, false); }

void ArraySource::read(const BatchRequest& request, bool is_native_lane) {
  guess_if_in_order(request.indices, is_native_lane);
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    const BoxReader& field = fields_[i];
    const std::size_t done = fused(chains_[i], field.array()) != nullptr;
    gather_and_run(chains_[i], done, request, i, [&](std::byte* into) {
      field.read(starts(field, request.indices).data(), request.indices.size(), into, *counters_,
                 request.cancelled);
    });
  }
}

std::vector<Upcoming> ArraySource::upcoming(const std::vector<std::int64_t>& indices) const {
  return by_first_use(fields_, [&](const BoxReader& field) {
    return field.upcoming(starts(field, indices).data(), indices.size(), counters_);
  });
}

}  // namespace fastloader::read
