#pragma once

#include "ops/operation.h"

namespace fastloader::read {

// fastloader.Convert, and the change of byte order.
class ConvertOperation final : public Operation {
 public:
  ConvertOperation(Element input, const Conversion& conversion, std::vector<std::int64_t> shape)
      : converter_(input, conversion, std::move(shape)) {}

  std::size_t input_bytes() const override { return converter_.input_bytes(); }
  std::size_t output_bytes() const override { return converter_.output_bytes(); }
  void run(ByteView input, std::uint64_t, std::byte* output) const override {
    converter_.convert(input.data, output);
  }
  const Converter* as_converter() const override { return &converter_; }

 private:
  Converter converter_;
};

}  // namespace fastloader::read
