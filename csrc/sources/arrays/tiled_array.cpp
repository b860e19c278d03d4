#include "sources/arrays/tiled_array.h"

#include <algorithm>
#include <cstdlib>
#include "os/compiler.h"

namespace fastloader::read {
namespace {

std::int64_t first_row(const Tile& tile) { return tile.runs.empty() ? 0 : tile.runs[0][0].to; }

void check_tile(const Tile& tile, const std::vector<std::int64_t>& shape,
                std::size_t element_bytes) {
  const auto& stored = tile.array->shape();
  bool fits = tile.fixed.size() == stored.size() && tile.axes.size() == shape.size() &&
              tile.runs.size() == shape.size() && tile.array->element().size_bytes == element_bytes;
  for (std::size_t axis = 0; fits && axis < stored.size(); ++axis) {
    check_runs({{0, 1, tile.fixed[axis], 1}}, stored[axis]);
  }
  for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
    const int from = tile.axes[axis];
    check_runs(tile.runs[axis], from < 0 ? 1 : stored.at(from));
    fits = !tile.runs[axis].empty() && end_of(tile.runs[axis]) <= shape[axis] &&
           (from < 0 || std::count(tile.axes.begin(), tile.axes.end(), from) == 1);
  }
  if (!fits) throw std::invalid_argument("a tile does not fit its array");
}

}  // namespace

TiledArray::TiledArray(std::vector<std::int64_t> shape, std::size_t element_bytes,
                       std::vector<Tile> tiles, bool overlap)
    : shape_(std::move(shape)), element_bytes_(element_bytes), tiles_(std::move(tiles)) {
  for (const Tile& tile : tiles_) check_tile(tile, shape_, element_bytes_);
  std::stable_sort(tiles_.begin(), tiles_.end(),
                   [](const Tile& a, const Tile& b) { return first_row(a) < first_row(b); });
  std::map<std::pair<const JoinedArray*, std::vector<int>>, std::size_t> numbers;
  for (const Tile& tile : tiles_) {
    const auto [known, is_new] = numbers.try_emplace({tile.array.get(), tile.axes}, numbers.size());
    if (is_new) {
      const std::vector<std::int64_t> one_element(tile.fixed.size(), 1);
      readers_.push_back({{tile.array, one_element, nullptr, overlap}, tile.axes});
    }
    reader_of_.push_back(known->second);
    rows_so_far_.push_back(std::max(rows_so_far_.empty() ? 0 : rows_so_far_.back(),
                                    tile.runs.empty() ? 1 : end_of(tile.runs[0])));
  }
}

TiledArray::Request::Request(const TiledArray& array, std::vector<std::int64_t> extents)
    : array_(array),
      extents_(std::move(extents)),
      strides_(extents_.size()),
      selection_bytes_(array.element_bytes_),
      stored_(extents_.size()),
      turns_(extents_.size()) {
  if (extents_.size() != array.shape_.size()) throw std::invalid_argument("wrong number of axes");
  for (std::size_t axis = extents_.size(); axis-- > 0;) {
    strides_[axis] = static_cast<std::int64_t>(selection_bytes_);
    if (os::product_overflows(selection_bytes_, extents_[axis], &selection_bytes_) ||
        selection_bytes_ >> 60) {
      throw std::invalid_argument("a sample of this shape cannot exist");
    }
  }
}

void TiledArray::Request::add(const Selection& selection) {
  for (std::size_t axis = 0; axis < extents_.size(); ++axis) {
    check_runs(selection.at(axis), array_.shape_[axis]);
    if (end_of(selection[axis]) != extents_[axis]) throw std::out_of_range("wrong extents");
  }
  std::int64_t low = extents_.empty() ? 0 : array_.shape_[0], high = 0;
  for (std::size_t i = 0; !extents_.empty() && i < selection[0].size(); ++i) {
    const Run& run = selection[0][i];
    low = std::min({low, run.first, run.last()});
    high = std::max({high, run.first, run.last()});
  }
  const auto& ends = array_.rows_so_far_;
  std::size_t tile = std::upper_bound(ends.begin(), ends.end(), low) - ends.begin();
  for (; tile < ends.size() && first_row(array_.tiles_[tile]) <= high; ++tile) add(tile, selection);
  ++count_;
}

// A box for each way to take one run of every axis.
void TiledArray::Request::add(std::size_t number, const Selection& selection) {
  const Tile& tile = array_.tiles_[number];
  const std::size_t rank = extents_.size();
  for (std::size_t axis = 0; axis < rank; ++axis) {
    composed_.clear();
    for (const Run& run : selection[axis]) compose(run, tile.runs[axis], composed_);
    if (composed_.empty()) return;
    stored_[axis].clear();
    for (const Run& run : composed_) {
      if (run.step != 0) stored_[axis].push_back(run);
      for (std::int64_t i = 0; run.step == 0 && i < run.count; ++i) {
        stored_[axis].push_back({run.to + i, 1, run.first, 1});
      }
    }
  }
  BoxList& list = by_reader_[array_.reader_of_[number]];
  for (bool has_more = true; has_more;) {
    const std::size_t at = list.starts.size();
    list.starts.insert(list.starts.end(), tile.fixed.begin(), tile.fixed.end());
    list.counts.resize(list.starts.size(), 1);
    list.steps.resize(list.starts.size(), 1);
    auto offset = static_cast<std::int64_t>(count_ * selection_bytes_);
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const Run& run = stored_[axis][turns_[axis]];
      offset += (run.to + (run.step < 0 ? run.count - 1 : 0)) * strides_[axis];
      if (tile.axes[axis] < 0) continue;
      list.starts[at + tile.axes[axis]] = std::min(run.first, run.last());
      list.counts[at + tile.axes[axis]] = run.count;
      list.steps[at + tile.axes[axis]] = run.step;
    }
    list.offsets.push_back(offset);
    std::size_t axis = rank;
    for (; axis > 0 && ++turns_[axis - 1] == stored_[axis - 1].size(); --axis) turns_[axis - 1] = 0;
    has_more = axis > 0;
  }
}

Boxes TiledArray::Request::boxes(std::size_t number, const BoxList& list, std::byte* output) const {
  const Reader& reader = array_.readers_[number];
  std::vector<std::int64_t> strides(reader.boxes.shape().size());
  for (std::size_t axis = 0; axis < extents_.size(); ++axis) {
    if (reader.axes[axis] >= 0) strides[reader.axes[axis]] = strides_[axis];
  }
  return list.boxes(std::move(strides), output);
}

void TiledArray::Request::read(std::byte* output, Counters& counters,
                               const std::atomic<bool>* cancelled) const {
  for (const auto& [reader, list] : by_reader_) {
    const BoxReader& boxes_reader = array_.readers_[reader].boxes;
    const Boxes wanted = boxes(reader, list, output);
    boxes_reader.array().watch_order(wanted);
    gather(boxes_reader, wanted, counters, cancelled);
  }
  if (by_reader_.empty()) return;
  counters.bytes_delivered += count_ * selection_bytes_ / array_.element_bytes_ *
                              array_.tiles_[0].array->stored_element_bytes();
}

std::vector<Upcoming> TiledArray::Request::upcoming(
    const std::shared_ptr<Counters>& counters) const {
  std::vector<Upcoming> chunks;
  for (const auto& [reader, list] : by_reader_) {
    const BoxReader& boxes_reader = array_.readers_[reader].boxes;
    const auto& offsets = list.offsets;
    for (Upcoming& chunk : boxes_reader.upcoming(boxes(reader, list, nullptr), counters)) {
      chunk.renumber([&](std::size_t box) { return offsets[box] / selection_bytes_; });
      chunks.push_back(std::move(chunk));
    }
  }
  return chunks;
}

}  // namespace fastloader::read
