#pragma once

#include "ops/operation.h"

namespace fastloader::read {

// fastloader.Convert, and the change of byte order.
class ConvertOperation final : public Operation {
 public:
  // The factors differ along `channel_axis`, which counts from the end.
  ConvertOperation(Element input, const Conversion& conversion, std::vector<std::int64_t> shape,
                   int channel_axis = -1);

  std::size_t input_bytes() const override { return converter_.input_bytes(); }
  std::size_t output_bytes() const override { return converter_.output_bytes(); }
  void run(ByteView input, std::uint64_t, std::byte* output) const override;
  const Converter* as_converter() const override { return is_turned_ ? nullptr : &converter_; }

 private:
  // A converter has its channels last, so it sees the axes in that order.
  bool is_turned_;
  std::vector<std::int64_t> shape_, from_strides_, to_strides_;
  Converter converter_;
};

}  // namespace fastloader::read
