#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "os/os.h"

namespace fastloader::os {

void write_at(int descriptor, std::uint64_t offset, const std::byte* from, std::size_t size_bytes) {
  for (std::size_t done = 0; done < size_bytes;) {
    const auto position = static_cast<off_t>(offset + done);
    const ssize_t written = ::pwrite(descriptor, from + done, size_bytes - done, position);
    if (written < 0 && errno != EINTR) throw_errno("cannot write");
    if (written > 0) done += static_cast<std::size_t>(written);
  }
}

bool try_lock(const Descriptor& file) { return ::flock(file.number(), LOCK_EX | LOCK_NB) == 0; }

void unlock(const Descriptor& file) { ::flock(file.number(), LOCK_UN); }

}  // namespace fastloader::os
