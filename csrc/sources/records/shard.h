// One file of records. Its records fall into groups, which are what a format stores together.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "cache/chunk_loader.h"
#include "sources/records/columns.h"
#include "sources/records/record.h"

namespace fastloader::read {

struct ShardFile {
  std::shared_ptr<Storage> storage;
  std::string name;
  // The file that describes this one, perhaps itself, and its version when that was read.
  std::string index_name;
  Version index_version = kAbsent;
  std::shared_ptr<const Schema> schema;
};

// What is decoded of a group before its records can be found.
struct Unit {
  Span stored;
  std::size_t size_bytes = 0;
  bool has_records = true;  // Otherwise it only tells where in the file they are.
};

// Immutable, so threads may share one. Methods throw damage().
class Shard {
 public:
  explicit Shard(ShardFile file) : file_(std::move(file)) {}
  virtual ~Shard() = default;

  const ShardFile& file() const { return file_; }
  virtual bool is_framed() const { return false; }

  virtual std::size_t group_count() const { return 1; }
  // Takes group_count() too, and then gives the number of records.
  virtual std::int64_t first_record(std::size_t group) const = 0;
  virtual std::size_t group_of(std::int64_t /*record*/) const { return 0; }
  std::int64_t record_count() const { return first_record(group_count()); }

  // Empty if the group's records are read from the file as they are.
  virtual std::optional<Unit> unit(std::size_t group) const = 0;
  // A unit that need not be read, but saves requests when all of the group's records will be.
  virtual std::optional<Unit> bulk_unit(std::size_t /*group*/) const { return std::nullopt; }
  virtual void decode(std::size_t group, const Unit& unit, ByteView stored,
                      std::byte* output) const = 0;

  // Places a record from its group's decoded unit.
  virtual void place(Record& record, std::int64_t number, const OpenFile& file, const Unit& unit,
                     const std::byte* decoded) const = 0;
  // Places a record that has no unit, now or in the next flush.
  virtual void place(Record& record, std::int64_t number, const OpenFile& file,
                     ReadBatch& reads) const = 0;
  // Where each stored field lies in a placed record. Empty if the record has misses.
  virtual std::optional<std::vector<Place>> fields(Record& record, std::int64_t /*number*/) const {
    return std::vector<Place>{{{0, record.size()}}};
  }

 private:
  ShardFile file_;
};

// The shards' files as they are now. A slow storage is asked about all of them at once.
std::vector<OpenFile> open_all(const std::vector<const Shard*>& shards);

// A group's unit, as the cache sees it.
class UnitChunk : public Chunk {
 public:
  UnitChunk(std::shared_ptr<const Shard> of, OpenFile in, std::size_t number)
      : shard(std::move(of)), file(in), group(number) {}

  std::string describe() const override { return in_quotes(shard->file().name); }
  CacheKey key() const override;
  std::size_t size_bytes() const override { return unit.size_bytes; }
  bool is_slow() const override { return file.file.storage->is_slow(); }
  void request(ReadBatch& reads, Counters&) override;
  void decode(const ReadBatch&, std::byte* into, Counters& counters) override;

  std::shared_ptr<const Shard> shard;
  OpenFile file;
  std::size_t group;
  Unit unit;

 private:
  std::byte* stored_ = nullptr;
};

}  // namespace fastloader::read
