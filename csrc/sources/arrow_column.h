// Finds rows in the buffers of an Arrow array: numbers or strings, inside any number of lists.
//
// The C data interface does not give the sizes of buffers. So the array must have passed Arrow's
// quick validation, which compares each size with a length, and a string's last offset with its
// bytes. That leaves the offsets in between, and each of those is checked here when it is read.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/cells.h"

namespace fastloader::tables {

// These two are laid out as Arrow's C data interface says.
struct ArrowSchema {
  const char *format, *name, *metadata;
  std::int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  std::int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray **children, *dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

struct Span {
  std::int64_t begin, end;
};

// It keeps only pointers to the array's buffers, which must outlive it.
class ArrowColumn {
 public:
  // Is empty for any other type, and for an array with a null inside a list.
  static std::optional<ArrowColumn> open(const ArrowSchema& schema, const ArrowArray& array);

  Number number() const { return number_; }
  bool is_text() const { return is_text_; }
  std::size_t depth() const { return levels_.size(); }  // A string counts as a list of bytes.
  bool has_value(std::int64_t row) const;

  // What some lists of one level hold, as items of the next. Is empty if an offset is damaged.
  std::optional<Span> inside(std::size_t level, Span lists) const;
  Cell cell(Span elements) const {
    return {values_, first_value_ + elements.begin, elements.end - elements.begin};
  }

  // Returns false for a null or a damaged row, and for lists of lists that differ in shape.
  [[nodiscard]] bool append_to(Cells& cells, std::int64_t row) const;

 private:
  struct Level {
    const std::uint8_t* offsets;  // It is null if each list has `fixed_length` items.
    bool is_wide;
    std::int64_t fixed_length, first, item_count;

    std::int64_t offset(std::int64_t list) const;
  };

  std::vector<Level> levels_;
  const std::uint8_t *validity_ = nullptr, *values_ = nullptr;
  std::int64_t first_row_ = 0, row_count_ = 0, first_value_ = 0;
  Number number_ = Number::kUint8;
  bool is_text_ = false;
};

}  // namespace fastloader::tables
