#include "ops/cells.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

namespace fastloader::tables {
namespace {

template <typename From, typename To>
bool copy_cell(const Cell cell, To* out) {
  for (std::int64_t at = 0; at < cell.length; ++at) {
    const From value = element_at<From>(cell.buffer, cell.first + at);
    if constexpr (std::is_same_v<From, double> && std::is_same_v<To, float>) {
      if (std::abs(value) > std::numeric_limits<float>::max() && !std::isinf(value)) return false;
    }
    // torch takes an integer to a float by way of a double, which rounds twice.
    constexpr bool rounds_twice = std::is_integral_v<From> && std::is_floating_point_v<To>;
    out[at] = static_cast<To>(static_cast<std::conditional_t<rounds_twice, double, From>>(value));
  }
  return true;
}

template <typename From, typename To>
bool write_cells(const Cells& cells, const Padding& padding, To* out, std::size_t size_bytes) {
  constexpr bool is_cut_short = (std::is_floating_point_v<From> && std::is_integral_v<To>) ||
                                (std::is_same_v<To, bool> && !std::is_same_v<From, bool>);
  if constexpr (is_cut_short) {
    return false;
  } else {
    auto room = static_cast<std::int64_t>(size_bytes / sizeof(To));
    for (const Cell& cell : cells.rows) {
      const std::int64_t width = padding.width < 0 ? cell.length : padding.width;
      if (cell.length > width || width > room) return false;
      const std::int64_t gap = width - cell.length;
      To* const values = padding.is_left ? out + gap : out;
      std::fill_n(padding.is_left ? out : out + cell.length, gap, static_cast<To>(padding.value));
      if (cells.number == Number::kOne) {
        std::fill_n(values, cell.length, To{1});
      } else if (!copy_cell<From>(cell, values)) {
        return false;
      }
      out += width;
      room -= width;
    }
    return room == 0;
  }
}

}  // namespace

std::int64_t Cells::longest() const {
  std::int64_t found = 0;
  for (const Cell& cell : rows) found = std::max(found, cell.length);
  return found;
}

bool Cells::has_lengths_of(const Cells& other) const {
  return std::equal(rows.begin(), rows.end(), other.rows.begin(), other.rows.end(),
                    [](const Cell& a, const Cell& b) { return a.length == b.length; });
}

bool Cells::write(Number as, const Padding& padding, void* out, std::size_t size_bytes) const {
  return with_type(number, [&](auto zero) {
    using From = decltype(zero);
    switch (as) {
      case Number::kBool:
        return write_cells<From>(*this, padding, static_cast<bool*>(out), size_bytes);
      case Number::kInt64:
        return write_cells<From>(*this, padding, static_cast<std::int64_t*>(out), size_bytes);
      case Number::kFloat32:
        return write_cells<From>(*this, padding, static_cast<float*>(out), size_bytes);
      case Number::kFloat64:
        return write_cells<From>(*this, padding, static_cast<double*>(out), size_bytes);
      default:
        return false;
    }
  });
}

}  // namespace fastloader::tables
