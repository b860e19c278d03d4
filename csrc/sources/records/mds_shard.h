// An MDS shard: the number of records, where each starts and the last ends, a copy of the
// writer's settings, then the records. All numbers have 32 bits. It may be compressed as a whole.
#pragma once

#include <atomic>

#include "codecs/codecs.h"
#include "sources/records/shard.h"

namespace fastloader::read {

class MdsShard : public Shard {
 public:
  // `codec` is empty for a shard that is stored as it is.
  MdsShard(ShardFile file, std::uint32_t records, std::uint32_t raw_bytes,
           std::optional<Codec> codec, std::uint64_t stored_bytes);

  std::int64_t first_record(std::size_t group) const override { return group == 0 ? 0 : records_; }
  std::optional<Unit> unit(std::size_t group) const override;
  std::optional<Unit> bulk_unit(std::size_t group) const override;
  void decode(std::size_t group, const Unit& unit, ByteView stored,
              std::byte* output) const override;
  void place(Record& record, std::int64_t number, const OpenFile& file, const Unit& unit,
             const std::byte* decoded) const override;
  void place(Record& record, std::int64_t number, const OpenFile& file,
             ReadBatch& reads) const override;
  std::optional<std::vector<Place>> fields(Record& record, std::int64_t) const override;

 private:
  std::uint64_t table_bytes() const { return 4 * (std::uint64_t{records_} + 2); }
  void check_count(const std::byte* header) const;
  Span span_of(std::int64_t number, const std::byte* offsets) const;

  std::uint32_t records_, raw_bytes_;
  std::optional<Codec> codec_;
  std::uint64_t stored_bytes_;
  mutable std::atomic<Version> counted_{kAbsent};  // Only saves a repeated check.
};

}  // namespace fastloader::read
