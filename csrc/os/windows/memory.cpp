// Shared memory is a section of the page file. A section cannot grow, and its pages cannot be
// given back one by one: they go when its last handle and view do.
#include <algorithm>

#include "os/windows/win32.h"

namespace fastloader::os {
namespace {

[[noreturn]] void throw_shortage(DWORD cause, std::uint64_t size_bytes) {
  throw_error(cause, "cannot allocate " + std::to_string(size_bytes) +
                         " bytes of shared memory, which count against the page file");
}

}  // namespace

std::size_t page_bytes() {
  static const std::size_t size = [] {
    SYSTEM_INFO system;
    ::GetSystemInfo(&system);
    return system.dwAllocationGranularity;
  }();
  return size;
}

std::uint64_t growth_limit_bytes() {
  static const std::uint64_t size = [] {
    MEMORYSTATUSEX memory{};
    memory.dwLength = sizeof memory;
    if (!::GlobalMemoryStatusEx(&memory)) throw_last_error("cannot tell the size of memory");
    return memory.ullTotalPhys / page_bytes() * page_bytes();
  }();
  return size;
}

Descriptor shared_memory(const char*, std::uint64_t size_bytes, Extent extent) {
  if (extent == Extent::kGrowing) size_bytes = std::max(size_bytes, growth_limit_bytes());
  const DWORD backing = extent == Extent::kWhole ? SEC_COMMIT : SEC_RESERVE;
  const HANDLE section = ::CreateFileMappingW(
      INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE | backing, static_cast<DWORD>(size_bytes >> 32),
      static_cast<DWORD>(size_bytes), nullptr);
  if (!section) throw_shortage(::GetLastError(), size_bytes);
  return own(section);
}

void reserve(const Descriptor& memory, std::uint64_t offset, std::uint64_t size_bytes) {
  const std::size_t lead = offset % page_bytes();
  // A page that is committed in one view is so in all, also once that view is gone.
  Mapping(memory, offset - lead, lead + size_bytes).commit(lead, size_bytes);
}

void discard(const Descriptor&, std::uint64_t, std::uint64_t) {}

Mapping::Mapping(const Descriptor& memory, std::uint64_t offset, std::size_t size_bytes,
                 Writes writes) {
  const DWORD access = writes == Writes::kShared ? FILE_MAP_WRITE : FILE_MAP_COPY;
  void* address = ::MapViewOfFile(handle_of(memory), access, static_cast<DWORD>(offset >> 32),
                                  static_cast<DWORD>(offset), size_bytes);
  if (!address) {
    // A view that ends beyond its section is refused as a denial of access.
    const DWORD cause = ::GetLastError();
    const bool is_beyond = offset + size_bytes > growth_limit_bytes();
    throw_error(is_beyond ? ERROR_NOT_ENOUGH_MEMORY : cause,
                "cannot map " + std::to_string(size_bytes) + " bytes of shared memory");
  }
  data_ = static_cast<std::byte*>(address);
  size_ = size_bytes;
}

Mapping::~Mapping() {
  if (data_) ::UnmapViewOfFile(data_);
}

void Mapping::commit(std::size_t offset, std::size_t size_bytes) const {
  if (size_bytes > 0 && !::VirtualAlloc(data_ + offset, size_bytes, MEM_COMMIT, PAGE_READWRITE)) {
    throw_shortage(::GetLastError(), size_bytes);
  }
}

void Mapping::prefault(std::size_t, std::size_t) const {}
void Mapping::discard(std::size_t, std::size_t) const {}

}  // namespace fastloader::os
