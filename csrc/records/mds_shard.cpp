#include "records/mds_shard.h"

namespace fastloader::records {

using read::load_little;
using std::to_string;

MdsShard::MdsShard(ShardFile file, std::uint32_t records, std::uint32_t raw_bytes,
                   std::string codec, std::uint64_t stored_bytes)
    : Shard(std::move(file)),
      records_(records),
      raw_bytes_(raw_bytes),
      codec_(std::move(codec)),
      stored_bytes_(stored_bytes) {
  if (table_bytes() > raw_bytes_) throw std::invalid_argument("more records than the shard holds");
}

std::optional<Unit> MdsShard::unit(std::size_t) const {
  if (!codec_.empty()) return Unit{{0, stored_bytes_}, raw_bytes_, true};
  // A table that comes as fast as one of its entries saves a round trip for each later batch.
  constexpr std::uint64_t kQuickBytes = 256 << 10;
  if (file().storage->is_slow() && table_bytes() <= kQuickBytes)
    return Unit{{0, table_bytes()}, table_bytes(), false};
  return std::nullopt;
}

std::optional<Unit> MdsShard::bulk_unit(std::size_t) const {
  if (!codec_.empty() || !file().storage->is_slow()) return std::nullopt;
  return Unit{{0, raw_bytes_}, raw_bytes_, true};
}

void MdsShard::decode(std::size_t, const Unit& unit, read::ByteView stored,
                      std::byte* output) const {
  if (codec_.empty()) {
    std::memcpy(output, stored.data, unit.size_bytes);
  } else {
    file().decompressor->decompress(codec_, stored, output, unit.size_bytes);
  }
  check_count(output);
}

void MdsShard::place(Record& record, std::int64_t number, const OpenFile& file, const Unit& unit,
                     const std::byte* decoded) const {
  const Span span = span_of(number, decoded + 4 * (number + 1));
  if (unit.has_records) return record.place_in_memory({decoded + span.offset, span.size});
  record.place_in_file(file, span);
}

void MdsShard::place(Record& record, std::int64_t number, const OpenFile& file,
                     Gather& gather) const {
  std::byte* bytes = gather.scratch(12);
  const bool must_count = counted_.load(std::memory_order_relaxed) != file.version;
  if (must_count) gather.add(file, 0, 4, bytes + 8);
  gather.add(file, 4 * (number + 1), 8, bytes);
  gather.then([=, &record] {
    naming_file(*file.name, [&] {
      if (must_count) check_count(bytes + 8);
      counted_.store(file.version, std::memory_order_relaxed);
      record.place_in_file(file, span_of(number, bytes));
    });
  });
}

void MdsShard::check_count(const std::byte* header) const {
  if (const auto count = load_little<std::uint32_t>(header); count != records_) {
    throw Damage("it claims " + to_string(count) + " records, but its index.json says " +
                 to_string(records_));
  }
}

Span MdsShard::span_of(std::int64_t number, const std::byte* offsets) const {
  const auto begin = load_little<std::uint32_t>(offsets);
  const auto end = load_little<std::uint32_t>(offsets + 4);
  if (begin < table_bytes() || begin > end || end > raw_bytes_) {
    throw Damage("record " + to_string(number) + " is said to span bytes " + to_string(begin) +
                 " to " + to_string(end) + " of " + to_string(raw_bytes_));
  }
  return {begin, end - begin};
}

}  // namespace fastloader::records
