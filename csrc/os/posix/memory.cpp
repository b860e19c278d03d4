#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "os/os.h"
#include "os/posix/errors.h"

namespace fastloader::os {
namespace {

#ifdef FASTLOADER_LINUX
// Unlike shm_open, a memfd does not count against the size of /dev/shm.
Descriptor anonymous_file(const char* label) {
  const int number = ::memfd_create(label, MFD_CLOEXEC);
  if (number < 0) throw_errno("cannot create shared memory");
  return Descriptor(number);
}
#else
// A temporary file and not shm_open, whose objects macOS lets grow only once.
Descriptor anonymous_file(const char* label) {
  const char* folder = std::getenv("TMPDIR");
  std::string path = std::string(folder && *folder ? folder : "/tmp") + "/" + label + "-XXXXXX";
  const int number = ::mkstemp(path.data());
  if (number < 0) throw_errno("cannot create shared memory at " + path);
  ::unlink(path.c_str());
  ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return Descriptor(number);
}
#endif

[[noreturn]] void throw_shortage(std::uint64_t size_bytes) {
  const int cause = errno;
  std::string what = "cannot allocate " + std::to_string(size_bytes) + " bytes of shared memory";
  if (cause == EFBIG) what += ", which counts against the limit on a file's size (ulimit -f)";
  errno = cause;
  throw_errno(what);
}

void reserve_by_writing(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  static const char zeros[1 << 16] = {};
  for (std::uint64_t done = 0; done < size_bytes;) {
    const auto step = std::min<std::uint64_t>(sizeof zeros, size_bytes - done);
    const auto written = ::pwrite(file.number(), zeros, step, static_cast<off_t>(offset + done));
    if (written < 0 && errno != EINTR) throw_shortage(size_bytes);
    if (written > 0) done += static_cast<std::uint64_t>(written);
  }
}

}  // namespace

std::size_t page_bytes() {
  static const auto size = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return size;
}

std::uint64_t growth_limit_bytes() {
  rlimit limit;
  const bool has_limit = ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return has_limit ? limit.rlim_cur : UINT64_MAX;
}

// Every extent is a file of holes.
Descriptor shared_memory(const char* label, std::uint64_t size_bytes, Extent) {
  Descriptor file = anonymous_file(label);
  if (::ftruncate(file.number(), static_cast<off_t>(size_bytes)) != 0) throw_shortage(size_bytes);
  return file;
}

void Mapping::commit(std::size_t, std::size_t) const {}

Mapping::Mapping(const Descriptor& file, std::uint64_t offset, std::size_t size_bytes,
                 Writes writes) {
  const int sharing = writes == Writes::kShared ? MAP_SHARED : MAP_PRIVATE;
  void* address = ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, sharing, file.number(),
                         static_cast<off_t>(offset));
  if (address == MAP_FAILED) {
    throw_errno("cannot map " + std::to_string(size_bytes) + " bytes of shared memory");
  }
  data_ = static_cast<std::byte*>(address);
  size_ = size_bytes;
}

Mapping::~Mapping() {
  if (data_) ::munmap(data_, size_);
}

#ifdef FASTLOADER_LINUX

void reserve(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  // An interrupted call is undone whole, so a frequent signal would starve one large call.
  constexpr std::uint64_t kStepBytes = 4 << 20;
  for (std::uint64_t done = 0; done < size_bytes;) {
    const auto step = std::min(kStepBytes, size_bytes - done);
    const auto start = static_cast<off_t>(offset + done);
    if (::fallocate(file.number(), 0, start, static_cast<off_t>(step)) == 0) {
      done += step;
    } else if (errno == EOPNOTSUPP || errno == ENOSYS) {
      return reserve_by_writing(file, offset, size_bytes);
    } else if (errno != EINTR) {
      throw_shortage(size_bytes);
    }
  }
}

void discard(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  ::fallocate(file.number(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(size_bytes));
}

void Mapping::prefault(std::size_t offset, std::size_t size_bytes) const {
  // MADV_POPULATE_READ, Linux 5.14; older kernels refuse it. Shared memory needs no second fault
  // for a write, and reading maps many pages at a time.
  constexpr int kPopulateRead = 22;
  ::madvise(data_ + offset, size_bytes, kPopulateRead);
}

void Mapping::discard(std::size_t offset, std::size_t size_bytes) const {
  ::madvise(data_ + offset, size_bytes, MADV_REMOVE);
}

#else

void reserve(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  reserve_by_writing(file, offset, size_bytes);
}

void Mapping::prefault(std::size_t, std::size_t) const {}

// POSIX cannot punch holes: the space returns when the file is closed.
void discard(const Descriptor&, std::uint64_t, std::uint64_t) {}
void Mapping::discard(std::size_t, std::size_t) const {}

#endif

}  // namespace fastloader::os
