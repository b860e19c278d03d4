#include "ops/operation.h"

#include <utility>
#include "os/os.h"

namespace fastloader::read {

Chain::Chain(std::size_t input_bytes, std::vector<std::shared_ptr<const Operation>> operations)
    : operations_(std::move(operations)), input_bytes_(input_bytes), output_bytes_(input_bytes) {
  for (const auto& operation : operations_) {
    if (std::exchange(output_bytes_, operation->output_bytes()) != operation->input_bytes()) {
      throw std::invalid_argument("an operation does not take what the one before gives");
    }
  }
}

void Chain::run(ByteView input, std::uint64_t draw, std::byte* output, std::size_t done) const {
  auto& between = FASTLOADER_PER_THREAD(std::array<Buffer, 2>);
  if (done == size() && input.size > 0) std::memcpy(output, input.data, input.size);
  for (std::size_t i = done; i < size(); ++i) {
    const std::size_t size_bytes = operations_[i]->output_bytes();
    std::byte* into = i + 1 == size() ? output : between[i % 2].resize(size_bytes);
    operations_[i]->run(input, mix(draw, i), into);
    input = {into, size_bytes};
  }
  for (Buffer& buffer : between) buffer.release_if_large();
}

}  // namespace fastloader::read
