#include "records/gather.h"

#include <algorithm>

#include "storage/named_reads.h"

namespace fastloader::records {

// Kept between batches, because the first touch of fresh memory costs more than the read.
std::vector<read::Buffer>& Gather::kept_scratch() {
  thread_local std::vector<read::Buffer> buffers;
  return buffers;
}

Gather::~Gather() {
  constexpr std::size_t kKeptBytes = std::size_t{32} << 20;
  std::size_t total_bytes = 0;
  for (const read::Buffer& buffer : scratch_) total_bytes += buffer.size();
  if (total_bytes <= kKeptBytes) kept_scratch() = std::move(scratch_);
}

void Gather::add(const OpenFile& file, std::uint64_t offset, std::size_t size_bytes,
                 std::byte* into) {
  auto group = std::find_if(reads_.begin(), reads_.end(),
                            [&](const auto& entry) { return entry.first == file.storage; });
  if (group == reads_.end()) {
    group = reads_.insert(group, {file.storage, {}});
    has_slow_ |= file.storage->is_slow();
  }
  pending_bytes_ += size_bytes;
  while (size_bytes > 0) {
    std::uint64_t position = offset, part = size_bytes;
    if (file.is_framed) {
      const std::uint64_t within = offset % kBlockPayloadBytes;
      position = offset / kBlockPayloadBytes * kBlockBytes + kBlockHeaderBytes + within;
      part = std::min(part, kBlockPayloadBytes - within);
    }
    group->second.push_back(
        {file.name, file.version, static_cast<std::int64_t>(position), part, into});
    offset += part;
    into += part;
    size_bytes -= part;
  }
}

std::byte* Gather::scratch(std::size_t size_bytes) {
  if (scratch_used_ == scratch_.size()) scratch_.emplace_back();
  read::Buffer& buffer = scratch_[scratch_used_++];
  // Never shrinking keeps size() equal to the memory held.
  return buffer.resize(std::max(size_bytes, buffer.size()));
}

void Gather::flush() {
  for (auto& [storage, reads] : reads_) {
    if (reads.empty()) continue;
    storage->is_slow() ? storage->read(reads.data(), reads.size())
                       : storage::read_naming_files(*storage, reads.data(), reads.size());
    for (const read::Read& done : reads) {
      if (done.absent) throw read::ReadError("Cannot read '" + *done.name + "': it is gone.");
    }
    reads.clear();
  }
  if (counters_) counters_->bytes_read += pending_bytes_;
  for (const auto& action : actions_) action();
  actions_.clear();
  pending_bytes_ = scratch_used_ = 0;
}

}  // namespace fastloader::records
