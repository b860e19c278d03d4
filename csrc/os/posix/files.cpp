#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <ctime>

#include "os/os.h"
#include "os/posix/errors.h"
#include "os/private_descriptors.h"

#ifdef __linux__
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#endif

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

namespace fastloader::os {
namespace {

std::uint64_t nanoseconds(const timespec& time) {
  return static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
         static_cast<std::uint64_t>(time.tv_nsec);
}

FileStatus to_status(const struct stat& status) {
  return {static_cast<std::uint64_t>(status.st_size), static_cast<std::uint64_t>(status.st_dev),
          static_cast<std::uint64_t>(status.st_ino), nanoseconds(status.st_mtim),
          nanoseconds(status.st_ctim)};
}

bool means_absent(int error) { return error == ENOENT || error == ENOTDIR; }

}  // namespace

bool is_relative(const std::string& path) { return path[0] != '/'; }

void close_descriptor(int number) { ::close(number); }

std::optional<FileStatus> status_of(const std::string& path) {
  struct stat status;
  if (::stat(path.c_str(), &status) == 0) return to_status(status);
  if (means_absent(errno)) return std::nullopt;
  throw_errno("cannot examine the file");
}

FileStatus status_of(int descriptor) {
  struct stat status;
  if (::fstat(descriptor, &status) != 0) throw_errno("cannot examine the file");
  return to_status(status);
}

bool is_behind_broken_link(std::string path) {
  struct stat status;
  while (::lstat(path.c_str(), &status) != 0) {
    const auto slash = path.rfind('/');
    if (slash == std::string::npos) return false;
    path.resize(slash);
  }
  return S_ISLNK(status.st_mode) && !status_of(path);
}

std::uint64_t file_clock_ns() {
  timespec now;
#ifdef __linux__
  ::clock_gettime(CLOCK_REALTIME_COARSE, &now);
#else
  ::clock_gettime(CLOCK_REALTIME, &now);
#endif
  return nanoseconds(now);
}

#ifdef __linux__

// These file systems have had "multigrain" stamps since Linux 6.13.
bool stamps_every_write(const std::string& path) {
  constexpr std::uint32_t kXfs = 0x58465342;
  utsname system;
  std::pair release{0, 0};
  struct statfs drive;
  if (::uname(&system) != 0 ||
      std::sscanf(system.release, "%d.%d", &release.first, &release.second) != 2 ||
      release < std::pair{6, 13} || ::statfs(path.c_str(), &drive) != 0) {
    return false;
  }
  const auto type = static_cast<std::uint32_t>(drive.f_type);
  return type == EXT4_SUPER_MAGIC || type == kXfs || type == BTRFS_SUPER_MAGIC ||
         type == TMPFS_MAGIC;
}

#else

bool stamps_every_write(const std::string&) { return false; }

#endif

Descriptor open_to_read(const std::string& path) {
  for (;;) {
    // O_NONBLOCK does nothing to a regular file, and keeps a named pipe from hanging us.
    const int number = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (number >= 0) return Descriptor(number);
    if (means_absent(errno)) return {};
    if (errno != EINTR) throw_errno("cannot open the file");
  }
}

Descriptor duplicate(int descriptor) {
  const int number = ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (number < 0) throw_errno("cannot duplicate a descriptor");
  return Descriptor(number);
}

std::size_t read_at(int descriptor, std::uint64_t offset, std::byte* into, std::size_t size_bytes) {
  constexpr std::size_t kLargestCall = 1 << 30;  // macOS refuses 2 GiB.
  std::size_t done = 0;
  while (done < size_bytes) {
    const auto got = ::pread(descriptor, into + done, std::min(size_bytes - done, kLargestCall),
                             static_cast<off_t>(offset + done));
    if (got == 0) break;
    if (got > 0) {
      done += static_cast<std::size_t>(got);
    } else if (errno != EINTR) {
      throw_errno("cannot read the file");
    }
  }
  return done;
}

#if defined(FASTLOADER_LINUX) && defined(RWF_NOWAIT)

std::size_t read_cached_at(int descriptor, std::uint64_t offset, std::byte* into,
                           std::size_t size_bytes) {
  const iovec range{into, size_bytes};
  const auto got = ::preadv2(descriptor, &range, 1, static_cast<off_t>(offset), RWF_NOWAIT);
  return got > 0 ? static_cast<std::size_t>(got) : 0;
}

void will_read(int descriptor, std::uint64_t offset, std::size_t size_bytes) {
  ::posix_fadvise(descriptor, static_cast<off_t>(offset), static_cast<off_t>(size_bytes),
                  POSIX_FADV_WILLNEED);
}

#else

std::size_t read_cached_at(int, std::uint64_t, std::byte*, std::size_t) { return 0; }

void will_read(int, std::uint64_t, std::size_t) {}

#endif

void write_at(int descriptor, std::uint64_t offset, const std::byte* from, std::size_t size_bytes) {
  for (std::size_t done = 0; done < size_bytes;) {
    const auto position = static_cast<off_t>(offset + done);
    const ssize_t written = ::pwrite(descriptor, from + done, size_bytes - done, position);
    if (written < 0 && errno != EINTR) throw_errno("cannot write");
    if (written > 0) done += static_cast<std::size_t>(written);
  }
}

std::optional<Descriptor> try_lock_folder(const std::string& folder) {
  Descriptor opened = open_to_read(folder);
  if (opened && ::flock(opened.number(), LOCK_EX | LOCK_NB) != 0) return std::nullopt;
  return opened;
}

// Closing is not enough: a child forked meanwhile has a copy of the descriptor.
void unlock_folder(Descriptor lock) {
  if (lock) ::flock(lock.number(), LOCK_UN);
}

bool unshare_descriptors() {
#if defined(__SANITIZE_THREAD__)
  return true;  // The sanitizer would take equal numbers in two tables for one descriptor.
#elif defined(__linux__)
  // close_range() and CLOSE_RANGE_UNSHARE, which older headers lack. Only the streams are copied.
  constexpr long kCloseRange = 436;
  constexpr unsigned kUnshare = 2;
  return ::syscall(kCloseRange, 3u, ~0u, kUnshare) == 0;
#else
  return false;
#endif
}

std::size_t open_files_allowed() {
  rlimit limit;
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) throw_errno("cannot read the descriptor limit");
  return static_cast<std::size_t>(std::clamp<rlim_t>(limit.rlim_cur / 16, 1, 128));
}

void* library_symbol(const std::string& library, const char* name) {
  void* handle = ::dlopen(library.c_str(), RTLD_LAZY | RTLD_LOCAL);
  return handle ? ::dlsym(handle, name) : nullptr;
}

}  // namespace fastloader::os
