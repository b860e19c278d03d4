#pragma once

#include <system_error>

#include "read/storage.h"

namespace fastloader::storage {

// Reads from a local storage, whose errors give a cause but no file, and adds the file.
inline void read_naming_files(read::Storage& storage, read::Read* reads, std::size_t count) {
  try {
    return storage.read(reads, count);
  } catch (const std::runtime_error&) {
    // Asking again, one by one, finds the file to blame.
  }
  for (read::Read* one = reads; one != reads + count; ++one) {
    const std::string failure = "Cannot read '" + *one->name + "'";
    try {
      storage.read(one, 1);
    } catch (const read::FileChanged& error) {
      throw read::FileChanged(failure + ": " + error.what() + ".");
    } catch (const read::ReadError& error) {
      throw read::ReadError(failure + ": " + error.what() + ".");
    } catch (const std::system_error& error) {
      throw std::system_error(error.code(), failure);
    }
  }
}

}  // namespace fastloader::storage
