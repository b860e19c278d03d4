#include "sources/arrays/box_reader.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "os/compiler.h"
#include "sources/arrays/array_chunk.h"
#include "sources/arrays/sparse_rows.h"

namespace fastloader::read {
namespace {

// One that is read ahead, perhaps long after it was identified.
class WaitingChunk final : public ArrayChunk {
 public:
  WaitingChunk(std::shared_ptr<ChunkMap> of, std::uint64_t chunk, ChunkCache* cache)
      : ArrayChunk(*of, chunk, cache), owner_(std::move(of)) {}

  void request(ReadBatch& reads, Counters& counters) override {
    map->begin();  // The file may have changed meanwhile.
    ArrayChunk::request(reads, counters);
  }

 private:
  std::shared_ptr<ChunkMap> owner_;
};

Element delivered(const ChunkMap& map) {
  Element element = map.converter() ? map.converter()->conversion().output : map.layout().element;
  element.swap_bytes = 0;
  return element;
}

// The elements that one box takes of one axis.
struct Line {
  Line(const Boxes& boxes, std::size_t box, std::size_t axis) {
    const std::size_t at = box * boxes.shape.size() + axis;
    first = boxes.starts[at];
    count = boxes.list ? boxes.list->counts[at] : boxes.shape[axis];
    step = boxes.list ? std::abs(boxes.list->steps[at]) : 1;
    is_backward = boxes.list && boxes.list->steps[at] < 0;
  }

  std::int64_t count_below(std::int64_t position) const {
    if (position <= first) return 0;
    return std::min(count, step == 1 ? position - first : (position - first - 1) / step + 1);
  }
  // The first of them at `position` or after it, or else end().
  std::int64_t next(std::int64_t position) const { return first + count_below(position) * step; }
  std::int64_t end() const { return first + count * step; }

  std::int64_t first, count, step;
  bool is_backward;
};

}  // namespace

JoinedArray::JoinedArray(std::vector<std::shared_ptr<ChunkMap>> maps,
                         std::shared_ptr<ChunkCache> chunk_cache, bool keeps_all_chunks)
    : parts(std::move(maps)), cache(std::move(chunk_cache)), keeps_all(keeps_all_chunks) {
  if (parts.empty()) throw std::invalid_argument("an array needs a part");
  const Layout& first = parts[0]->layout();
  shape_ = first.shape;
  shape_[0] = 0;
  element_ = delivered(*parts[0]);
  for (const auto& part : parts) {
    const Layout& layout = part->layout();
    first_rows.push_back(shape_[0]);
    if (!std::equal(shape_.begin() + 1, shape_.end(), layout.shape.begin() + 1,
                    layout.shape.end()) ||
        delivered(*part).scalar != element_.scalar ||
        delivered(*part).size_bytes != element_.size_bytes || (!cache && !part->memory()) ||
        os::sum_overflows(shape_[0], layout.shape[0], &shape_[0])) {
      throw std::invalid_argument("the parts of an array do not agree");
    }
    converts_ |= part->converter() != nullptr;
    sparse_.push_back(part->sparse() ? std::make_shared<SparseRows>(*part, cache) : nullptr);
  }
}

std::size_t JoinedArray::part_of(std::int64_t row) const {
  return std::upper_bound(first_rows.begin(), first_rows.end(), row) - first_rows.begin() - 1;
}

void JoinedArray::watch_order(const Boxes& boxes) {
  // One row of chunks is in use, one is kept for slower workers, and two are read ahead.
  constexpr std::int64_t kChunkRows = 4;
  constexpr std::size_t kWatchedBoxes = 8, kTooSmallToMatterBytes = 256 << 10;
  if (!cache || boxes.count == 0 || !cache->can_grow()) return;
  const ChunkMap& map = *parts[part_of(boxes.starts[0])];
  if (map.is_read_in_place()) return;
  const auto& chunk_shape = map.layout().chunk_shape;
  const auto chunk_bytes = static_cast<double>(map.chunk_bytes());
  const double row_bytes = chunk_bytes * static_cast<double>(map.chunk_count() / map.grid()[0]);
  if (row_bytes < kTooSmallToMatterBytes) return;

  double wanted_bytes = 0;
  for (std::size_t box = 0; box < std::min(boxes.count, kWatchedBoxes); ++box) {
    std::uint64_t across = 0;
    double under_box_bytes = chunk_bytes;
    for (std::size_t axis = 1; axis < shape_.size(); ++axis) {
      const Line line(boxes, box, axis);
      across = mix(across, static_cast<std::uint64_t>(line.first / chunk_shape[axis]));
      const std::int64_t last = line.end() - line.step;
      under_box_bytes *= static_cast<double>(
          std::min(line.count, last / chunk_shape[axis] - line.first / chunk_shape[axis] + 1));
    }
    const Line rows(boxes, box, 0);
    const OrderWatch::Order order = order_.note(rows.first, rows.count, across);
    if (order == OrderWatch::Order::kNone) continue;
    wanted_bytes = order == OrderWatch::Order::kSweeping ? row_bytes : under_box_bytes;
  }
  if (wanted_bytes == 0) return;
  const std::int64_t rows = parts.size() > 1 ? kChunkRows : std::min(kChunkRows, map.grid()[0]);
  wanted_bytes = std::min(wanted_bytes * static_cast<double>(rows), 0x1p50);
  cache->grow_for(this, static_cast<std::size_t>(wanted_bytes));
}

Boxes BoxList::boxes(std::vector<std::int64_t> output_strides, std::byte* output) const {
  if (offsets.size() >> 32) throw std::invalid_argument("too many pieces at once");
  std::vector<std::int64_t> shape(output_strides.size());
  return {starts.data(), offsets.size(), std::move(shape), std::move(output_strides), 0, output,
          this};
}

std::vector<Piece> cut_into_pieces(const JoinedArray& array, const Boxes& boxes) {
  const std::size_t rank = boxes.shape.size();
  std::vector<Piece> pieces;
  pieces.reserve(boxes.count);
  Extents first, at;  // Coordinates of chunks.
  for (std::size_t box = 0; box < boxes.count; ++box) {
    const Line rows(boxes, box, 0);
    for (std::int64_t row = rows.first; row < rows.end();) {
      const std::size_t part = array.part_of(row);
      const ChunkMap& map = *array.parts[part];
      const auto& chunk_shape = map.layout().chunk_shape;
      const std::int64_t base = array.first_rows[part];
      for (std::size_t axis = 0; axis < rank; ++axis) {
        const std::int64_t low = axis ? boxes.starts[box * rank + axis] : row - base;
        at[axis] = first[axis] = map.grid()[axis] > 1 ? low / chunk_shape[axis] : 0;
      }
      // To the next chunk on this axis that has an element of the box, or else back to the first.
      const auto advance = [&](std::size_t axis) {
        if (at[axis] + 1 < map.grid()[axis]) {
          const Line line(boxes, box, axis);
          const std::int64_t origin = axis ? 0 : base;
          const std::int64_t next = line.next(origin + (at[axis] + 1) * chunk_shape[axis]);
          if (next < std::min(line.end(), origin + map.layout().shape[axis])) {
            at[axis] = (next - origin) / chunk_shape[axis];
            return true;
          }
        }
        at[axis] = first[axis];
        return false;
      };
      for (std::size_t axis = 1; axis > 0;) {
        std::uint64_t chunk = 0;
        for (axis = 0; axis < rank; ++axis) chunk = chunk * map.grid()[axis] + at[axis];
        pieces.push_back(
            {chunk, static_cast<std::uint32_t>(part), static_cast<std::uint32_t>(box)});
        while (axis > 0 && !advance(axis - 1)) --axis;
      }
      row = rows.next(base + map.layout().shape[0]);
    }
  }
  return pieces;
}

void look_up_files(const JoinedArray& array, const std::vector<Piece>& pieces) {
  std::set<std::pair<std::uint32_t, std::uint64_t>> chunks;
  for (const Piece& piece : pieces) {
    if (array.parts[piece.part]->is_slow()) chunks.emplace(piece.part, piece.chunk);
  }
  std::map<Storage*, std::set<std::string>> files;
  for (const auto& [part, chunk] : chunks) {
    const ChunkMap& map = *array.parts[part];
    files[map.storage()].insert({map.main_file(), map.chunk_file(chunk)});
  }
  for (auto& [storage, names] : files) {
    names.erase("");
    std::vector<const std::string*> list;
    for (const auto& name : names) list.push_back(&name);
    storage->look_up(list.data(), list.size());
  }
}

Placement::Placement(const JoinedArray& array, const Boxes& boxes, Piece piece) {
  const ChunkMap& map = *array.parts[piece.part];
  const Layout& layout = map.layout();
  const std::size_t rank = boxes.shape.size();
  Extents position;
  map.coordinates(piece.chunk, position.data());
  from_offset = static_cast<std::int64_t>(layout.header_bytes);
  to_offset = boxes.list ? boxes.list->offsets[piece.box]
                         : static_cast<std::int64_t>(piece.box * boxes.output_bytes);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    Line line(boxes, piece.box, axis);
    if (axis == 0) line.first -= array.first_rows[piece.part];
    const std::int64_t chunk_start = position[axis] * layout.chunk_shape[axis];
    const std::int64_t chunk_end =
        std::min(chunk_start + layout.chunk_shape[axis], layout.shape[axis]);
    const std::int64_t skipped = line.count_below(chunk_start);
    counts[axis] = line.count_below(chunk_end) - skipped;
    from_strides[axis] = layout.strides[axis] * (counts[axis] > 1 ? line.step : 1);
    to_strides[axis] = boxes.output_strides[axis] * (line.is_backward ? -1 : 1);
    is_whole_chunk &= counts[axis] == chunk_end - chunk_start;
    from_offset += (line.first + skipped * line.step - chunk_start) * layout.strides[axis];
    to_offset += skipped * to_strides[axis];
    first_channel = skipped;
  }
}

BoxReader::BoxReader(std::shared_ptr<JoinedArray> array, std::vector<std::int64_t> shape,
                     const Converter* fused, bool overlap)
    : array_(std::move(array)), shape_(std::move(shape)), overlap_(overlap) {
  if (shape_.size() != array_->shape().size()) throw std::invalid_argument("wrong number of axes");
  if (fused && array_->converts()) throw std::invalid_argument("one conversion too many");
  const Element element = array_->element();
  const Conversion conversion =
      fused ? fused->conversion() : Conversion{element, {}, {}, {}, false};
  converters_.emplace_back(element, conversion, shape_);
  for (const auto& part : array_->parts) {
    if (part->layout().element.swap_bytes == 0 || part->converter()) continue;
    converters_.emplace_back(part->layout().element, conversion, shape_);
    break;
  }
}

bool BoxReader::is_cached(const ChunkMap& map, const Placement& placement) const {
  return !map.is_read_in_place() &&
         (!placement.is_whole_chunk || overlap_ || array_->keeps_all || map.is_slow());
}

Boxes BoxReader::boxes(const std::int64_t* starts, std::size_t count, std::byte* output) const {
  const std::size_t rank = shape_.size();
  if (count >> 32) throw std::invalid_argument("too many samples at once");
  for (std::size_t box = 0; box < count; ++box) {
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const std::int64_t start = starts[box * rank + axis];
      if (start < 0 || start > array_->shape()[axis] - shape_[axis]) {
        throw std::out_of_range("an index is out of range");
      }
    }
  }
  if (output_bytes() == 0) count = 0;
  return {starts, count, shape_, converters_[0].output_strides(), output_bytes(), output};
}

void BoxReader::read(const std::int64_t* starts, std::size_t count, std::byte* output,
                     Counters& counters, const std::atomic<bool>* cancelled) const {
  constexpr std::size_t kFewRows = 8;
  Boxes wanted = boxes(starts, count, output);
  array_->watch_order(wanted);
  const std::size_t rank = shape_.size();
  // Rows in order are one box, which may use up chunks that no single row does.
  bool is_one_run = shape_[0] == 1 && wanted.count >= kFewRows;
  for (std::size_t box = 1; box < count && is_one_run; ++box) {
    const std::int64_t* start = starts + box * rank;
    is_one_run = start[0] == starts[0] + static_cast<std::int64_t>(box) &&
                 std::equal(start + 1, start + rank, starts + 1);
  }
  if (is_one_run) {
    wanted.count = 1;
    wanted.shape[0] = static_cast<std::int64_t>(count);
    wanted.output_strides[0] = static_cast<std::int64_t>(output_bytes());
  }
  gather(*this, wanted, counters, cancelled);
  counters.bytes_delivered += count * converters_[0].input_bytes() / array_->element().size_bytes *
                              array_->stored_element_bytes();
}

std::vector<Upcoming> BoxReader::upcoming(const std::int64_t* starts, std::size_t count,
                                          const std::shared_ptr<Counters>& counters) const {
  return upcoming(boxes(starts, count, nullptr), counters);
}

std::vector<Upcoming> BoxReader::upcoming(const Boxes& wanted,
                                          const std::shared_ptr<Counters>& counters) const {
  constexpr auto kNotCached = ~std::size_t{0};
  std::vector<Upcoming> chunks;
  std::map<std::pair<std::uint32_t, std::uint64_t>, std::size_t> positions;
  Lookup lookup;
  const auto pieces = cut_into_pieces(*array_, wanted);
  look_up_files(*array_, pieces);
  std::map<std::uint32_t, std::pair<std::vector<std::int64_t>, std::vector<std::size_t>>> sparse;
  for (const Piece piece : pieces) {
    const auto& map = array_->parts[piece.part];
    if (map->is_read_in_place() && !map->sparse()) continue;
    const Placement placement(*array_, wanted, piece);
    for (std::int64_t i = 0; map->sparse() && i < placement.counts[0]; ++i) {
      auto& [rows, boxes] = sparse[piece.part];
      if (!rows.empty() && rows.back() == placement.row(map->layout(), i)) continue;
      rows.push_back(placement.row(map->layout(), i));
      boxes.push_back(piece.box);
    }
    if (!is_cached(*map, placement)) continue;
    const auto [known, is_new] = positions.try_emplace({piece.part, piece.chunk}, kNotCached);
    if (is_new) {
      const auto chunk = std::make_shared<WaitingChunk>(map, piece.chunk, array_->cache.get());
      chunk->identify(lookup, *counters);
      if (chunk->stored.kind == Stored::Kind::kUnwritten) continue;
      const bool is_only_kept = chunk->stored.kind == Stored::Kind::kFromLibrary;
      known->second = chunks.size();
      chunks.push_back({array_->cache, chunk, counters, 0, is_only_kept, piece.box});
    }
    if (known->second != kNotCached) {
      Upcoming& upcoming = chunks[known->second];
      upcoming.uses += static_cast<std::uint32_t>(placement.counts[0]);
      upcoming.last_sample = piece.box;
    }
  }
  for (const auto& [part, rows_and_boxes] : sparse) {
    const auto& box_of_row = rows_and_boxes.second;
    for (Upcoming& chunk : array_->sparse(part)->upcoming(rows_and_boxes.first, counters)) {
      chunk.renumber([&](std::size_t i) { return box_of_row[i]; });
      chunks.push_back(std::move(chunk));
    }
  }
  return chunks;
}

std::size_t BoxReader::chunk_row_bytes(std::int64_t row) const {
  const ChunkMap& map = *array_->parts[array_->part_of(row)];
  if (map.is_read_in_place()) return 0;
  double size_bytes = static_cast<double>(map.chunk_bytes());
  for (std::size_t axis = 1; axis < shape_.size(); ++axis) {
    const std::int64_t step = map.layout().chunk_shape[axis];
    size_bytes *= static_cast<double>(std::min(map.grid()[axis], shape_[axis] / step + 2));
  }
  return static_cast<std::size_t>(std::min(size_bytes, 0x1p50));
}

void BoxReader::guess_after(const std::int64_t* start, int depth, int rows_behind,
                            std::int64_t lead_rows,
                            const std::shared_ptr<Counters>& counters) const {
  const auto next_chunk_row = [&](std::int64_t row) {
    const std::size_t part = array_->part_of(row);
    const Layout& layout = array_->parts[part]->layout();
    const std::int64_t base = array_->first_rows[part], step = layout.chunk_shape[0];
    return base + std::min(((row - base) / step + 1) * step, layout.shape[0]);
  };
  std::vector<std::int64_t> ahead(start, start + shape_.size());
  ahead[0] = next_chunk_row(start[0] + shape_[0] - 1);
  // A neighbouring batch may come late, so only a jump far back starts anew.
  const std::int64_t guessed = array_->last_row_guessed.load();
  if (guessed == ahead[0] || (guessed > ahead[0] && ahead[0] < array_->shape()[0] &&
                              guessed == next_chunk_row(ahead[0]) && start[0] > 0)) {
    return;
  }
  array_->last_row_guessed = ahead[0];
  Boxes one_row = boxes(start, 1, nullptr);
  one_row.starts = ahead.data();
  one_row.shape[0] = 1;
  for (int left = depth; left > 0 && ahead[0] < array_->shape()[0]; --left) {
    const std::size_t part = array_->part_of(ahead[0]);
    const ChunkMap& map = *array_->parts[part];
    const auto chunk_of = [&](std::int64_t row, std::int64_t more_chunk_rows) {
      const std::int64_t chunk_row =
          (row - array_->first_rows[part]) / map.layout().chunk_shape[0] + more_chunk_rows;
      return static_cast<std::uint64_t>(std::max<std::int64_t>(0, chunk_row)) *
             (map.chunk_count() / map.grid()[0]);
    };
    // Chunks beyond what the fastest reader can have guessed are left from an earlier pass.
    const ChunkRange in_use{chunk_of(start[0], -rows_behind),
                            chunk_of(start[0] + lead_rows, depth + 1)};
    try {
      for (Upcoming& chunk : upcoming(one_row, counters)) {
        chunk.in_use = in_use;
        if (!chunk.is_only_kept) array_->guesses.guess(std::move(chunk));
      }
    } catch (const std::runtime_error&) {
      return;  // It is not for this batch to fail over a later chunk.
    }
    ahead[0] = next_chunk_row(ahead[0]);
  }
}

}  // namespace fastloader::read
