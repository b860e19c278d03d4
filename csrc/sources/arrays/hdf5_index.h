// Lists the chunks of an HDF5 dataset with the HDF5 library that h5py has loaded. A callback in
// C++ is many times quicker than one in Python.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "sources/arrays/chunk_map.h"

namespace fastloader::read {

struct Hdf5Grid {
  std::vector<std::int64_t> shape, chunk_shape;
  std::size_t filters = 0;
};

// Fills the entries of a zeroed table, and leaves its state alone. False if the library has no
// such function, fails, or lists a chunk twice or off the grid. The caller holds h5py's lock.
bool list_hdf5_chunks(const std::string& library, std::int64_t dataset_id, const Hdf5Grid& grid,
                      const ChunkTable& table);

}  // namespace fastloader::read
