#include "sources/arrays/hdf5_index.h"

namespace fastloader::read {
namespace {

constexpr int kContinue = 0, kStop = 1;

struct Listing {
  const Hdf5Grid& grid;
  const ChunkTable& table;
  bool is_sound = true;
};

// H5D_chunk_iter_op_t, as it is since HDF5 1.14.1. `start` counts elements.
int note_chunk(const std::uint64_t* start, unsigned filter_mask, std::uint64_t offset,
               std::uint64_t size_bytes, void* data) {
  auto& [grid, table, is_sound] = *static_cast<Listing*>(data);
  std::uint64_t chunk = 0;
  for (std::size_t axis = 0; axis < grid.shape.size(); ++axis) {
    const auto length = static_cast<std::uint64_t>(grid.shape[axis]);
    const auto step = static_cast<std::uint64_t>(grid.chunk_shape[axis]);
    is_sound &= start[axis] < length && start[axis] % step == 0;
    chunk = chunk * ((length + step - 1) / step) + start[axis] / step;
  }
  is_sound &= chunk < table.word_count / 2 - 1 && size_bytes >> ChunkTable::kSizeBits == 0;
  if (!is_sound) return kStop;
  std::uint64_t* entry = table.words + 2 * (chunk + 1);
  is_sound = entry[1] == 0 && size_bytes > 0;
  // HDF5 numbers filters in the order of writing, and stages are in the order of reading.
  std::uint64_t skipped = 0;
  for (std::size_t i = 0; i < grid.filters; ++i) skipped = skipped << 1 | (filter_mask >> i & 1);
  entry[0] = offset;
  entry[1] = size_bytes | skipped << ChunkTable::kSizeBits;
  return is_sound ? kContinue : kStop;
}

}  // namespace

bool list_hdf5_chunks(const std::string& library, std::int64_t dataset_id, const Hdf5Grid& grid,
                      const ChunkTable& table) {
  using Iterate = int (*)(std::int64_t, std::int64_t, decltype(&note_chunk), void*);
  constexpr std::int64_t kDefaultProperties = 0;
  const auto iterate = reinterpret_cast<Iterate>(os::library_symbol(library, "H5Dchunk_iter"));
  Listing listing{grid, table};
  return iterate && iterate(dataset_id, kDefaultProperties, note_chunk, &listing) >= 0 &&
         listing.is_sound;
}

}  // namespace fastloader::read
