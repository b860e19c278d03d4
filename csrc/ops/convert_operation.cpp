#include "ops/convert_operation.h"

namespace fastloader::read {
namespace {

std::vector<std::int64_t> turned(std::vector<std::int64_t> by_axis, int channel_axis) {
  if (channel_axis != -1) std::swap(by_axis.at(by_axis.size() + channel_axis), by_axis.back());
  return by_axis;
}

}  // namespace

ConvertOperation::ConvertOperation(Element input, const Conversion& conversion,
                                   std::vector<std::int64_t> shape, int channel_axis)
    : is_turned_(channel_axis != -1),
      shape_(turned(shape, channel_axis)),
      converter_(input, conversion, shape_) {
  const Converter plain(input, {conversion.output, {}, {}, {}, conversion.channels_first}, shape);
  from_strides_ = turned(plain.input_strides(), channel_axis);
  to_strides_ = turned(plain.output_strides(), channel_axis);
}

void ConvertOperation::run(ByteView input, std::uint64_t, std::byte* output) const {
  converter_.copy({static_cast<int>(shape_.size()), shape_.data(), input.data, from_strides_.data(),
                   output, to_strides_.data(), 0});
}

}  // namespace fastloader::read
