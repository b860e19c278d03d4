#include "sources/records/columns.h"

#include <algorithm>

#include "os/compiler.h"
#include "sources/records/pickled_array.h"

namespace fastloader::read {
namespace {

using std::to_string;

std::string describe(const Column& column) {
  return column.name.empty() ? "it" : "column '" + column.name + "'";
}

Value bare_array(const Column& column, Span span) {
  Value value{Form::kArray, span, column.dtype, column.shape};
  const auto free_axis = std::find(value.shape.begin(), value.shape.end(), -1);
  const bool is_free = free_axis != value.shape.end();
  if (is_free) *free_axis = 1;
  const std::uint64_t unit_bytes = array_bytes(value.shape, column.item_bytes).value_or(0);
  if (is_free ? unit_bytes == 0 || span.size % unit_bytes != 0 : span.size != unit_bytes) {
    throw mismatch(describe(column) + " has " + to_string(span.size) +
                   " bytes, but the dtype and shape need " + (is_free ? "a multiple of " : "") +
                   to_string(unit_bytes));
  }
  if (is_free) *free_axis = static_cast<std::int64_t>(span.size / unit_bytes);
  return value;
}

std::optional<Value> headed_array(const Column& column, Span span, Record& record) {
  constexpr std::uint64_t kLongestHeader = 2 + 63 * 8;
  const std::uint64_t available = std::min(span.size, kLongestHeader);
  std::uint64_t used = 0, item_bytes = column.item_bytes;
  const auto take = [&](std::uint64_t size_bytes) {
    if (size_bytes > available - used) throw damage(describe(column) + " ends in its header");
    return record.peek({span.offset + std::exchange(used, used + size_bytes), size_bytes});
  };
  Value value{Form::kArray, {}, column.dtype, {}};
  if (column.encoding == Encoding::kTaggedArray) {
    const std::byte* tag = take(1);
    if (!tag) return std::nullopt;
    // The number of bits, plus 0 for unsigned, 1 for signed and 2 for floating point.
    const auto code = static_cast<unsigned>(*tag), kind = code % 8;
    item_bytes = code / 8;
    const bool is_size = item_bytes == 1 || item_bytes == 2 || item_bytes == 4 || item_bytes == 8;
    if (!is_size || kind > 2 || code == 10)
      throw damage(describe(column) + " has the unknown type code " + to_string(code));
    value.dtype = {item_bytes == 1 ? '|' : '<', "uif"[kind], static_cast<char>('0' + item_bytes)};
  }
  const std::byte* tag = take(1);
  if (!tag) return std::nullopt;
  const unsigned rank = static_cast<unsigned>(*tag) / 4;
  const unsigned extent_bytes = 1u << static_cast<unsigned>(*tag) % 4;
  const std::byte* extents = take(rank * extent_bytes);
  if (!extents) return std::nullopt;
  for (unsigned axis = 0; axis < rank; ++axis) {
    std::byte wide[8] = {};
    std::memcpy(wide, extents + axis * extent_bytes, extent_bytes);
    value.shape.push_back(static_cast<std::int64_t>(load_little<std::uint64_t>(wide)));
  }
  value.span = {span.offset + used, span.size - used};
  if (array_bytes(value.shape, item_bytes) != value.span.size) {
    throw damage("the shape of " + describe(column) + " does not fit its " +
                 to_string(value.span.size) + " bytes");
  }
  return value;
}

std::optional<Value> find_value(const Column& column, Place place, Record& record) {
  const Span span = place.span;
  if (place.kept) return Value{Form::kBytes, span, {}, {}, {}, false, place.kept};
  switch (column.encoding) {
    case Encoding::kBareArray:
      return bare_array(column, span);
    case Encoding::kShapedArray:
    case Encoding::kTaggedArray:
      return headed_array(column, span, record);
    case Encoding::kPickle:
      return find_pickled_array(record, span);
    default:
      return Value{Form::kBytes, span, {}, {}};
  }
}

void cut_windows(const Schema& schema, Sample& sample) {
  std::int64_t longest = 0;
  for (const Column& column : schema.columns) longest = std::max(longest, column.window);
  const Column* first = nullptr;
  for (std::size_t i = 0; i < schema.columns.size(); ++i) {
    const Column& column = schema.columns[i];
    Value& value = sample.values[i];
    if (column.window == 0 || !value.is_plain_array() || value.shape.empty()) continue;
    const std::int64_t steps = value.shape[0];
    if (first && steps != sample.steps) {
      throw mismatch("the windowed columns differ in length: " + describe(*first) + " has " +
                     to_string(sample.steps) + " steps and " + describe(column) + " has " +
                     to_string(steps) + ". Name those to window with random_window={column: n}");
    }
    if (steps < longest) {
      throw mismatch(describe(column) + " has " + to_string(steps) +
                     " steps, so it is shorter than the random_window of " + to_string(longest));
    }
    if (!first) first = &column;
    sample.steps = steps;
    const std::uint64_t start = sample.draw % static_cast<std::uint64_t>(steps - longest + 1);
    const std::uint64_t row_bytes = value.span.size / static_cast<std::uint64_t>(steps);
    value.span = {value.span.offset + start * row_bytes, column.window * row_bytes};
    value.shape[0] = column.window;
  }
}

}  // namespace

std::optional<std::uint64_t> array_bytes(const std::vector<std::int64_t>& shape,
                                         std::uint64_t item_bytes) {
  // Like NumPy, refuse a shape whose other extents overflow even if one is zero.
  auto size_bytes = static_cast<std::int64_t>(item_bytes);
  bool is_empty = false;
  for (const std::int64_t extent : shape) {
    is_empty |= extent == 0;
    if (extent < 0 || (extent > 0 && os::product_overflows(size_bytes, extent, &size_bytes)))
      return std::nullopt;
  }
  return is_empty ? 0 : size_bytes;
}

bool Schema::takes_whole_records() const {
  const auto has_window = [](const Column& column) { return column.window > 0; };
  return columns.size() >= stored_sizes.size() &&
         std::none_of(columns.begin(), columns.end(), has_window);
}

std::optional<Sample> find_values(const Schema& schema, Record& record,
                                  const std::vector<Place>& fields, std::uint64_t draw) {
  Sample sample{{}, draw};
  sample.values.reserve(schema.columns.size());
  for (const Column& column : schema.columns) {
    // Going on after a miss collects those of the other columns for the same round trip.
    if (auto value = find_value(column, fields.at(column.position), record))
      sample.values.push_back(std::move(*value));
  }
  if (sample.values.size() < schema.columns.size()) return std::nullopt;
  cut_windows(schema, sample);
  return sample;
}

}  // namespace fastloader::read
