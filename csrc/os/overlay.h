// Turns memory that is in use into a view of a file, without changing its address or its bytes.
#pragma once

#include <cstddef>

namespace fastloader::os {

// Whole pages that the caller owns. They are either private or a shared mapping.
struct Pages {
  std::byte* data;
  std::size_t size_bytes;
  bool is_mapping;
  std::byte* covered = nullptr;  // Under an overlay: a mapping's own pages, at another address.
};

// Copies the bytes into `file`, which is mapped at `file_data`, and maps that over them. Other
// threads may go on reading, and may finish one pass of writes. Returns false, with the pages as
// they were, where the system cannot do that.
bool lay_over(Pages& pages, int file, std::byte* file_data);

// Undoes it, and loses the bytes. If this returns false, the pages must never be used again.
bool lift_overlay(Pages& pages);

}  // namespace fastloader::os
