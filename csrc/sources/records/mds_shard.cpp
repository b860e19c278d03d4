#include "sources/records/mds_shard.h"

#include <algorithm>

namespace fastloader::read {

using std::to_string;

MdsShard::MdsShard(ShardFile file, std::uint32_t records, std::uint32_t raw_bytes,
                   std::optional<Codec> codec, std::uint64_t stored_bytes)
    : Shard(std::move(file)),
      records_(records),
      raw_bytes_(raw_bytes),
      codec_(codec),
      stored_bytes_(stored_bytes) {
  if (table_bytes() > raw_bytes_) throw std::invalid_argument("more records than the shard holds");
}

std::optional<Unit> MdsShard::unit(std::size_t) const {
  if (codec_) return Unit{{0, stored_bytes_}, raw_bytes_, true};
  // A table that comes as fast as one of its entries saves a round trip for each later batch.
  constexpr std::uint64_t kQuickBytes = 256 << 10;
  if (file().storage->is_slow() && table_bytes() <= kQuickBytes)
    return Unit{{0, table_bytes()}, table_bytes(), false};
  return std::nullopt;
}

std::optional<Unit> MdsShard::bulk_unit(std::size_t) const {
  if (codec_ || !file().storage->is_slow()) return std::nullopt;
  return Unit{{0, raw_bytes_}, raw_bytes_, true};
}

void MdsShard::decode(std::size_t, const Unit& unit, ByteView stored, std::byte* output) const {
  decode_exactly(codec_, stored, output, unit.size_bytes);
  check_count(output);
}

void MdsShard::place(Record& record, std::int64_t number, const OpenFile& file, const Unit& unit,
                     const std::byte* decoded) const {
  const Span span = span_of(number, decoded + 4 * (number + 1));
  if (unit.has_records) return record.place_in_memory({decoded + span.offset, span.size});
  record.place_in_file(file, span);
}

void MdsShard::place(Record& record, std::int64_t number, const OpenFile& file,
                     ReadBatch& reads) const {
  std::byte* bytes = reads.scratch(12);
  const bool must_count = counted_.load(std::memory_order_relaxed) != file.file.version;
  if (must_count) file.read(reads, 0, 4, bytes + 8);
  file.read(reads, 4 * (number + 1), 8, bytes);
  reads.then([=, &record] {
    naming_file(*file.file.name, [&] {
      if (must_count) check_count(bytes + 8);
      counted_.store(file.file.version, std::memory_order_relaxed);
      record.place_in_file(file, span_of(number, bytes));
    });
  });
}

std::optional<std::vector<Place>> MdsShard::fields(Record& record, std::int64_t) const {
  const auto& sizes = file().schema->stored_sizes;
  std::uint64_t offset = 4 * static_cast<std::uint64_t>(std::count(sizes.begin(), sizes.end(), 0u));
  if (offset > record.size()) throw damage("it is too short for the sizes of its columns");
  const std::byte* next_size = record.peek({0, offset});
  if (!next_size) return std::nullopt;
  std::vector<Place> spans;
  spans.reserve(sizes.size());
  for (std::uint64_t size : sizes) {
    if (size == 0) size = load_little<std::uint32_t>(std::exchange(next_size, next_size + 4));
    spans.push_back({{offset, size}});
    offset += size;
  }
  if (offset != record.size()) {
    throw damage("its columns add up to " + to_string(offset) + " bytes, but it has " +
                 to_string(record.size()));
  }
  return spans;
}

void MdsShard::check_count(const std::byte* header) const {
  if (const auto count = load_little<std::uint32_t>(header); count != records_) {
    throw damage("it claims " + to_string(count) + " records, but its index.json says " +
                 to_string(records_));
  }
}

Span MdsShard::span_of(std::int64_t number, const std::byte* offsets) const {
  const auto begin = load_little<std::uint32_t>(offsets);
  const auto end = load_little<std::uint32_t>(offsets + 4);
  if (begin < table_bytes() || begin > end || end > raw_bytes_) {
    throw damage("record " + to_string(number) + " is said to span bytes " + to_string(begin) +
                 " to " + to_string(end) + " of " + to_string(raw_bytes_));
  }
  return {begin, end - begin};
}

}  // namespace fastloader::read
