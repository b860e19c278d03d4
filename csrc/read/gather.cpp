// One request, from its pieces to the output. Each chunk is visited once, for all its pieces.
#include <algorithm>
#include <deque>
#include <tuple>

#include "read/box_reader.h"
#include "read/fetch.h"

namespace fastloader::read {
namespace {

using Kind = Stored::Kind;
using Mode = ChunkCache::Mode;

// How much is read before it is decoded or copied. Nearby, a round should stay in the processor's
// cache; far away, it should hold as many requests as it can.
constexpr std::size_t kLocalRoundBytes = 512 << 10, kSlowRoundBytes = 64 << 20;
constexpr std::size_t kRoundChunks = 512, kRoundFragments = 1 << 15;
// A piece that is not one run of bytes is read with its gaps, unless they are larger than this.
constexpr std::int64_t kLocalGapBytes = 4 << 10, kSlowGapBytes = 16 << 10;

struct Need {
  Chunk chunk;
  const Piece* first;
  const Piece* end;
  bool is_cached = false;
  ChunkCache::Lease lease = {};
};

// A piece of an uncompressed chunk, or a part of one, that waits for its bytes.
struct Fragment {
  const ChunkMap* map;
  std::size_t range, first_count;
  std::int64_t to_offset, first_channel;
};

class Gather {
 public:
  Gather(const BoxReader& reader, const Boxes& boxes, Counters& counters,
         const std::atomic<bool>* cancelled)
      : reader_(reader),
        array_(reader.array()),
        boxes_(boxes),
        rank_(static_cast<int>(boxes.shape.size())),
        counters_(counters),
        cancelled_(cancelled),
        ranges_(counters) {}

  void run() {
    auto pieces = cut_into_pieces(array_, boxes_);
    if (array_.parts.size() == 1 && array_.parts[0]->memory()) {
      Need all{{array_.parts[0].get(), 0, {}}, pieces.data(), pieces.data() + pieces.size()};
      return copy_pieces(all, all.chunk.map->memory());
    }
    look_up_files(array_, pieces);
    std::sort(pieces.begin(), pieces.end(), [](const Piece& a, const Piece& b) {
      return std::tie(a.part, a.chunk, a.box) < std::tie(b.part, b.chunk, b.box);
    });
    // Cached chunks come first, because using them may free the room that the others need.
    const Piece* const end = pieces.data() + pieces.size();
    for (const Piece* first = pieces.data(); first < end && !is_cancelled();) {
      const Piece* next = first;
      while (next < end && next->part == first->part && next->chunk == first->chunk) ++next;
      visit({{array_.parts[first->part].get(), first->chunk, {}}, first, next});
      first = next;
    }
    read_fragments();
    for (Need& need : missing_) {
      if (is_cancelled()) return;
      claim(need);
    }
    fetch_round();
    // By now, whoever was decoding these has had some time.
    for (Need* need : busy_) {
      if (is_cancelled()) return;
      need->lease = acquire(*need, Mode::kWait);
      take(*need);
      fetch_round();
    }
  }

 private:
  bool is_cancelled() const { return cancelled_ && cancelled_->load(std::memory_order_relaxed); }

  static std::size_t round_limit(const ChunkMap& map) {
    return map.is_slow() ? kSlowRoundBytes : kLocalRoundBytes;
  }

  void visit(Need need) {
    Chunk& chunk = need.chunk;
    const ChunkMap& map = *chunk.map;
    if (map.memory()) return copy_pieces(need, map.memory());
    try {
      if (std::exchange(current_, &map) != &map) lookup_ = map.begin();
      chunk.stored = map.identify(chunk.number, lookup_);
      if (map.is_read_in_place()) map.locate(chunk.number, chunk.stored, *array_.cache, counters_);
    } catch (const std::exception&) {
      map.explain(chunk.number, &chunk.stored);
    }
    if (chunk.stored.kind == Kind::kUnwritten) return fill_pieces(need);
    if (map.is_read_in_place() && chunk.stored.kind != Kind::kFromLibrary) {
      return read_in_place(need);
    }
    need.is_cached = reader_.is_cached(map, Placement(array_, boxes_, *need.first));
    if (need.is_cached && (need.lease = acquire(need, Mode::kIfReady))) return take(need);
    missing_.push_back(std::move(need));
  }

  void copy_piece(const ChunkMap& map, const std::int64_t* counts, const std::byte* from,
                  const std::int64_t* strides, std::int64_t to_offset, std::int64_t channel) const {
    reader_.converter(map).copy({rank_, counts, from, strides, boxes_.output + to_offset,
                                 boxes_.output_strides.data(), channel});
  }

  void copy_pieces(Need& need, const std::byte* decoded) const {
    const ChunkMap& map = *need.chunk.map;
    for (const Piece* piece = need.first; piece < need.end; ++piece) {
      const Placement at(array_, boxes_, *piece);
      copy_piece(map, at.counts.data(), decoded + at.from_offset, map.layout().strides.data(),
                 at.to_offset, at.first_channel);
      need.lease.used(static_cast<std::uint32_t>(at.counts[0]));
    }
  }

  void fill_pieces(const Need& need) const {
    static constexpr Extents kNoStrides{};
    const ChunkMap& map = *need.chunk.map;
    const auto* fill = reinterpret_cast<const std::byte*>(map.layout().fill.data());
    for (const Piece* piece = need.first; piece < need.end; ++piece) {
      const Placement at(array_, boxes_, *piece);
      copy_piece(map, at.counts.data(), fill, kNoStrides.data(), at.to_offset, at.first_channel);
    }
  }

  // The size of a piece that is one run of bytes, and the same run in the output. Otherwise 0.
  std::size_t direct_bytes(const ChunkMap& map, const Extents& counts) const {
    if (!reader_.converter(map).keeps_elements()) return 0;
    auto size_bytes = static_cast<std::int64_t>(map.layout().element.size_bytes);
    for (int axis = rank_ - 1; axis >= 0; --axis) {
      if (counts[axis] == 1) continue;
      if (map.layout().strides[axis] != size_bytes) return 0;
      if (boxes_.output_strides[axis] != size_bytes) return 0;
      size_bytes *= counts[axis];
    }
    return static_cast<std::size_t>(size_bytes);
  }

  // Chunks that are decoded.

  ChunkCache::Lease acquire(const Need& need, Mode mode, bool* no_room = nullptr) const {
    const auto& [map, number, stored] = need.chunk;
    return array_.cache->acquire(map->key(number, stored), map->chunk_bytes(), mode, no_room);
  }

  void claim(Need& need) {
    const ChunkMap& map = *need.chunk.map;
    if (!round_.empty() && round_[0]->chunk.map->storage() != map.storage()) fetch_round();
    if (!need.is_cached) {
      const Placement at(array_, boxes_, *need.first);
      const bool is_direct =
          need.end == need.first + 1 && direct_bytes(map, at.counts) == map.chunk_bytes();
      return add_to_round(need, is_direct ? boxes_.output + at.to_offset : nullptr);
    }
    // Waiting for room while holding some could make two readers wait for each other.
    bool no_room = true;
    if (!round_.empty()) need.lease = acquire(need, Mode::kIfRoom, &no_room);
    if (no_room) {
      fetch_round();
      need.lease = acquire(need, Mode::kIfIdle);
    }
    if (need.lease) return take(need);
    busy_.push_back(&need);
  }

  void take(Need& need) {
    ++(need.lease.must_fill() ? counters_.cache_misses : counters_.cache_hits);
    if (need.lease.must_fill()) return add_to_round(need, need.lease.data());
    copy_pieces(need, need.lease.data());
    need.lease = {};
  }

  void add_to_round(Need& need, std::byte* into) {
    round_.push_back(&need);
    fetches_.push_back({&need.chunk, into});
    round_bytes_ += need.chunk.map->chunk_bytes();
    if (round_bytes_ >= round_limit(*need.chunk.map) || round_.size() >= kRoundChunks) {
      fetch_round();
    }
  }

  void fetch_round() {
    if (round_.empty()) return;
    fetch_chunks(fetches_, *array_.cache, counters_, [&](std::size_t i, const std::byte* decoded) {
      Need& need = *round_[i];
      if (need.lease) need.lease.publish();
      if (need.lease || !fetches_[i].into) copy_pieces(need, decoded);
      need.lease = {};
    });
    round_.clear();
    fetches_.clear();
    round_bytes_ = 0;
  }

  // Chunks that are read in place.

  void read_in_place(const Need& need) {
    const ChunkMap& map = *need.chunk.map;
    if (!in_place_.empty() &&
        (in_place_.back().map->storage() != map.storage() || in_place_.size() >= kRoundChunks)) {
      read_fragments();
      in_place_.clear();
    }
    const Chunk& chunk = in_place_.emplace_back(need.chunk);
    // In the order of the file, so that neighbours meet in one round.
    std::vector<std::pair<std::int64_t, Piece>> by_offset;
    for (const Piece* piece = need.first; piece < need.end; ++piece) {
      by_offset.emplace_back(Placement(array_, boxes_, *piece).from_offset, *piece);
    }
    std::sort(by_offset.begin(), by_offset.end(),
              [](const auto& a, const auto& b) { return a.first < b.first; });
    for (const auto& [offset, piece] : by_offset) split(chunk, Placement(array_, boxes_, piece));
  }

  // Cuts a piece along its outermost axis until each part is dense and small enough to read.
  void split(const Chunk& chunk, Placement at) {
    if (is_cancelled()) return;
    const ChunkMap& map = *chunk.map;
    const auto& strides = map.layout().strides;
    const std::uint64_t offset = chunk.stored.offset + at.from_offset;
    const std::int64_t gap_bytes = map.is_slow() ? kSlowGapBytes : kLocalGapBytes;
    const auto direct = static_cast<std::int64_t>(direct_bytes(map, at.counts));
    if (direct >= gap_bytes) {
      ranges_.add(chunk, offset, direct, boxes_.output + at.to_offset);
      // Local reads end in rounds too, so that a cancelled batch stops between them.
      return count_fragment(map, map.is_slow() ? direct : direct / 16);
    }
    auto span = static_cast<std::int64_t>(map.layout().element.size_bytes);
    int outer = -1;
    for (int axis = 0; axis < rank_; ++axis) {
      span += (at.counts[axis] - 1) * strides[axis];
      if (at.counts[axis] > 1 && (outer < 0 || strides[axis] > strides[outer])) outer = axis;
    }
    std::int64_t step = 1;
    if (outer >= 0) {
      const std::int64_t slab_span = span - (at.counts[outer] - 1) * strides[outer];
      const auto limit = static_cast<std::int64_t>(round_limit(map) / 2);
      if (strides[outer] - slab_span <= gap_bytes && !has_gap_inside(at, map, outer, gap_bytes)) {
        step = std::max<std::int64_t>(1, limit / strides[outer]);
      }
    }
    if (outer < 0 || step >= at.counts[outer]) {
      fragments_.push_back({&map, ranges_.add(chunk, offset, span, nullptr),
                            fragment_counts_.size(), at.to_offset, at.first_channel});
      fragment_counts_.insert(fragment_counts_.end(), at.counts.begin(), at.counts.begin() + rank_);
      return count_fragment(map, span);
    }
    for (std::int64_t left = at.counts[outer]; left > 0; left -= step) {
      at.counts[outer] = std::min(step, left);
      split(chunk, at);
      at.from_offset += step * strides[outer];
      at.to_offset += step * boxes_.output_strides[outer];
      if (outer == rank_ - 1) at.first_channel += step;
    }
  }

  bool has_gap_inside(const Placement& at, const ChunkMap& map, int outer,
                      std::int64_t gap_bytes) const {
    const auto& strides = map.layout().strides;
    for (int axis = 0; axis < rank_; ++axis) {
      if (axis == outer || at.counts[axis] == 1) continue;
      auto inner_span = static_cast<std::int64_t>(map.layout().element.size_bytes);
      for (int inner = 0; inner < rank_; ++inner) {
        if (strides[inner] < strides[axis]) inner_span += (at.counts[inner] - 1) * strides[inner];
      }
      if (strides[axis] - inner_span > gap_bytes) return true;
    }
    return false;
  }

  void count_fragment(const ChunkMap& map, std::int64_t size_bytes) {
    fragment_bytes_ += static_cast<std::size_t>(size_bytes);
    if (fragment_bytes_ >= round_limit(map) || fragments_.size() >= kRoundFragments) {
      read_fragments();
    }
  }

  void read_fragments() {
    if (in_place_.empty()) return;
    ranges_.read();
    for (const Fragment& fragment : fragments_) {
      copy_piece(*fragment.map, &fragment_counts_[fragment.first_count],
                 ranges_.bytes(fragment.range)->data, fragment.map->layout().strides.data(),
                 fragment.to_offset, fragment.first_channel);
    }
    ranges_.clear();
    fragments_.clear();
    fragment_counts_.clear();
    fragment_bytes_ = 0;
  }

  const BoxReader& reader_;
  const JoinedArray& array_;
  const Boxes& boxes_;
  const int rank_;
  Counters& counters_;
  const std::atomic<bool>* cancelled_;

  const ChunkMap* current_ = nullptr;
  Lookup lookup_;

  std::vector<Need> missing_;
  std::vector<Need*> busy_, round_;
  std::vector<Fetch> fetches_;
  std::size_t round_bytes_ = 0;

  std::deque<Chunk> in_place_;  // A deque, because the ranges point into it.
  RangeReader ranges_;
  std::vector<Fragment> fragments_;
  std::vector<std::int64_t> fragment_counts_;
  std::size_t fragment_bytes_ = 0;
};

}  // namespace

void gather(const BoxReader& reader, const Boxes& boxes, Counters& counters,
            const std::atomic<bool>* cancelled) {
  Gather(reader, boxes, counters, cancelled).run();
}

}  // namespace fastloader::read
