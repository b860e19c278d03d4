#include "read/fetch.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <tuple>

namespace fastloader::read {
namespace {

using Kind = Stored::Kind;

// A gap is worth reading through if that is quicker than another request.
constexpr std::uint64_t kLocalGapBytes = 2 << 10, kSlowGapBytes = 16 << 10;
constexpr std::uint64_t kLocalMergedBytes = 1 << 20, kSlowMergedBytes = 8 << 20;

// Kept between batches, because fresh memory costs more than the copy into it.
struct Scratch {
  Buffer ranges, decoded;
  std::deque<Buffer> files;
};

Scratch& scratch() {
  thread_local Scratch buffers;
  return buffers;
}

void fill_chunk(const ChunkMap& map, std::byte* into) {
  const auto& fill = map.layout().fill;
  const std::size_t header_bytes = map.layout().header_bytes;
  const std::size_t size_bytes = map.chunk_bytes() - header_bytes;
  into += header_bytes;
  std::memcpy(into, fill.data(), fill.size());
  for (std::size_t done = fill.size(); done < size_bytes; done *= 2) {
    std::memcpy(into + done, into, std::min(done, size_bytes - done));
  }
}

// A large zstd chunk is decoded while it is read, so that its packed bytes are never in memory
// as a whole, outside the budget.
bool is_streamed(const Chunk& chunk) {
  const auto& stages = chunk.map->layout().stages;
  return chunk.map->chunk_bytes() > (2 << 20) && stages.size() == 1 &&
         stages[0].codec == Codec::kZstd && chunk.stored.skipped_stages == 0 &&
         !chunk.map->is_slow() &&
         (chunk.stored.kind == Kind::kRange || chunk.stored.kind == Kind::kWholeFile);
}

// False if the storage cannot tell the size of the chunk's file.
bool stream_chunk(const Chunk& chunk, std::byte* into, Counters& counters) {
  constexpr std::uint64_t kPartBytes = 512 << 10;
  const Stored& stored = chunk.stored;
  auto* storage = chunk.map->storage();
  const auto size_bytes = stored.kind == Kind::kRange
                              ? stored.size_bytes
                              : storage->file_bytes(stored.name(), stored.version);
  if (!size_bytes) return false;
  thread_local Buffer part;
  std::uint64_t done = 0;
  const auto next_part = [&] {
    Read read;
    read.name = &stored.name();
    read.version = stored.version;
    read.offset = static_cast<std::int64_t>(stored.offset + done);
    read.size_bytes = std::min(kPartBytes, *size_bytes - done);
    read.into = part.resize(read.size_bytes);
    if (read.size_bytes > 0) storage->read(&read, 1);
    done += read.size_bytes;
    return part.view();
  };
  decode_zstd_parts(next_part, into, chunk.map->chunk_bytes());
  counters.bytes_read += done;
  return true;
}

}  // namespace

std::size_t RangeReader::add(const Chunk& chunk, std::uint64_t offset, std::size_t size_bytes,
                             std::byte* into) {
  ranges_.push_back({&chunk, offset, size_bytes, into, false});
  return ranges_.size() - 1;
}

std::size_t RangeReader::add_whole_file(const Chunk& chunk) {
  ranges_.push_back({&chunk, 0, encoded_bound(chunk.map->chunk_bytes()), nullptr, true});
  return ranges_.size() - 1;
}

void RangeReader::clear() {
  ranges_.clear();
  reads_.clear();
  first_chunks_.clear();
  scratch().ranges.release_if_large();
  auto& files = scratch().files;
  std::size_t kept_bytes = 0, kept = 0;
  while (kept < files.size() && (kept_bytes += files[kept].capacity()) < kKeptBufferBytes) ++kept;
  files.resize(kept);
}

void RangeReader::merge() {
  const bool is_slow = ranges_[0].chunk->map->is_slow();
  const auto gap_bytes = is_slow ? kSlowGapBytes : kLocalGapBytes;
  const auto merged_bytes = is_slow ? kSlowMergedBytes : kLocalMergedBytes;
  std::vector<Range*> sorted(ranges_.size());
  std::iota(sorted.begin(), sorted.end(), ranges_.data());
  std::sort(sorted.begin(), sorted.end(), [](const Range* a, const Range* b) {
    return std::tie(a->chunk->stored.version, a->offset) <
           std::tie(b->chunk->stored.version, b->offset);
  });
  std::size_t files = 0;
  for (Range* range : sorted) {
    const Stored& stored = range->chunk->stored;
    Read* last = reads_.empty() ? nullptr : &reads_.back();
    const std::uint64_t start = last ? last->offset : 0, end = last ? start + last->size_bytes : 0;
    const auto merged_end = std::max(end, range->offset + range->size_bytes);
    bool joins = last && !last->whole && !range->is_whole_file && last->version == stored.version &&
                 (last->name == &stored.name() || *last->name == stored.name());
    if (joins && (last->into || range->into)) {
      joins = last->into && range->offset == end && range->into == last->into + last->size_bytes;
    } else if (joins) {
      joins = range->offset <= end + gap_bytes && merged_end - start <= merged_bytes;
    }
    if (joins) {
      last->size_bytes = merged_end - start;
    } else {
      Read& read = reads_.emplace_back();
      read.name = &stored.name();
      read.version = stored.version;
      read.offset = static_cast<std::int64_t>(range->offset);
      read.size_bytes = range->size_bytes;
      read.into = range->into;
      if (range->is_whole_file) {
        if (files == scratch().files.size()) scratch().files.emplace_back();
        read.whole = &scratch().files[files++];
      } else if (stored.kind == Kind::kWholeFile) {
        read.file_bytes = range->chunk->map->chunk_bytes();
      }
      first_chunks_.push_back(range->chunk);
    }
    range->read = reads_.size() - 1;
  }
}

void RangeReader::run_reads() {
  Storage& storage = *first_chunks_[0]->map->storage();
  try {
    storage.read(reads_.data(), reads_.size());
  } catch (const std::exception&) {
    // Find the chunk to blame, where asking again is cheap.
    for (std::size_t i = 0; i < ranges_.size() && !storage.is_slow(); ++i) {
      const Range& range = ranges_[i];
      Read alone = reads_[range.read];
      alone.offset = static_cast<std::int64_t>(range.offset);
      alone.size_bytes = range.size_bytes;
      try {
        storage.read(&alone, 1);
      } catch (const std::exception&) {
        range.chunk->map->explain(range.chunk->number, &range.chunk->stored);
      }
    }
    first_chunks_[0]->map->explain(first_chunks_[0]->number);
  }
}

void RangeReader::read() {
  if (ranges_.empty()) return;
  merge();
  std::size_t scratch_bytes = 0;
  for (const Read& read : reads_) scratch_bytes += read.into || read.whole ? 0 : read.size_bytes;
  std::byte* next = scratch().ranges.resize(scratch_bytes);
  for (Read& read : reads_) {
    if (!read.into && !read.whole) read.into = std::exchange(next, next + read.size_bytes);
  }
  run_reads();
  std::uint64_t total_bytes = 0;
  for (const Read& read : reads_) {
    if (read.absent && !read.whole) throw FileChanged("'" + *read.name + "' was removed.");
    if (!read.absent) total_bytes += read.whole ? read.whole->size() : read.size_bytes;
  }
  counters_.bytes_read += total_bytes;
}

std::optional<ByteView> RangeReader::bytes(std::size_t number) const {
  const Range& range = ranges_[number];
  const Read& read = reads_[range.read];
  if (read.absent) return std::nullopt;
  if (read.whole) return read.whole->view();
  return ByteView{read.into + (range.offset - read.offset), range.size_bytes};
}

void fetch_chunks(const std::vector<Fetch>& fetches, ChunkCache& cache, Counters& counters,
                  const std::function<void(std::size_t, const std::byte*)>& done) {
  constexpr auto kNoRange = ~std::size_t{0};
  // Not this thread's own buffer: a library may call back into the engine.
  Buffer decoded = std::exchange(scratch().decoded, {});
  const auto target_of = [&](const Fetch& fetch) {
    return fetch.into ? fetch.into : decoded.resize(fetch.chunk->map->chunk_bytes());
  };
  RangeReader reader(counters);
  std::vector<std::size_t> ranges(fetches.size(), kNoRange);
  std::uint64_t decoded_bytes = 0;

  for (std::size_t i = 0; i < fetches.size(); ++i) {
    Chunk& chunk = *fetches[i].chunk;
    const ChunkMap& map = *chunk.map;
    std::byte* finished = nullptr;
    try {
      if (map.chunk_bytes() > kMaxChunkBytes) throw ReadError("it is over the limit of 4 GiB");
      map.locate(chunk.number, chunk.stored, cache, counters);
      if (chunk.stored.kind == Kind::kUnwritten) {
        fill_chunk(map, finished = target_of(fetches[i]));
      } else if (chunk.stored.kind == Kind::kFromLibrary) {
        map.read_from_library(chunk.number, finished = target_of(fetches[i]));
      } else if (is_streamed(chunk) && stream_chunk(chunk, target_of(fetches[i]), counters)) {
        finished = target_of(fetches[i]);
      } else if (chunk.stored.kind == Kind::kWholeFile) {
        ranges[i] = reader.add_whole_file(chunk);
      } else {
        ranges[i] = reader.add(chunk, chunk.stored.offset, chunk.stored.size_bytes, nullptr);
      }
    } catch (const std::exception&) {
      map.explain(chunk.number, &chunk.stored);
    }
    decoded_bytes += map.chunk_bytes();
    if (finished) done(i, finished);
  }

  reader.read();
  for (std::size_t i = 0; i < fetches.size(); ++i) {
    if (ranges[i] == kNoRange) continue;
    const Chunk& chunk = *fetches[i].chunk;
    const ChunkMap& map = *chunk.map;
    std::byte* target = target_of(fetches[i]);
    try {
      if (const auto bytes = reader.bytes(ranges[i])) {
        decode_chain(map.layout().stages, chunk.stored.skipped_stages, *bytes, target,
                     map.chunk_bytes());
      } else {
        fill_chunk(map, target);
      }
    } catch (const std::exception&) {
      map.explain(chunk.number, &chunk.stored);
    }
    done(i, target);
  }
  counters.bytes_decoded += decoded_bytes;
  reader.clear();
  decoded.release_if_large();
  scratch().decoded = std::move(decoded);
}

}  // namespace fastloader::read
