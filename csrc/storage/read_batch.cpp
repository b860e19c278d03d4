#include "storage/read_batch.h"

#include <algorithm>
#include <deque>
#include <tuple>
#include "os/os.h"

namespace fastloader::read {
namespace {

// A gap is worth reading through if that is quicker than another request.
constexpr std::uint64_t kLocalGapBytes = 2 << 10, kSlowGapBytes = 16 << 10;
constexpr std::uint64_t kLocalMergedBytes = 1 << 20, kSlowMergedBytes = 8 << 20;

// Grows `last` to cover `next`, which starts no sooner, if they can be one request.
bool join(Read& last, const Read& next, bool is_slow) {
  if (last.whole || next.whole || last.file() != next.file()) return false;
  const std::uint64_t start = next.offset - last.offset;
  const std::uint64_t size_bytes =
      std::max<std::uint64_t>(last.size_bytes, start + next.size_bytes);
  const bool joins =
      last.into || next.into
          ? last.into && start == last.size_bytes && next.into == last.into + last.size_bytes
          : start <= last.size_bytes + (is_slow ? kSlowGapBytes : kLocalGapBytes) &&
                size_bytes <= (is_slow ? kSlowMergedBytes : kLocalMergedBytes);
  if (joins) last.size_bytes = size_bytes;
  return joins;
}

}  // namespace

struct ReadBatch::Range {
  Storage* storage;
  Read wanted;
  const Subject* subject;
  std::size_t read = 0;  // The request that covers it.
};

struct ReadBatch::Lists {
  std::vector<Range> ranges;
  std::vector<Range*> sorted;
  std::vector<Read> reads;
  std::vector<Storage*> storages;  // Of each read.
  std::vector<std::function<void()>> actions;
  std::deque<Buffer> buffers;

  void clear() {
    ranges.clear();
    sorted.clear();
    reads.clear();
    storages.clear();
    actions.clear();
    std::size_t total_bytes = 0, kept = 0;
    while (kept < buffers.size() && (total_bytes += buffers[kept].capacity()) < kKeptBufferBytes) {
      ++kept;
    }
    buffers.resize(kept);
  }
};

// A stack, since a thread has several batches at once, and a library may call back into us.
std::vector<std::unique_ptr<ReadBatch::Lists>>& ReadBatch::spare_lists() {
  return FASTLOADER_PER_THREAD(std::vector<std::unique_ptr<Lists>>);
}

ReadBatch::ReadBatch(Counters* counters) : counters_(counters) {
  auto& spare = spare_lists();
  if (spare.empty()) spare.push_back(std::make_unique<Lists>());
  lists_ = std::move(spare.back());
  spare.pop_back();
}

ReadBatch::~ReadBatch() {
  if (!lists_->ranges.empty() || !lists_->actions.empty() || buffers_used_) lists_->clear();
  spare_lists().push_back(std::move(lists_));
}

std::size_t ReadBatch::add(const File& file, std::uint64_t offset, std::size_t size_bytes,
                           std::byte* into, const Subject* subject) {
  lists_->ranges.push_back({file.storage,
                            {file.name, file.version, static_cast<std::int64_t>(offset), size_bytes,
                             into, nullptr, file.size_bytes},
                            subject});
  pending_bytes_ += size_bytes;
  has_slow_ |= file.storage->is_slow();
  return lists_->ranges.size() - 1;
}

std::size_t ReadBatch::add_whole(const File& file, std::size_t most_bytes, const Subject* subject) {
  const std::size_t number = add(file, 0, most_bytes, nullptr, subject);
  lists_->ranges[number].wanted.whole = &next_buffer();
  return number;
}

void ReadBatch::then(std::function<void()> action) { lists_->actions.push_back(std::move(action)); }

Buffer& ReadBatch::next_buffer() {
  if (buffers_used_ == lists_->buffers.size()) lists_->buffers.emplace_back();
  return lists_->buffers[buffers_used_++];
}

ByteView ReadBatch::bytes(std::size_t number) const {
  const Range& range = lists_->ranges[number];
  const Read& read = lists_->reads[range.read];
  if (read.whole) return read.whole->view();
  return {read.into + (range.wanted.offset - read.offset), range.wanted.size_bytes};
}

void ReadBatch::merge() {
  auto& [ranges, sorted, reads, storages, actions, buffers] = *lists_;
  for (Range& range : ranges) sorted.push_back(&range);
  std::sort(sorted.begin(), sorted.end(), [](const Range* a, const Range* b) {
    return std::tuple(a->storage, a->wanted.file(), a->wanted.offset) <
           std::tuple(b->storage, b->wanted.file(), b->wanted.offset);
  });
  for (Range* range : sorted) {
    if (reads.empty() || storages.back() != range->storage ||
        !join(reads.back(), range->wanted, range->storage->is_slow())) {
      reads.push_back(range->wanted);
      storages.push_back(range->storage);
    }
    range->read = reads.size() - 1;
  }
  std::size_t room_bytes = 0;
  for (const Read& read : reads) room_bytes += read.into || read.whole ? 0 : read.size_bytes;
  std::byte* room = scratch(room_bytes);
  for (Read& read : reads) {
    if (!read.into && !read.whole) read.into = std::exchange(room, room + read.size_bytes);
  }
}

void ReadBatch::read(std::size_t first, std::size_t end) {
  Storage& storage = *lists_->storages[first];
  try {
    return storage.read(&lists_->reads[first], end - first);
  } catch (const std::runtime_error&) {
    if (storage.is_slow()) throw;  // It names the file. Nearby, asking again finds the very range.
  }
  for (const Range& range : lists_->ranges) {
    if (range.storage != &storage) continue;
    Read alone = range.wanted;
    if (!alone.whole) alone.into = const_cast<std::byte*>(bytes(&range - &lists_->ranges[0]).data);
    try {
      storage.read(&alone, 1);
    } catch (const std::runtime_error&) {
      blame(range.subject ? range.subject->describe() : in_quotes(*alone.name));
    }
  }
}

void ReadBatch::flush() {
  const auto& storages = lists_->storages;
  if (!lists_->ranges.empty()) merge();
  for (std::size_t first = 0, end = 0; first < storages.size(); first = end) {
    while (end < storages.size() && storages[end] == storages[first]) ++end;
    read(first, end);
  }
  std::uint64_t total_bytes = 0;
  for (const Read& read : lists_->reads) {
    total_bytes += read.whole ? read.whole->size() : read.size_bytes;
  }
  if (counters_ && total_bytes) counters_->bytes_read += total_bytes;
  for (const auto& action : lists_->actions) action();
  lists_->clear();
  pending_bytes_ = buffers_used_ = 0;
}

}  // namespace fastloader::read
