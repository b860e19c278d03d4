#include "os/overlay.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace fastloader::os {

#ifdef __linux__

namespace {

constexpr int kWritable = PROT_READ | PROT_WRITE;
constexpr int kMostCopies = 8;
constexpr std::size_t kBlockBytes = 4096;

// A writer that was preempted may have woken between the copy and the new mapping.
void carry_over_late_writes(const Pages& pages, const std::vector<std::byte>& copied) {
  for (std::size_t start = 0; start < copied.size(); start += kBlockBytes) {
    const std::size_t end = std::min(start + kBlockBytes, copied.size());
    if (std::memcmp(pages.covered + start, &copied[start], end - start) == 0) continue;
    for (std::size_t i = start; i < end; ++i) {
      if (pages.covered[i] != copied[i]) pages.data[i] = pages.covered[i];
    }
  }
}

}  // namespace

bool lay_over(Pages& pages, int file, std::byte* file_data) {
  const std::size_t size = pages.size_bytes;
  std::vector<std::byte> copied(size);
  // With an old size of 0 this maps the same pages once more.
  void* covered = pages.is_mapping ? ::mremap(pages.data, 0, size, MREMAP_MAYMOVE) : nullptr;
  if (covered == MAP_FAILED) return false;
  for (int copies = 0; copies < kMostCopies; ++copies) {
    std::memcpy(copied.data(), pages.data, size);
    std::memcpy(file_data, copied.data(), size);
    if (std::memcmp(copied.data(), pages.data, size) == 0) break;
  }
  if (::mmap(pages.data, size, kWritable, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
    if (covered) ::munmap(covered, size);
    return false;
  }
  pages.covered = static_cast<std::byte*>(covered);
  if (covered) carry_over_late_writes(pages, copied);
  return true;
}

bool lift_overlay(Pages& pages) {
  const std::size_t size = pages.size_bytes;
  if (void* covered = std::exchange(pages.covered, nullptr)) {
    return ::mremap(covered, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.data) != MAP_FAILED;
  }
  constexpr int kFresh = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  return ::mmap(pages.data, size, kWritable, kFresh, -1, 0) != MAP_FAILED;
}

#else

// torch shares by name on macOS, and such a file starts with a header.
bool lay_over(Pages&, int, std::byte*) { return false; }

bool lift_overlay(Pages&) { return false; }

#endif

}  // namespace fastloader::os
