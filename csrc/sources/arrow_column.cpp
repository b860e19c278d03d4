#include "sources/arrow_column.h"

#include <cstdlib>
#include <string_view>

#include "os/compiler.h"

namespace fastloader::tables {
namespace {

const std::uint8_t* buffer_of(const ArrowArray& array, int number) {
  return number < array.n_buffers ? static_cast<const std::uint8_t*>(array.buffers[number])
                                  : nullptr;
}

}  // namespace

std::optional<ArrowColumn> ArrowColumn::open(const ArrowSchema& schema, const ArrowArray& array) {
  ArrowColumn column;
  column.validity_ = array.null_count ? buffer_of(array, 0) : nullptr;
  column.first_row_ = array.offset;
  column.row_count_ = array.length;
  const ArrowSchema* type = &schema;
  for (const ArrowArray* part = &array;; type = type->children[0], part = part->children[0]) {
    if (type->dictionary || (part != &array && part->null_count)) return std::nullopt;
    const std::string_view format = type->format;
    const std::uint8_t* const data = buffer_of(*part, 1);
    const bool is_fixed = format.substr(0, 3) == "+w:";
    if (!data && part->length && !is_fixed) return std::nullopt;
    if (format.size() == 1 && std::string_view("bcCsSiIlLfg").find(format[0]) != format.npos) {
      column.number_ = static_cast<Number>(format[0]);
      column.values_ = data;
      column.first_value_ = part->offset;
      return column;
    }
    Level level{is_fixed ? nullptr : data, format == "U" || format == "+L", 0, part->offset, 0};
    if (format == "u" || format == "U") {
      column.is_text_ = true;
      column.values_ = buffer_of(*part, 2);
      level.item_count = part->length && column.values_ ? level.offset(part->length) : 0;
      column.levels_.push_back(level);
      return column;
    }
    if (!(is_fixed || format == "+l" || format == "+L") || part->n_children != 1) {
      return std::nullopt;
    }
    level.fixed_length = is_fixed ? std::atoll(type->format + 3) : 0;
    level.item_count = part->children[0]->length;
    column.levels_.push_back(level);
  }
}

std::int64_t ArrowColumn::Level::offset(std::int64_t list) const {
  if (!offsets) return (first + list) * fixed_length;
  return is_wide ? element_at<std::int64_t>(offsets, first + list)
                 : element_at<std::int32_t>(offsets, first + list);
}

bool ArrowColumn::has_value(std::int64_t row) const {
  return row >= 0 && row < row_count_ &&
         (!validity_ || element_at<bool>(validity_, first_row_ + row));
}

std::optional<Span> ArrowColumn::inside(std::size_t level, Span lists) const {
  if (lists.begin == lists.end) return Span{0, 0};  // An empty array need have no offsets at all.
  const Span items{levels_[level].offset(lists.begin), levels_[level].offset(lists.end)};
  if (items.begin < 0 || items.begin > items.end || items.end > levels_[level].item_count) {
    return std::nullopt;
  }
  return items;
}

bool ArrowColumn::append_to(Cells& cells, std::int64_t row) const {
  const bool is_first = cells.rows.empty();
  if (is_first) {
    cells.number = number_;
    cells.shape.emplace(depth(), 0);
  }
  if (is_text_ || !has_value(row) || cells.number != number_) return false;
  if (cells.shape && cells.shape->size() != depth()) return false;
  Span span{row, row + 1};
  for (std::size_t level = 0; level < depth(); ++level) {
    for (std::int64_t list = span.begin; list < span.end; ++list) {
      const auto items = inside(level, {list, list + 1});
      if (!items) return false;
      if (!cells.shape) continue;
      std::int64_t& length = (*cells.shape)[level];
      if (is_first && list == span.begin) length = items->end - items->begin;
      if (length != items->end - items->begin) cells.shape.reset();
    }
    const auto items = inside(level, span);
    if (!items) return false;
    span = *items;
  }
  const Cell& added = cells.rows.emplace_back(cell(span));
  // Shuffled rows lie far apart, so all of them are asked for before the first is copied.
  const auto bytes = with_type(number_, [](auto zero) { return sizeof zero; });
  if (added.length && number_ != Number::kBool) os::prefetch(added.buffer + added.first * bytes);
  return cells.shape || depth() == 1;
}

}  // namespace fastloader::tables
