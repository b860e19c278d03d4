// One column of a batch's rows, wherever they lie, and how it is padded into the batch.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

namespace fastloader::tables {

// The letters are those of Arrow's C data interface.
enum class Number : char {
  kOne = '1',   // It takes no memory: every element is 1.
  kBool = 'b',  // It is a bit where it is read, and a byte where it is written.
  kInt8 = 'c',
  kUint8 = 'C',
  kInt16 = 's',
  kUint16 = 'S',
  kInt32 = 'i',
  kUint32 = 'I',
  kInt64 = 'l',
  kUint64 = 'L',
  kFloat32 = 'f',
  kFloat64 = 'g',
};

// Nothing says that a buffer is aligned.
template <typename T>
T element_at(const std::uint8_t* buffer, std::int64_t index) {
  T value;
  std::memcpy(&value, buffer + index * sizeof(T), sizeof(T));
  return value;
}

template <>
inline bool element_at<bool>(const std::uint8_t* buffer, std::int64_t index) {
  return buffer[index >> 3] >> (index & 7) & 1;
}

// Calls `action` with a zero of the number's type.
template <typename Action>
auto with_type(Number number, Action action) {
  switch (number) {
    case Number::kBool:
      return action(bool{});
    case Number::kInt8:
      return action(std::int8_t{});
    case Number::kUint8:
      return action(std::uint8_t{});
    case Number::kInt16:
      return action(std::int16_t{});
    case Number::kUint16:
      return action(std::uint16_t{});
    case Number::kInt32:
      return action(std::int32_t{});
    case Number::kUint32:
      return action(std::uint32_t{});
    case Number::kUint64:
      return action(std::uint64_t{});
    case Number::kFloat32:
      return action(float{});
    case Number::kFloat64:
      return action(double{});
    default:
      return action(std::int64_t{});
  }
}

// A row's elements. `first` and `length` count elements, not bytes.
struct Cell {
  const std::uint8_t* buffer;
  std::int64_t first, length;
};

struct Padding {
  std::int64_t width;  // Of each row. If it is negative, the rows follow each other as they are.
  std::int64_t value = 0;
  bool is_left = false;
};

// It owns none of the memory that it points to.
struct Cells {
  Number number = Number::kInt64;
  std::vector<Cell> rows;
  std::optional<std::vector<std::int64_t>> shape;  // That of each row, if all are alike.

  std::int64_t longest() const;
  bool has_lengths_of(const Cells& other) const;

  // Writes bool, int64, float or double, and must fill `out` exactly. Returns false, perhaps after
  // writing a part, if a row is too long, or if a value would be cut short or overflow.
  [[nodiscard]] bool write(Number as, const Padding& padding, void* out,
                           std::size_t size_bytes) const;
};

}  // namespace fastloader::tables
