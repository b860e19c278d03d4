// One file of records. Its records fall into groups, which are what a format stores together.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "records/columns.h"
#include "records/decompressor.h"
#include "records/record.h"

namespace fastloader::records {

struct ShardFile {
  std::shared_ptr<read::Storage> storage;
  std::string name;
  // The file that describes this one, perhaps itself, and its version when that was read.
  std::string index_name;
  read::Version index_version = read::kAbsent;
  std::shared_ptr<const Schema> schema;
  std::shared_ptr<const Decompressor> decompressor;
};

// What is decoded of a group before its records can be found.
struct Unit {
  Span stored;
  std::size_t size_bytes = 0;
  bool has_records = true;  // Otherwise it only tells where in the file they are.
};

// Immutable, so threads may share one. Methods throw Damage.
class Shard {
 public:
  explicit Shard(ShardFile file) : file_(std::move(file)) {}
  virtual ~Shard() = default;

  const ShardFile& file() const { return file_; }
  virtual OpenFile open(read::Version version) const {
    return {file_.storage.get(), &file_.name, version, false};
  }

  virtual std::size_t group_count() const { return 1; }
  // Takes group_count() too, and then gives the number of records.
  virtual std::int64_t first_record(std::size_t group) const = 0;
  virtual std::size_t group_of(std::int64_t /*record*/) const { return 0; }
  std::int64_t record_count() const { return first_record(group_count()); }

  // Empty if the group's records are read from the file as they are.
  virtual std::optional<Unit> unit(std::size_t group) const = 0;
  // A unit that need not be read, but saves requests when all of the group's records will be.
  virtual std::optional<Unit> bulk_unit(std::size_t /*group*/) const { return std::nullopt; }
  virtual void decode(std::size_t group, const Unit& unit, read::ByteView stored,
                      std::byte* output) const = 0;

  // Places a record from its group's decoded unit.
  virtual void place(Record& record, std::int64_t number, const OpenFile& file, const Unit& unit,
                     const std::byte* decoded) const = 0;
  // Places a record that has no unit, now or in the next flush.
  virtual void place(Record& record, std::int64_t number, const OpenFile& file,
                     Gather& gather) const = 0;

 private:
  ShardFile file_;
};

// Runs `work`, and adds the file, and the record unless that is negative, to what it throws.
template <class Work>
auto naming_file(const std::string& name, Work&& work, std::int64_t record = -1) {
  const auto message = [&](const std::exception& cause) {
    const std::string part = record < 0 ? "" : "record " + std::to_string(record) + " of ";
    return "Cannot read " + part + "'" + name + "': " + cause.what() + ".";
  };
  try {
    return work();
  } catch (const Damage& damage) {
    throw read::ReadError(message(damage) + " The file is damaged: copy or write it again.");
  } catch (const std::invalid_argument& mismatch) {
    throw std::invalid_argument(message(mismatch));
  }
}

}  // namespace fastloader::records
