// An ArrayRecord file: a Riegeli chunk for each group, a footer chunk that lists them, and in the
// last block a postscript chunk that points to the footer.
#pragma once

#include <vector>

#include "sources/records/riegeli.h"
#include "sources/records/shard.h"

namespace fastloader::read {

struct ArrayRecordIndex {
  struct Chunk {
    std::uint64_t position, first_record, decoded_bytes;
  };
  std::vector<Chunk> chunks;  // And one more, which marks the end.
  bool is_compressed = false;
};

// Every number of the result has been checked against the size of the file.
ArrayRecordIndex read_array_record_index(Storage& storage, const std::string& name, Version version,
                                         std::uint64_t file_bytes);

class ArrayRecordShard : public Shard {
 public:
  ArrayRecordShard(ShardFile file, std::shared_ptr<const ArrayRecordIndex> index)
      : Shard(std::move(file)), index_(std::move(index)), chunks_(index_->chunks) {}

  bool is_framed() const override { return true; }
  std::size_t group_count() const override { return chunks_.size() - 1; }
  std::int64_t first_record(std::size_t group) const override {
    return static_cast<std::int64_t>(chunks_[group].first_record);
  }
  std::size_t group_of(std::int64_t record) const override;
  std::optional<Unit> unit(std::size_t group) const override;
  void decode(std::size_t group, const Unit& unit, ByteView stored,
              std::byte* output) const override;
  void place(Record& record, std::int64_t number, const OpenFile& file, const Unit& unit,
             const std::byte* decoded) const override;
  void place(Record& record, std::int64_t number, const OpenFile& file,
             ReadBatch& reads) const override;

 private:
  std::uint64_t records_in(std::size_t group) const {
    return chunks_[group + 1].first_record - chunks_[group].first_record;
  }
  riegeli::Header checked_header(std::size_t group, riegeli::Cursor& chunk) const;
  // Of an uncompressed chunk. Leaves `chunk` at the first record.
  ByteView plain_sizes(const riegeli::Header& header, riegeli::Cursor& chunk) const;

  std::shared_ptr<const ArrayRecordIndex> index_;
  const std::vector<ArrayRecordIndex::Chunk>& chunks_;
};

}  // namespace fastloader::read
