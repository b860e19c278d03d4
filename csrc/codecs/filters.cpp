#include "codecs/filters.h"

#include <type_traits>

#include "codecs/libraries.h"

namespace fastloader::read {
namespace {

template <class Visitor>
void with_type(NumberType type, Visitor&& visit) {
  const auto [kind, size] = type;
  if (kind == 'f' && size == 4) return visit(float{});
  if (kind == 'f' && size == 8) return visit(double{});
  if (kind == 'i' || kind == 'u') {
    if (size == 1) return kind == 'i' ? visit(std::int8_t{}) : visit(std::uint8_t{});
    if (size == 2) return kind == 'i' ? visit(std::int16_t{}) : visit(std::uint16_t{});
    if (size == 4) return kind == 'i' ? visit(std::int32_t{}) : visit(std::uint32_t{});
    if (size == 8) return kind == 'i' ? visit(std::int64_t{}) : visit(std::uint64_t{});
  }
  throw ReadError("a filter has an unknown type");
}

// NumPy leaves a float beyond an integer's range to the CPU. Here it is at least defined.
template <class To, class From>
To cast(From value) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (value >= 0x1p63 && value < 0x1p64)
      return static_cast<To>(static_cast<std::uint64_t>(value));
    return value >= -0x1p63 && value < 0x1p63 ? static_cast<To>(static_cast<std::int64_t>(value))
                                              : 0;
  } else {
    return static_cast<To>(value);
  }
}

template <class To, class From, class Function>
void transform(const std::byte* __restrict from, std::byte* __restrict to, std::size_t count,
               Function function) {
  for (std::size_t i = 0; i < count; ++i) {
    From stored;
    std::memcpy(&stored, from + i * sizeof stored, sizeof stored);
    const To value = function(stored);
    std::memcpy(to + i * sizeof value, &value, sizeof value);
  }
}

template <class To, class From>
void undo(Stage stage, const std::byte* from, std::byte* to, std::size_t count) {
  if (stage.codec == Codec::kScaleOffset) {
    using Work = std::conditional_t<std::is_same_v<From, float>, float, double>;
    const auto scale = static_cast<Work>(stage.filter.scale);
    const auto offset = static_cast<Work>(stage.filter.offset);
    transform<To, From>(from, to, count, [=](From stored) {
      return cast<To>(static_cast<Work>(stored) / scale + offset);
    });
  } else if (stage.codec == Codec::kDelta) {
    // Integers wrap. Adding to a negative zero changes nothing, not even the sign of a zero.
    using Sum = std::conditional_t<std::is_integral_v<To>, std::uint64_t, To>;
    transform<To, From>(from, to, count, [sum = static_cast<Sum>(-0.0)](From stored) mutable {
      return static_cast<To>(sum += cast<Sum>(stored));
    });
  } else {
    transform<To, From>(from, to, count, cast<To, From>);
  }
}

}  // namespace

std::size_t undo_filter(Stage stage, ByteView input, std::byte* output, std::size_t capacity) {
  std::size_t size_bytes = 0;
  with_type(stage.filter.stored, [&](auto stored) {
    with_type(stage.filter.decoded, [&](auto decoded) {
      const std::size_t count = input.size / sizeof stored;
      size_bytes = count * sizeof decoded;
      if (input.size % sizeof stored) throw_damaged("filtered", "it ends inside a number");
      if (size_bytes > capacity) throw_wrong_size(size_bytes, capacity);
      undo<decltype(decoded), decltype(stored)>(stage, input.data, output, count);
    });
  });
  return size_bytes;
}

}  // namespace fastloader::read
