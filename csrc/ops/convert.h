// Copies a box of elements between two strided layouts, converting them on the way.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "storage/bytes.h"

namespace fastloader::read {

constexpr int kMaxRank = 32;  // HDF5's limit, and NumPy 1's.
using Extents = std::array<std::int64_t, kMaxRank>;

enum class Scalar : std::uint8_t {
  kOpaque,  // Can be copied, but not converted.
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
};

struct Element {
  Scalar scalar = Scalar::kOpaque;
  std::size_t size_bytes = 1;
  // If not zero, each group of this many bytes is stored in the other byte order.
  std::size_t swap_bytes = 0;
};

// In this order: cast, `missing` to NaN, times `scale`, plus `offset`, NaN to `fill_nan`, last axis
// to the front.
struct Conversion {
  Element output;
  // Each is empty, or has one value, or one for each position on the last axis.
  std::vector<double> scale;
  std::vector<double> offset;
  std::optional<double> fill_nan;
  bool channels_first = false;
  std::vector<double> missing = {};
  // Each step's result is a float32, even if the output is wider or a factor is more precise.
  bool works_in_float32 = false;
};

// Strides are in bytes. Nothing need be aligned.
struct BoxCopy {
  int rank = 0;
  const std::int64_t* counts = nullptr;
  const std::byte* from = nullptr;
  const std::int64_t* from_strides = nullptr;
  std::byte* to = nullptr;
  const std::int64_t* to_strides = nullptr;
  std::int64_t first_channel = 0;  // Where the box starts on the sample's last axis.
};

// Immutable, so threads may share one. Throws std::invalid_argument for what cannot be converted.
class Converter {
 public:
  // `shape` is that of one sample as it is stored. A Conversion with the input's own type and
  // nothing else set is a plain copy.
  Converter(Element input, Conversion conversion, std::vector<std::int64_t> shape);

  std::size_t input_bytes() const { return elements_ * input_.size_bytes; }
  std::size_t output_bytes() const { return elements_ * conversion_.output.size_bytes; }
  // For each stored axis, its stride in a sample in C order, and in a converted one.
  const std::vector<std::int64_t>& input_strides() const { return input_strides_; }
  const std::vector<std::int64_t>& output_strides() const { return output_strides_; }
  // Whether an element's bytes stay as they are.
  bool keeps_elements() const { return !computes_ && input_.swap_bytes == 0; }
  const Conversion& conversion() const { return conversion_; }

  void copy(const BoxCopy& box) const;

 private:
  struct Run;
  template <class Work>
  struct Factors {
    std::vector<Work> scale, offset, missing;
  };

  void copy_run(const Run& run) const;
  template <class Work>
  void compute_run(const Run& run, const Factors<Work>& factors) const;

  Element input_;
  Conversion conversion_;
  std::vector<std::int64_t> shape_, input_strides_, output_strides_;
  std::size_t elements_ = 1;
  std::int64_t channels_ = 1;  // 1 unless the factors differ by channel.
  bool computes_ = false;
  Scalar work_ = Scalar::kFloat64;
  Factors<float> single_;
  Factors<double> double_;
};

}  // namespace fastloader::read
