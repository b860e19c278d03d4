#include "read/sources.h"

#include <algorithm>
#include <map>

namespace fastloader::read {
namespace {

void check_index(std::int64_t index, std::int64_t length) {
  if (index < 0 || index >= length) {
    throw std::out_of_range("index " + std::to_string(index) + " is out of range for " +
                            std::to_string(length) + " samples");
  }
}

bool is_cancelled(const BatchRequest& request) { return request.cancelled && *request.cancelled; }

}  // namespace

ArraySource::ArraySource(std::vector<BoxReader> fields, Grid grid,
                         std::shared_ptr<Counters> counters)
    : fields_(std::move(fields)), grid_(std::move(grid)), counters_(std::move(counters)) {
  bool fits = !grid_.counts.empty() && grid_.counts.size() == grid_.steps.size();
  for (const auto& field : fields_) {
    fits &= grid_.counts.size() <= field.shape().size() &&
            (grid_.origin.empty() || grid_.origin.size() == field.shape().size());
  }
  for (const auto count : grid_.counts) fits &= !__builtin_mul_overflow(length_, count, &length_);
  if (!fits) throw std::invalid_argument("the grid of samples does not fit the arrays");
}

std::vector<std::size_t> ArraySource::field_bytes() const {
  std::vector<std::size_t> sizes;
  for (const auto& field : fields_) sizes.push_back(field.output_bytes());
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
    field.guess_after(starts(field, {indices.back()}).data(), static_cast<int>(depth), counters_);
  }
}

void ArraySource::fill(const BatchRequest& request) { read(request, true); }

void ArraySource::read(const BatchRequest& request) { read(request, false); }

void ArraySource::read(const BatchRequest& request, bool is_native_lane) {
  guess_if_in_order(request.indices, is_native_lane);
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    fields_[i].read(starts(fields_[i], request.indices).data(), request.indices.size(),
                    request.outputs.at(i), *counters_, request.cancelled);
  }
}

std::uint64_t ArraySource::announce(const std::vector<std::int64_t>& indices) {
  std::multimap<std::size_t, Upcoming> by_first_use;
  for (const auto& field : fields_) {
    for (auto& chunk : field.upcoming(starts(field, indices).data(), indices.size(), counters_)) {
      by_first_use.insert(std::move(chunk));
    }
  }
  std::vector<Upcoming> chunks;
  for (auto& [first_use, chunk] : by_first_use) chunks.push_back(std::move(chunk));
  return read_ahead_.announce(std::move(chunks));
}

FileSource::FileSource(std::vector<std::string> paths, std::string header, Converter converter,
                       std::shared_ptr<Counters> counters)
    : paths_(std::move(paths)),
      header_(std::move(header)),
      converter_(std::move(converter)),
      counters_(std::move(counters)) {}

void FileSource::read_file(const std::string& path, std::byte* output) const {
  constexpr std::size_t kSmallBytes = 32 << 10;  // Below this, a copy is cheaper than a call.
  thread_local Buffer buffer;
  const auto file = os::open_to_read(path);
  const std::size_t data_bytes = converter_.input_bytes();
  const bool is_direct = converter_.is_copy() && data_bytes > kSmallBytes;
  std::byte* const start = buffer.resize(header_.size() + (is_direct ? 0 : data_bytes));
  if (!file || os::read_at(file.number(), 0, start, buffer.size()) != buffer.size() ||
      std::memcmp(start, header_.data(), header_.size()) != 0 ||
      (is_direct && os::read_at(file.number(), header_.size(), output, data_bytes) != data_bytes)) {
    throw ReadError("'" + path + "' is missing, cut short or unlike the other files");
  }
  if (!is_direct) converter_.convert(start + header_.size(), output);
  buffer.release_if_large();
}

void FileSource::fill(const BatchRequest& request) {
  std::byte* output = request.outputs.at(0);
  for (const std::int64_t index : request.indices) {
    if (is_cancelled(request)) return;
    check_index(index, static_cast<std::int64_t>(paths_.size()));
    read_file(paths_[index], output);
    output += converter_.output_bytes();
  }
  counters_->bytes_read += request.indices.size() * (header_.size() + converter_.input_bytes());
  counters_->bytes_delivered += request.indices.size() * converter_.input_bytes();
}

ConcatSource::ConcatSource(std::vector<std::shared_ptr<BatchSource>> sources,
                           std::vector<std::int64_t> ends)
    : sources_(std::move(sources)), ends_(std::move(ends)) {
  if (sources_.empty() || sources_.size() != ends_.size()) {
    throw std::invalid_argument("each source needs its end");
  }
  field_bytes_ = sources_[0]->field_bytes();
  for (const auto& source : sources_) {
    if (source->field_bytes() != field_bytes_) throw std::invalid_argument("the fields differ");
  }
}

// Each source gets all its samples at once, so that it still visits each chunk once.
void ConcatSource::fill(const BatchRequest& request) {
  std::map<std::size_t, std::vector<std::size_t>> positions_by_source;
  for (std::size_t position = 0; position < request.indices.size(); ++position) {
    const std::int64_t index = request.indices[position];
    check_index(index, ends_.back());
    positions_by_source[std::upper_bound(ends_.begin(), ends_.end(), index) - ends_.begin()]
        .push_back(position);
  }
  for (const auto& [source, positions] : positions_by_source) {
    if (is_cancelled(request)) return;
    BatchRequest part{{}, request.pass_seed, {}, request.cancelled};
    for (const auto position : positions) {
      part.indices.push_back(request.indices[position] - (source ? ends_[source - 1] : 0));
    }
    // A source writes its samples side by side, so scattered ones go by way of a buffer.
    const bool is_adjacent = positions.back() - positions.front() + 1 == positions.size();
    thread_local std::vector<Buffer> spare;
    std::vector<Buffer> buffers = std::exchange(spare, {});  // A source may be a ConcatSource.
    buffers.resize(field_bytes_.size());
    for (std::size_t field = 0; field < field_bytes_.size(); ++field) {
      const std::size_t size = field_bytes_[field];
      part.outputs.push_back(is_adjacent ? request.outputs.at(field) + positions.front() * size
                                         : buffers[field].resize(positions.size() * size));
    }
    sources_[source]->fill(part);
    for (std::size_t field = 0; field < field_bytes_.size() && !is_adjacent; ++field) {
      const std::size_t size = field_bytes_[field];
      for (std::size_t i = 0; i < positions.size() && size > 0; ++i) {
        std::memcpy(request.outputs.at(field) + positions[i] * size, part.outputs[field] + i * size,
                    size);
      }
      buffers[field].release_if_large();
    }
    spare = std::move(buffers);
  }
}

}  // namespace fastloader::read
