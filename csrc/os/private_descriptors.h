// On POSIX, closing a file ends every `fcntl` lock on it that was taken through the same table of
// descriptors. A thread that opens files on a guess therefore needs a table of its own.
#pragma once

namespace fastloader::os {

// From now on, the calling thread can close any file without ending a lock of the program's. It
// cannot pass descriptors to other threads, or use theirs. False where the system has no such way.
[[nodiscard]] bool use_private_descriptors();

// The system's part of that.
bool unshare_descriptors();

}  // namespace fastloader::os
