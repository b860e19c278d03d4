// What is done to a field of each sample, between its source and the batch.
#pragma once

#include <memory>
#include <vector>

#include "ops/convert.h"

namespace fastloader::read {

// Made for one form of input, so that the size of its output is known. Immutable.
class Operation {
 public:
  virtual ~Operation() = default;
  virtual std::size_t input_bytes() const = 0;
  virtual std::size_t output_bytes() const = 0;
  // `draw` is this sample's random number: the same in all its fields, with any number of workers.
  virtual void run(ByteView input, std::uint64_t draw, std::byte* output) const = 0;
  // Not null if a source may do this operation itself, in the copy that it makes anyway.
  virtual const Converter* as_converter() const { return nullptr; }
};

// Operations, each on the output of the one before. With none it is a copy.
class Chain {
 public:
  Chain(std::size_t input_bytes, std::vector<std::shared_ptr<const Operation>> operations);

  std::size_t input_bytes() const { return input_bytes_; }
  std::size_t output_bytes() const { return output_bytes_; }
  std::size_t size() const { return operations_.size(); }
  const Operation& operator[](std::size_t i) const { return *operations_[i]; }

  // Leaves out the first `done` operations, which the caller has fused.
  void run(ByteView input, std::uint64_t draw, std::byte* output, std::size_t done = 0) const;

 private:
  std::vector<std::shared_ptr<const Operation>> operations_;
  std::size_t input_bytes_, output_bytes_;
};

inline std::uint64_t draw_of(std::uint64_t pass_seed, std::int64_t index) {
  return mix(pass_seed, static_cast<std::uint64_t>(index));
}

}  // namespace fastloader::read
