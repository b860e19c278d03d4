// A shard whose fields have been listed beforehand, by a format that Python indexes.
#pragma once

#include "codecs/codecs.h"
#include "sources/records/shard.h"

namespace fastloader::read {

// Nothing in it is trusted.
struct FieldTable {
  // In an offset: the field is in `text`, and not in the file.
  static constexpr std::uint64_t kInText = std::uint64_t{1} << 63;

  const Span* spans;  // For each record, one for each stored field. In the decoded file.
  std::size_t records, fields;
  ByteView text;
  std::shared_ptr<void> owner;
};

class TableShard : public Shard {
 public:
  // With a `codec`, the file is compressed as a whole.
  TableShard(ShardFile file, FieldTable table, std::uint64_t raw_bytes, std::optional<Codec> codec,
             std::uint64_t stored_bytes);

  std::size_t group_count() const override { return stretches_.size(); }
  std::int64_t first_record(std::size_t group) const override { return firsts_[group]; }
  std::size_t group_of(std::int64_t record) const override;
  std::optional<Unit> unit(std::size_t group) const override;
  std::optional<Unit> bulk_unit(std::size_t group) const override;
  void decode(std::size_t, const Unit& unit, ByteView stored, std::byte* output) const override {
    decode_exactly(codec_, stored, output, unit.size_bytes);
  }
  void place(Record& record, std::int64_t number, const OpenFile& file, const Unit& unit,
             const std::byte* decoded) const override;
  void place(Record& record, std::int64_t number, const OpenFile& file, ReadBatch&) const override {
    record.place_in_file(file, extent(number));
  }
  std::optional<std::vector<Place>> fields(Record& record, std::int64_t number) const override;

 private:
  // The bytes of the file that hold the chosen columns of a record.
  Span extent(std::int64_t number) const;

  FieldTable table_;
  std::uint64_t raw_bytes_, stored_bytes_;
  std::optional<Codec> codec_;
  // Far away, a stretch of records is a group, so that it can be one download.
  std::vector<std::int64_t> firsts_{0};
  std::vector<Span> stretches_;
};

}  // namespace fastloader::read
