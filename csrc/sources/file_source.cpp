#include "sources/file_source.h"

namespace fastloader::read {

void FileSource::fill(const BatchRequest& request) {
  constexpr std::size_t kSmallBytes = 32 << 10;  // Below this, a copy is cheaper than a call.
  const std::size_t value_bytes = chain_.input_bytes();
  const bool is_direct = chain_.size() == 0 && value_bytes > kSmallBytes;
  ReadBatch reads(counters_.get());
  std::byte* output = request.outputs.at(0);
  for (const std::int64_t index : request.indices) {
    if (is_set(request.cancelled)) return;
    check_index(index, static_cast<std::int64_t>(names_.size()));
    const File file{storage_.get(), &names_[index], kAnyVersion};
    const auto start = reads.add(file, 0, header_.size() + (is_direct ? 0 : value_bytes), nullptr);
    if (is_direct) reads.add(file, header_.size(), value_bytes, output);
    reads.then([=, &reads, draw = draw_of(request.pass_seed, index)] {
      const std::byte* bytes = reads.bytes(start).data;
      naming_file(*file.name, [&] {
        if (std::memcmp(bytes, header_.data(), header_.size()) != 0) {
          throw ReadError("it is unlike the other files");
        }
        if (!is_direct) chain_.run({bytes + header_.size(), value_bytes}, draw, output);
      });
    });
    if (reads.is_full()) reads.flush();
    output += chain_.output_bytes();
  }
  reads.flush();
  counters_->bytes_delivered += request.indices.size() * value_bytes;
}

}  // namespace fastloader::read
