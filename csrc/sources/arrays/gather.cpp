// One request, from its pieces to the output. Each chunk is visited once, for all its pieces.
#include <algorithm>
#include <tuple>

#include "sources/arrays/array_chunk.h"
#include "sources/arrays/box_reader.h"
#include "sources/arrays/sparse_rows.h"

namespace fastloader::read {
namespace {

using Kind = Stored::Kind;

constexpr std::size_t kRoundChunks = 512, kRoundFragments = 1 << 15;
// A piece that is not one run of bytes is read with its gaps, unless they are larger than this.
constexpr std::int64_t kLocalGapBytes = 4 << 10, kSlowGapBytes = 16 << 10;

// A chunk, with the pieces that are in it.
struct Need : ArrayChunk {
  Need(const JoinedArray& array, const Piece* from, const Piece* to)
      : ArrayChunk(*array.parts[from->part], from->chunk, array.cache.get()),
        first(from),
        end(to) {}
  const Piece *first, *end;
};

// A piece of an uncompressed chunk, or a part of one, that waits for its bytes.
struct Fragment {
  const ChunkMap* map;
  std::size_t range;
  std::size_t first_number;  // Of its counts, and then both its strides.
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
        reads_(&counters),
        loader_(array_.cache.get(), counters, cancelled, [this](Chunk& chunk, const std::byte* at) {
          return copy_pieces(static_cast<Need&>(chunk), at);
        }) {}

  void run(std::vector<Piece> pieces) {
    look_up_files(array_, pieces);
    const auto by_chunk = [](const Piece& a, const Piece& b) {
      return std::tie(a.part, a.chunk, a.box) < std::tie(b.part, b.chunk, b.box);
    };
    if (array_.parts.size() > 1 || array_.parts[0]->chunk_count() > 1) {
      std::sort(pieces.begin(), pieces.end(), by_chunk);
    }
    needs_.reserve(std::min<std::size_t>(pieces.size(), kRoundChunks));
    for (const Piece *first = pieces.data(), *end = first + pieces.size(); first < end;) {
      const Piece* next = first;
      while (next < end && next->part == first->part && next->chunk == first->chunk) ++next;
      needs_.emplace_back(array_, first, next);
      first = next;
    }
    for (Need& need : needs_) {
      if (is_set(cancelled_)) return;
      visit(need);
    }
    read_fragments();
    loader_.finish();
  }

 private:
  void visit(Need& need) {
    const ChunkMap& map = *need.map;
    if (map.memory()) return void(copy_pieces(need, map.memory()));
    if (map.sparse()) return read_sparse(need);
    need.identify(lookup_, counters_);
    if (need.stored.kind == Kind::kUnwritten) return fill_pieces(need);
    if (map.is_read_in_place() && need.stored.kind != Kind::kFromLibrary) {
      return read_in_place(need);
    }
    const Placement at(array_, boxes_, *need.first);
    if (!reader_.is_cached(map, at)) {
      const bool is_direct =
          need.end == need.first + 1 && direct_bytes(map, at) == map.chunk_bytes();
      loader_.add({&need, false, is_direct ? boxes_.output + at.to_offset : nullptr});
    } else if (!loader_.use_if_ready(need)) {
      loader_.add({&need, true});
    }
  }

  void copy_piece(const ChunkMap& map, const std::int64_t* counts, const std::byte* from,
                  const std::int64_t* from_strides, std::int64_t to_offset,
                  const std::int64_t* to_strides, std::int64_t channel) const {
    reader_.converter(map).copy(
        {rank_, counts, from, from_strides, boxes_.output + to_offset, to_strides, channel});
  }

  void copy_piece(const ChunkMap& map, const Placement& at, const std::byte* from) const {
    copy_piece(map, at.counts.data(), from, at.from_strides.data(), at.to_offset,
               at.to_strides.data(), at.first_channel);
  }

  // Returns the number of rows, in which uses are counted.
  std::uint32_t copy_pieces(const Need& need, const std::byte* decoded) const {
    const ChunkMap& map = *need.map;
    std::uint32_t rows = 0;
    for (const Piece* piece = need.first; piece < need.end; ++piece) {
      const Placement at(array_, boxes_, *piece);
      copy_piece(map, at, decoded + at.from_offset);
      rows += static_cast<std::uint32_t>(at.counts[0]);
    }
    return rows;
  }

  void fill_pieces(const Need& need) const {
    const ChunkMap& map = *need.map;
    const auto* fill = reinterpret_cast<const std::byte*>(map.layout().fill.data());
    for (const Piece* piece = need.first; piece < need.end; ++piece) {
      Placement at(array_, boxes_, *piece);
      std::fill_n(at.from_strides.begin(), rank_, 0);
      copy_piece(map, at, fill);
    }
  }

  // Each row is made dense once, for all the pieces that have some of it.
  void read_sparse(Need& need) {
    const Layout& layout = need.map->layout();
    need.identify(lookup_, counters_);
    struct Use {
      std::int64_t row, row_of_piece;
      Piece piece;
    };
    std::vector<Use> uses;
    for (const Piece* piece = need.first; piece < need.end; ++piece) {
      const Placement at(array_, boxes_, *piece);
      for (std::int64_t i = 0; i < at.counts[0]; ++i)
        uses.push_back({at.row(layout, i), i, *piece});
    }
    std::sort(uses.begin(), uses.end(), [](const Use& a, const Use& b) { return a.row < b.row; });
    std::vector<std::int64_t> rows;
    for (const Use& use : uses) {
      if (rows.empty() || rows.back() != use.row) rows.push_back(use.row);
    }
    auto use = uses.begin();
    const auto copy_row = [&](std::size_t i, const std::byte* dense) {
      for (; use != uses.end() && use->row == rows[i]; ++use) {
        Placement at(array_, boxes_, use->piece);
        at.counts[0] = 1;
        at.to_offset += use->row_of_piece * at.to_strides[0];
        copy_piece(*need.map, at, dense + at.from_offset % layout.strides[0]);
      }
    };
    array_.sparse(need.first->part)->read(rows, counters_, cancelled_, copy_row);
  }

  // The size of a piece that is one run of bytes, and the same run in the output. Otherwise 0.
  std::size_t direct_bytes(const ChunkMap& map, const Placement& at) const {
    if (!reader_.converter(map).keeps_elements()) return 0;
    auto size_bytes = static_cast<std::int64_t>(map.layout().element.size_bytes);
    for (int axis = rank_ - 1; axis >= 0; --axis) {
      if (at.counts[axis] == 1) continue;
      if (at.from_strides[axis] != size_bytes || at.to_strides[axis] != size_bytes) return 0;
      size_bytes *= at.counts[axis];
    }
    return static_cast<std::size_t>(size_bytes);
  }

  // Chunks that are read in place.

  void read_in_place(const Need& need) {
    if (++chunks_in_round_ > kRoundChunks) read_fragments();
    // In the order of the file, so that neighbours meet in one round.
    std::vector<std::pair<std::int64_t, Piece>> by_offset;
    for (const Piece* piece = need.first; piece < need.end; ++piece) {
      by_offset.emplace_back(Placement(array_, boxes_, *piece).from_offset, *piece);
    }
    std::sort(by_offset.begin(), by_offset.end(),
              [](const auto& a, const auto& b) { return a.first < b.first; });
    for (const auto& [offset, piece] : by_offset) split(need, Placement(array_, boxes_, piece));
  }

  // Cuts a piece along its outermost axis until each part is dense and small enough to read.
  void split(const ArrayChunk& chunk, Placement at) {
    if (is_set(cancelled_)) return;
    const ChunkMap& map = *chunk.map;
    const auto& strides = at.from_strides;
    const std::uint64_t offset = chunk.stored.offset + at.from_offset;
    const std::int64_t gap_bytes = map.is_slow() ? kSlowGapBytes : kLocalGapBytes;
    const auto direct = static_cast<std::int64_t>(direct_bytes(map, at));
    if (direct >= gap_bytes) {
      reads_.add(chunk.file(), offset, direct, boxes_.output + at.to_offset, &chunk);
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
      const auto limit = static_cast<std::int64_t>(ReadBatch::round_bytes(map.is_slow()) / 2);
      if (strides[outer] - slab_span <= gap_bytes && !has_gap_inside(at, map, outer, gap_bytes)) {
        step = std::max<std::int64_t>(1, limit / strides[outer]);
      }
    }
    if (outer < 0 || step >= at.counts[outer]) {
      fragments_.push_back({&map, reads_.add(chunk.file(), offset, span, nullptr, &chunk),
                            fragment_numbers_.size(), at.to_offset, at.first_channel});
      for (const Extents* numbers : {&at.counts, &at.from_strides, &at.to_strides}) {
        fragment_numbers_.insert(fragment_numbers_.end(), numbers->begin(),
                                 numbers->begin() + rank_);
      }
      return count_fragment(map, span);
    }
    for (std::int64_t left = at.counts[outer]; left > 0; left -= step) {
      at.counts[outer] = std::min(step, left);
      split(chunk, at);
      at.from_offset += step * strides[outer];
      at.to_offset += step * at.to_strides[outer];
      if (outer == rank_ - 1) at.first_channel += step;
    }
  }

  bool has_gap_inside(const Placement& at, const ChunkMap& map, int outer,
                      std::int64_t gap_bytes) const {
    const auto& strides = at.from_strides;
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
    if (fragment_bytes_ >= ReadBatch::round_bytes(map.is_slow()) ||
        fragments_.size() >= kRoundFragments) {
      read_fragments();
    }
  }

  void read_fragments() {
    if (std::exchange(chunks_in_round_, 0) == 0 && fragment_bytes_ == 0) return;
    reads_.then([this] {
      for (const Fragment& fragment : fragments_) {
        const std::int64_t* numbers = &fragment_numbers_[fragment.first_number];
        copy_piece(*fragment.map, numbers, reads_.bytes(fragment.range).data, numbers + rank_,
                   fragment.to_offset, numbers + 2 * rank_, fragment.first_channel);
      }
    });
    reads_.flush();
    fragments_.clear();
    fragment_numbers_.clear();
    fragment_bytes_ = 0;
  }

  const BoxReader& reader_;
  const JoinedArray& array_;
  const Boxes& boxes_;
  const int rank_;
  Counters& counters_;
  const std::atomic<bool>* cancelled_;

  Lookup lookup_;
  std::vector<Need> needs_;
  ReadBatch reads_;
  ChunkLoader loader_;
  std::vector<Fragment> fragments_;
  std::vector<std::int64_t> fragment_numbers_;
  std::size_t fragment_bytes_ = 0, chunks_in_round_ = 0;
};

}  // namespace

void gather(const BoxReader& reader, const Boxes& boxes, Counters& counters,
            const std::atomic<bool>* cancelled) {
  Gather(reader, boxes, counters, cancelled).run(cut_into_pieces(reader.array(), boxes));
}

}  // namespace fastloader::read
