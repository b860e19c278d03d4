#include "ops/convert.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "ops/convert_streaming.h"
#include "os/compiler.h"

namespace fastloader::read {
namespace {

// Elements are converted in blocks that stay in the first-level cache, one simple loop a step.
constexpr std::int64_t kBlock = 1024;

struct Half {
  std::uint16_t bits;
};
struct Flag {
  std::uint8_t byte;
};

template <class Value>
Value load(const std::byte* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
void store(std::byte* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
To same_bits(From value) {
  return load<To>(reinterpret_cast<const std::byte*>(&value));
}

float to_float(Half half) {
  // No step makes a denormal float, which torch.set_flush_denormal would turn into zero.
  const std::uint32_t magnitude = half.bits & 0x7fffu;
  const auto tiny =
      same_bits<std::uint32_t>(static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24f);
  const std::uint32_t bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const std::uint32_t is_tiny = 0 - static_cast<std::uint32_t>(magnitude < 0x400);
  const std::uint32_t bits = (tiny & is_tiny) | (((magnitude << 13) + (bias << 23)) & ~is_tiny);
  return same_bits<float>(bits | (half.bits & 0x8000u) << 16);
}

Half to_half(double value) {
  const auto bits = same_bits<std::uint64_t>(value);
  const auto with_sign = [&](std::uint64_t magnitude) {
    return Half{static_cast<std::uint16_t>((bits >> 48 & 0x8000) | magnitude)};
  };
  const double size = std::fabs(value);
  if (std::isnan(value)) return with_sign(0x7e00);
  if (size >= 65520) return with_sign(0x7c00);
  // Adding 2^52 rounds to a whole number, which is then the low bits.
  if (size < 0x1p-14) return with_sign(same_bits<std::uint64_t>(size * 0x1p24 + 0x1p52) & 0x7ff);
  const std::uint64_t rebiased = same_bits<std::uint64_t>(size) - (std::uint64_t{1008} << 52);
  return with_sign((rebiased + (std::uint64_t{1} << 41) - 1 + (rebiased >> 42 & 1)) >> 42);
}

// As NumPy casts, except that a float out of an integer's range saturates, and NaN gives 0.
template <class To, class From>
To cast(From value) {
  if constexpr (std::is_same_v<From, Half>) {
    return cast<To>(to_float(value));
  } else if constexpr (std::is_same_v<From, Flag>) {
    return cast<To>(static_cast<std::uint8_t>(value.byte != 0));
  } else if constexpr (std::is_same_v<To, Half>) {
    return to_half(static_cast<double>(value));
  } else if constexpr (std::is_same_v<To, Flag>) {
    return Flag{value != 0};
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(value) ? 0 : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <class Visitor>
void with_type(Scalar scalar, Visitor&& visit) {
  // clang-format off
  switch (scalar) {
    case Scalar::kBool: return visit(Flag{});
    case Scalar::kInt8: return visit(std::int8_t{});
    case Scalar::kInt16: return visit(std::int16_t{});
    case Scalar::kInt32: return visit(std::int32_t{});
    case Scalar::kInt64: return visit(std::int64_t{});
    case Scalar::kUint8: return visit(std::uint8_t{});
    case Scalar::kUint16: return visit(std::uint16_t{});
    case Scalar::kUint32: return visit(std::uint32_t{});
    case Scalar::kUint64: return visit(std::uint64_t{});
    case Scalar::kFloat16: return visit(Half{});
    case Scalar::kFloat32: return visit(float{});
    case Scalar::kFloat64: return visit(double{});
    case Scalar::kOpaque: throw std::invalid_argument("only real numbers can be converted");
  }
  // clang-format on
}

template <class To, class From>
void cast_all(const std::byte* __restrict from, std::int64_t from_stride, std::byte* __restrict to,
              std::int64_t to_stride, std::int64_t count) {
  if (from_stride == sizeof(From) && to_stride == sizeof(To)) {  // Vectorised.
    for (std::int64_t i = 0; i < count; ++i) {
      store(to + i * sizeof(To), cast<To>(load<From>(from + i * sizeof(From))));
    }
  } else {
    for (std::int64_t i = 0; i < count; ++i) {
      store(to + i * to_stride, cast<To>(load<From>(from + i * from_stride)));
    }
  }
}

void move_elements(std::size_t size_bytes, const std::byte* from, std::int64_t from_stride,
                   std::byte* to, std::int64_t to_stride, std::int64_t count) {
  const auto size = static_cast<std::int64_t>(size_bytes);
  const auto move_as = [&](auto word) {
    cast_all<decltype(word), decltype(word)>(from, from_stride, to, to_stride, count);
  };
  if (from_stride == size && to_stride == size) {
    std::memcpy(to, from, count * size);
  } else if (size == 1) {
    move_as(std::uint8_t{});
  } else if (size == 2) {
    move_as(std::uint16_t{});
  } else if (size == 4) {
    move_as(std::uint32_t{});
  } else if (size == 8) {
    move_as(std::uint64_t{});
  } else {
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride, from + i * from_stride, size);
    }
  }
}

void swap_in_place(std::size_t width, std::byte* bytes, std::size_t size_bytes) {
  std::byte* const end = bytes + size_bytes;
  if (width == 2) {
    for (; bytes < end; bytes += 2) store(bytes, os::swap_bytes(load<std::uint16_t>(bytes)));
  } else if (width == 4) {
    for (; bytes < end; bytes += 4) store(bytes, os::swap_bytes(load<std::uint32_t>(bytes)));
  } else if (width == 8) {
    for (; bytes < end; bytes += 8) store(bytes, os::swap_bytes(load<std::uint64_t>(bytes)));
  } else {
    for (; bytes < end; bytes += width) std::reverse(bytes, bytes + width);
  }
}

bool is_float(Scalar scalar) { return scalar >= Scalar::kFloat16; }

// Long enough that a block may start at any channel.
template <class Work>
std::vector<Work> repeated(const std::vector<double>& values, std::int64_t channels) {
  std::vector<Work> pattern(values.empty() ? 0 : channels == 1 ? 1 : channels + kBlock);
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    pattern[i] = static_cast<Work>(values[i % values.size()]);
  }
  return pattern;
}

}  // namespace

// Elements along one line. If `cycles`, each is in the channel after that of the one before.
struct Converter::Run {
  const std::byte* from;
  std::byte* to;
  std::int64_t count, from_stride, to_stride, channel;
  bool cycles;
};

Converter::Converter(Element input, Conversion conversion, std::vector<std::int64_t> shape)
    : input_(input), conversion_(std::move(conversion)), shape_(std::move(shape)) {
  const Element& output = conversion_.output;
  const int rank = static_cast<int>(shape_.size());
  if (rank > kMaxRank) throw std::invalid_argument("too many axes");
  if (rank < 2) conversion_.channels_first = false;
  if (!is_float(input_.scalar) && input_.scalar != Scalar::kOpaque) conversion_.fill_nan.reset();

  for (const auto* factors : {&conversion_.scale, &conversion_.offset}) {
    if (factors->size() < 2) continue;
    channels_ = static_cast<std::int64_t>(factors->size());
    if (rank == 0 || shape_.back() != channels_) {
      throw std::invalid_argument("the last axis does not match the number of factors");
    }
  }
  const bool scales = !conversion_.scale.empty() || !conversion_.offset.empty();
  computes_ = scales || conversion_.fill_nan || !conversion_.missing.empty() ||
              input_.scalar != output.scalar;
  for (const Element& element : {input_, output}) {
    if (!computes_) break;
    with_type(element.scalar, [&](auto value) {
      if (sizeof value != element.size_bytes) throw std::invalid_argument("wrong element size");
    });
  }
  if ((!computes_ && input_.size_bytes != output.size_bytes) ||
      (input_.swap_bytes && input_.size_bytes % input_.swap_bytes)) {
    throw std::invalid_argument("wrong element size");
  }
  const auto are_single = [](const std::vector<double>& factors) {
    return std::all_of(factors.begin(), factors.end(),
                       [](double factor) { return static_cast<float>(factor) == factor; });
  };
  if (conversion_.works_in_float32
          ? are_single(conversion_.scale) && are_single(conversion_.offset)
          : output.scalar == Scalar::kFloat32 || (output.scalar == Scalar::kFloat16 && scales)) {
    work_ = Scalar::kFloat32;
    single_ = {repeated<float>(conversion_.scale, channels_),
               repeated<float>(conversion_.offset, channels_),
               {conversion_.missing.begin(), conversion_.missing.end()}};
  } else if (scales || is_float(input_.scalar) || is_float(output.scalar)) {
    work_ = Scalar::kFloat64;
    double_ = {repeated<double>(conversion_.scale, channels_),
               repeated<double>(conversion_.offset, channels_), conversion_.missing};
  } else {
    work_ = Scalar::kInt64;
  }

  input_strides_.resize(rank);
  output_strides_.resize(rank);
  std::size_t plane = 1;  // Elements behind an axis in the output.
  for (int axis = rank - 1; axis >= 0; --axis) {
    input_strides_[axis] = static_cast<std::int64_t>(elements_ * input_.size_bytes);
    output_strides_[axis] = static_cast<std::int64_t>(plane * output.size_bytes);
    if (shape_[axis] < 0 || os::product_overflows(elements_, shape_[axis], &elements_) ||
        elements_ > (std::size_t{1} << 60) / std::max<std::size_t>(8, input_.size_bytes)) {
      throw std::invalid_argument("a sample of this shape cannot exist");
    }
    if (!conversion_.channels_first || axis < rank - 1) plane *= shape_[axis];
  }
  if (conversion_.channels_first) {
    output_strides_.back() = static_cast<std::int64_t>(plane * output.size_bytes);
  }
}

void Converter::copy(const BoxCopy& box) const {
  struct Axis {
    std::int64_t count, from_stride, to_stride, channel_step;
  };
  // Innermost first, in the order of the output.
  std::array<Axis, kMaxRank> axes;
  int rank = 0;
  for (int i = box.rank - 1; i >= 0; --i) {
    if (box.counts[i] == 0) return;
    if (box.counts[i] == 1) continue;
    const Axis axis{box.counts[i], box.from_strides[i], box.to_strides[i],
                    i == box.rank - 1 && channels_ > 1};
    int at = rank++;
    for (; at > 0 && std::abs(axes[at - 1].to_stride) > std::abs(axis.to_stride); --at) {
      axes[at] = axes[at - 1];
    }
    axes[at] = axis;
  }
  Axis line = rank ? axes[0] : Axis{1, 0, 0, 0};
  int outer = std::min(rank, 1);
  for (; outer < rank; ++outer) {
    const Axis& next = axes[outer];
    if (next.from_stride != line.from_stride * line.count ||
        next.to_stride != line.to_stride * line.count || next.channel_step ||
        (line.channel_step && line.count % channels_ != 0)) {
      break;
    }
    line.count *= next.count;
  }

  Run run{box.from,
          box.to,
          line.count,
          line.from_stride,
          line.to_stride,
          channels_ > 1 ? box.first_channel : 0,
          line.channel_step != 0};
  Extents position;
  std::fill_n(position.begin(), rank, 0);
  for (;;) {
    copy_run(run);
    int i = outer;
    for (; i < rank; ++i) {
      const bool wraps = ++position[i] == axes[i].count;
      const std::int64_t step = wraps ? 1 - axes[i].count : 1;
      run.from += step * axes[i].from_stride;
      run.to += step * axes[i].to_stride;
      run.channel += step * axes[i].channel_step;
      if (!wraps) break;
      position[i] = 0;
    }
    if (i == rank) return;
  }
}

void Converter::copy_run(const Run& run) const {
  if (computes_) {
    if (conversion_.output.scalar == Scalar::kFloat32 && work_ == Scalar::kFloat32 &&
        !input_.swap_bytes && single_.missing.empty() &&
        run.from_stride == static_cast<std::int64_t>(input_.size_bytes) &&
        run.to_stride == sizeof(float)) {
      const auto first = [&](const std::vector<float>& factors) {
        return factors.empty() ? nullptr : factors.data() + (run.cycles ? 0 : run.channel);
      };
      if (stream_to_float32(input_.scalar,
                            {run.from, run.to, run.count, first(single_.scale),
                             first(single_.offset), run.cycles ? channels_ : 1, run.channel}))
        return;
    }
    if (work_ == Scalar::kFloat32) return compute_run(run, single_);
    if (work_ == Scalar::kFloat64) return compute_run(run, double_);
    return compute_run(run, Factors<std::int64_t>{});
  }
  const std::size_t size = input_.size_bytes;
  move_elements(size, run.from, run.from_stride, run.to, run.to_stride, run.count);
  if (input_.swap_bytes == 0) return;
  if (run.to_stride == static_cast<std::int64_t>(size)) {
    return swap_in_place(input_.swap_bytes, run.to, size * run.count);
  }
  for (std::int64_t i = 0; i < run.count; ++i) {
    swap_in_place(input_.swap_bytes, run.to + i * run.to_stride, size);
  }
}

template <class Work>
void Converter::compute_run(const Run& run, const Factors<Work>& factors) const {
  alignas(64) Work values[kBlock];
  alignas(64) std::byte swapped[kBlock * 8];
  auto* const bytes = reinterpret_cast<std::byte*>(values);
  std::int64_t channel = run.channel;
  for (std::int64_t done = 0; done < run.count; done += kBlock) {
    const std::int64_t count = std::min(kBlock, run.count - done);
    const std::byte* from = run.from + done * run.from_stride;
    std::int64_t from_stride = run.from_stride;
    if (input_.swap_bytes) {
      const auto size = static_cast<std::int64_t>(input_.size_bytes);
      move_elements(size, from, from_stride, swapped, size, count);
      swap_in_place(input_.swap_bytes, swapped, count * size);
      from = swapped;
      from_stride = size;
    }
    with_type(input_.scalar, [&](auto type) {
      cast_all<Work, decltype(type)>(from, from_stride, bytes, sizeof(Work), count);
    });

    const auto apply = [&](const std::vector<Work>& pattern, auto operation) {
      if (pattern.empty()) return;
      const Work* factor = pattern.data() + channel;
      if (run.cycles) {
        for (std::int64_t i = 0; i < count; ++i) values[i] = operation(values[i], factor[i]);
      } else {
        const Work same = *factor;
        for (std::int64_t i = 0; i < count; ++i) values[i] = operation(values[i], same);
      }
      if constexpr (std::is_same_v<Work, double>) {
        if (!conversion_.works_in_float32) return;
        for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(values[i]);
      }
    };
    for (const Work missing : factors.missing) {
      constexpr Work kNan = std::numeric_limits<Work>::quiet_NaN();
      for (std::int64_t i = 0; i < count; ++i) values[i] = values[i] == missing ? kNan : values[i];
    }
    apply(factors.scale, [](Work value, Work scale) { return value * scale; });
    apply(factors.offset, [](Work value, Work offset) { return value + offset; });
    if (conversion_.fill_nan) {
      const auto fill = cast<Work>(*conversion_.fill_nan);
      for (std::int64_t i = 0; i < count; ++i)
        values[i] = values[i] != values[i] ? fill : values[i];
    }
    if (run.cycles) channel = (channel + count) % channels_;

    with_type(conversion_.output.scalar, [&](auto type) {
      cast_all<decltype(type), Work>(bytes, sizeof(Work), run.to + done * run.to_stride,
                                     run.to_stride, count);
    });
  }
}

}  // namespace fastloader::read
