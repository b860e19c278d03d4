// Finds the values of a record, and the window of each, without reading the values themselves.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sources/records/record.h"

namespace fastloader::read {

enum class Encoding : std::uint8_t {
  kBytes,        // Python decodes it.
  kBareArray,    // Only elements: the column knows their type and shape.
  kShapedArray,  // MDS's "ndarray:dtype": the shape, then the elements.
  kTaggedArray,  // MDS's "ndarray": the type too.
  kPickle,
};

struct Column {
  std::string name;
  std::size_t position = 0;  // Among the stored columns.
  Encoding encoding = Encoding::kBytes;
  std::string dtype;  // As numpy.dtype.str spells it.
  std::uint64_t item_bytes = 1;
  std::vector<std::int64_t> shape;  // One extent may be -1.
  std::int64_t window = 0;          // Rows along axis 0; zero for all.
};

struct Schema {
  // The size of each stored column, or zero where each record gives it. Empty for a format
  // whose record is one value.
  std::vector<std::uint32_t> stored_sizes;
  std::vector<Column> columns;  // Those that are read.

  bool takes_whole_records() const;
};

enum class Form : std::uint8_t {
  kBytes,
  kArray,
  kLatin1Array,  // Pickle protocol 2 stores bytes as text.
};

// Of a stored field.
struct Place {
  Span span;                        // In its record.
  const std::byte* kept = nullptr;  // If set, its bytes are here and not in the record.
};

struct Value {
  Form form = Form::kBytes;
  Span span;
  std::string dtype;  // For a pickle left as bytes: why it is not a plain array.
  std::vector<std::int64_t> shape;
  // What unpickling would do to it. With no `axes` it is not transposed.
  std::vector<std::int64_t> axes = {};
  bool to_native_order = false;
  const std::byte* kept = nullptr;  // See Place.

  // Whether its rows are ranges of bytes. Python cuts the windows of other values.
  bool is_plain_array() const { return form == Form::kArray && axes.empty(); }
};

struct Sample {
  std::vector<Value> values;
  // The window starts at draw % (steps - longest window + 1). `steps` is -1 if none was cut.
  std::uint64_t draw = 0;
  std::int64_t steps = -1;
};

// Empty if the record has misses. Throws damage(), and mismatch() for a record that does
// not fit the user's arguments.
std::optional<Sample> find_values(const Schema& schema, Record& record,
                                  const std::vector<Place>& fields, std::uint64_t draw);

// Empty on overflow.
std::optional<std::uint64_t> array_bytes(const std::vector<std::int64_t>& shape,
                                         std::uint64_t item_bytes);

}  // namespace fastloader::read
