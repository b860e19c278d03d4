#include "sources/records/table_shard.h"

#include <algorithm>

namespace fastloader::read {
namespace {

constexpr std::uint64_t kStretchBytes = 16 << 20;

Span covering(Span a, Span b) {
  if (a.size == 0 || b.size == 0) return a.size ? a : b;
  const std::uint64_t offset = std::min(a.offset, b.offset);
  return {offset, std::max(a.end(), b.end()) - offset};
}

}  // namespace

TableShard::TableShard(ShardFile file, FieldTable table, std::uint64_t raw_bytes,
                       std::optional<Codec> codec, std::uint64_t stored_bytes)
    : Shard(std::move(file)),
      table_(std::move(table)),
      raw_bytes_(raw_bytes),
      stored_bytes_(stored_bytes),
      codec_(codec),
      stretches_(1) {
  if (table_.fields != this->file().schema->stored_sizes.size()) {
    throw std::invalid_argument("the table does not match the columns");
  }
  const auto records = static_cast<std::int64_t>(table_.records);
  const bool has_stretches = !codec_ && this->file().storage->is_slow();
  for (std::int64_t number = 0; has_stretches && number < records; ++number) {
    if (stretches_.back().size >= kStretchBytes) {
      firsts_.push_back(number);
      stretches_.emplace_back();
    }
    stretches_.back() = covering(stretches_.back(), extent(number));
  }
  firsts_.push_back(records);
}

std::size_t TableShard::group_of(std::int64_t record) const {
  return std::upper_bound(firsts_.begin(), firsts_.end(), record) - firsts_.begin() - 1;
}

std::optional<Unit> TableShard::unit(std::size_t) const {
  if (!codec_) return std::nullopt;
  return Unit{{0, stored_bytes_}, raw_bytes_, true};
}

std::optional<Unit> TableShard::bulk_unit(std::size_t group) const {
  const Span stretch = stretches_[group];
  if (stretch.size == 0 || stretch.size > kMaxChunkBytes) return std::nullopt;
  return Unit{stretch, stretch.size, true};
}

Span TableShard::extent(std::int64_t number) const {
  Span all;
  for (const Column& column : file().schema->columns) {
    const Span span = table_.spans[number * table_.fields + column.position];
    const bool is_text = span.offset & FieldTable::kInText;
    const std::uint64_t offset = span.offset & ~FieldTable::kInText;
    const std::uint64_t limit = is_text ? table_.text.size : raw_bytes_;
    if (offset > limit || span.size > limit - offset) throw damage("a field lies outside it");
    if (!is_text) all = covering(all, span);
  }
  return all.size ? all : Span{};
}

void TableShard::place(Record& record, std::int64_t number, const OpenFile&, const Unit& unit,
                       const std::byte* decoded) const {
  const Span span = extent(number);
  record.place_in_memory({decoded + (span.size ? span.offset - unit.stored.offset : 0), span.size});
}

std::optional<std::vector<Place>> TableShard::fields(Record&, std::int64_t number) const {
  const std::uint64_t start = extent(number).offset;
  std::vector<Place> places(table_.fields);
  for (const Column& column : file().schema->columns) {
    const auto [offset, size] = table_.spans[number * table_.fields + column.position];
    if (size == 0) continue;
    places[column.position] =
        offset & FieldTable::kInText
            ? Place{{0, size}, table_.text.data + (offset & ~FieldTable::kInText)}
            : Place{{offset - start, size}};
  }
  return places;
}

}  // namespace fastloader::read
