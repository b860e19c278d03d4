#include "sources/arrays/array_chunk.h"

#include <algorithm>
#include "os/os.h"

namespace fastloader::read {
namespace {

using Kind = Stored::Kind;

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

}  // namespace

void ArrayChunk::identify(Lookup& lookup, Counters& counters) {
  try {
    if (lookup.map != map) lookup = map->begin();
    lookup.map = map;
    stored = map->identify(number, lookup);
    if (map->is_read_in_place()) map->locate(number, stored, *cache_, counters);
  } catch (const std::exception&) {
    blame(describe());
  }
}

File ArrayChunk::file() const {
  const bool is_exact = stored.kind == Kind::kWholeFile && map->layout().stages.empty();
  return {map->storage(), &stored.name(), stored.version, is_exact ? map->chunk_bytes() : 0};
}

std::string ArrayChunk::describe() const {
  Extents position;
  map->coordinates(number, position.data());
  std::string text = "chunk (";
  for (std::size_t axis = 0; axis < map->grid().size(); ++axis) {
    text += (axis ? ", " : "") + std::to_string(position[axis]);
  }
  text += ") of " + map->layout().name;
  return stored.own_name.empty() ? text : text + ", in " + in_quotes(stored.own_name);
}

void ArrayChunk::request(ReadBatch& reads, Counters& counters) {
  map->locate(number, stored, *cache_, counters);
  if (is_streamed()) return;
  if (stored.kind == Kind::kWholeFile) {
    range_ = reads.add_whole(file(), encoded_bound(size_bytes()), this);
  } else if (stored.kind == Kind::kRange) {
    range_ = reads.add(file(), stored.offset, stored.size_bytes, nullptr, this);
  }
}

void ArrayChunk::decode(const ReadBatch& reads, std::byte* into, Counters& counters) {
  if (stored.kind == Kind::kUnwritten) {
    fill_chunk(*map, into);
  } else if (stored.kind == Kind::kFromLibrary) {
    map->read_from_library(number, into);
  } else if (is_streamed()) {
    stream(into, counters);
  } else {
    decode_chain(map->layout().stages, stored.skipped_stages, reads.bytes(range_), into,
                 size_bytes());
  }
  counters.bytes_decoded += size_bytes();
}

// A large zstd chunk is decoded while it is read, so that its packed bytes are never in memory
// as a whole, outside the budget.
bool ArrayChunk::is_streamed() const {
  const auto& stages = map->layout().stages;
  return size_bytes() > (2 << 20) && stages.size() == 1 && stages[0].codec == Codec::kZstd &&
         stored.skipped_stages == 0 && !is_slow() &&
         (stored.kind == Kind::kRange || stored.kind == Kind::kWholeFile);
}

void ArrayChunk::stream(std::byte* into, Counters& counters) const {
  const std::uint64_t stored_bytes =
      stored.kind == Kind::kRange ? stored.size_bytes
                                  : map->storage()->file_bytes(stored.name(), stored.version);
  auto& part = FASTLOADER_PER_THREAD(Buffer);
  std::uint64_t done = 0;
  const auto next_part = [&] {
    part.resize(std::min<std::uint64_t>(ReadBatch::round_bytes(false), stored_bytes - done));
    Read read{&stored.name(), stored.version, static_cast<std::int64_t>(stored.offset + done),
              part.size(), part.data()};
    if (read.size_bytes > 0) map->storage()->read(&read, 1);
    done += read.size_bytes;
    return part.view();
  };
  decode_zstd_parts(next_part, into, size_bytes());
  counters.bytes_read += done;
}

}  // namespace fastloader::read
