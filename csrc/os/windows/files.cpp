#include <algorithm>

#include "os/private_descriptors.h"
#include "os/windows/win32.h"

namespace fastloader::os {
namespace {

constexpr std::size_t kLargestCall = 16 << 20;  // Network drives refuse much larger ones.
constexpr std::uint64_t kTimeUnitNs = 100;

// Not ERROR_BAD_NETPATH or ERROR_NOT_READY: a drive that is out of reach proves nothing.
bool means_absent(DWORD error) {
  return error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND ||
         error == ERROR_INVALID_NAME;
}

Descriptor open_if_there(const std::string& path, DWORD access, const char* what) {
  const std::wstring wide = widen(path);
  // Unless it is overlapped, threads would read it one at a time.
  const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  const HANDLE file = ::CreateFileW(wide.c_str(), access, sharing, nullptr, OPEN_EXISTING,
                                    FILE_FLAG_BACKUP_SEMANTICS | FILE_FLAG_OVERLAPPED, nullptr);
  if (file == INVALID_HANDLE_VALUE && !means_absent(::GetLastError())) throw_last_error(what);
  return own(file);
}

std::uint64_t joined(DWORD high, DWORD low) { return std::uint64_t{high} << 32 | low; }

OVERLAPPED at(std::uint64_t offset) {
  OVERLAPPED place{};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return place;
}

// For this thread to wait for its own read on, and not for another's of the same file.
HANDLE read_event() {
  auto& event = FASTLOADER_PER_THREAD(Descriptor);
  if (!event) event = own(::CreateEventW(nullptr, /*bManualReset=*/TRUE, FALSE, nullptr));
  if (!event) throw_last_error("cannot read the file");
  return handle_of(event);
}

DWORD step_of(std::size_t left_bytes) {
  return static_cast<DWORD>(std::min(left_bytes, kLargestCall));
}

}  // namespace

std::wstring widen(const std::string& path) {
  std::wstring wide;
  for (std::size_t i = 0; i < path.size();) {
    const auto lead = static_cast<unsigned char>(path[i++]);
    const int more = lead < 0x80 ? 0 : lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
    std::uint32_t letter = more ? lead & (0x3f >> more) : lead;
    for (int n = 0; n < more && i < path.size(); ++n) letter = letter << 6 | (path[i++] & 0x3f);
    if (letter >= 0x10000) {
      wide += static_cast<wchar_t>(0xd800 + ((letter - 0x10000) >> 10));
      letter = 0xdc00 + (letter & 0x3ff);
    }
    wide += static_cast<wchar_t>(letter);
  }
  return wide;
}

bool is_relative(const std::string& path) {
  return path[0] != '/' && path[0] != '\\' && (path.empty() || path[1] != ':');
}

void close_descriptor(int number) { ::CloseHandle(handle_of(number)); }

std::optional<FileStatus> status_of(const std::string& path) {
  const Descriptor file = open_if_there(path, FILE_READ_ATTRIBUTES, "cannot examine the file");
  if (!file) return std::nullopt;
  return status_of(file.number());
}

FileStatus status_of(int descriptor) {
  BY_HANDLE_FILE_INFORMATION file;
  FILE_BASIC_INFO times;
  if (!::GetFileInformationByHandle(handle_of(descriptor), &file) ||
      !::GetFileInformationByHandleEx(handle_of(descriptor), FileBasicInfo, &times, sizeof times)) {
    throw_last_error("cannot examine the file");
  }
  return {joined(file.nFileSizeHigh, file.nFileSizeLow), file.dwVolumeSerialNumber,
          joined(file.nFileIndexHigh, file.nFileIndexLow),
          kTimeUnitNs * static_cast<std::uint64_t>(times.LastWriteTime.QuadPart),
          kTimeUnitNs * static_cast<std::uint64_t>(times.ChangeTime.QuadPart)};
}

bool is_behind_broken_link(std::string path) {
  DWORD attributes;  // Of a link itself, and not of its target.
  while ((attributes = ::GetFileAttributesW(widen(path).c_str())) == INVALID_FILE_ATTRIBUTES) {
    const auto slash = path.rfind('/');
    if (slash == std::string::npos) return false;
    path.resize(slash);
  }
  return (attributes & FILE_ATTRIBUTE_REPARSE_POINT) && !status_of(path);
}

std::uint64_t file_clock_ns() {
  FILETIME now;
  ::GetSystemTimeAsFileTime(&now);
  return kTimeUnitNs * joined(now.dwHighDateTime, now.dwLowDateTime);
}

bool stamps_every_write(const std::string&) { return false; }

Descriptor open_to_read(const std::string& path) {
  return open_if_there(path, GENERIC_READ, "cannot open the file");
}

Descriptor duplicate(int descriptor) {
  HANDLE copy;
  const HANDLE self = ::GetCurrentProcess();
  if (!::DuplicateHandle(self, handle_of(descriptor), self, &copy, 0, FALSE,
                         DUPLICATE_SAME_ACCESS)) {
    throw_last_error("cannot duplicate a handle");
  }
  return own(copy);
}

std::size_t read_at(int descriptor, std::uint64_t offset, std::byte* into, std::size_t size_bytes) {
  std::size_t done = 0;
  for (DWORD got = 1; got > 0 && done < size_bytes; done += got) {
    OVERLAPPED place = at(offset + done);
    place.hEvent = read_event();
    if (!::ReadFile(handle_of(descriptor), into + done, step_of(size_bytes - done), &got, &place) &&
        (::GetLastError() != ERROR_IO_PENDING ||
         !::GetOverlappedResult(handle_of(descriptor), &place, &got, TRUE))) {
      if (::GetLastError() == ERROR_HANDLE_EOF) break;
      throw_last_error("cannot read the file");
    }
  }
  return done;
}

// Windows cannot tell what is in memory, and takes no advice on a range.
std::size_t read_cached_at(int, std::uint64_t, std::byte*, std::size_t) { return 0; }
void will_read(int, std::uint64_t, std::size_t) {}

void write_at(int descriptor, std::uint64_t offset, const std::byte* from, std::size_t size_bytes) {
  DWORD written = 0;
  for (std::size_t done = 0; done < size_bytes; done += written) {
    OVERLAPPED place = at(offset + done);
    const DWORD step = step_of(size_bytes - done);
    if (!::WriteFile(handle_of(descriptor), from + done, step, &written, &place)) {
      throw_last_error("cannot write");
    }
  }
}

// A folder takes no lock, so the lock is a file in it that only one party can have open.
std::optional<Descriptor> try_lock_folder(const std::string& folder) {
  const std::wstring path = widen(folder + "/lock");
  const HANDLE file = ::CreateFileW(path.c_str(), GENERIC_READ, 0, nullptr, OPEN_ALWAYS,
                                    FILE_FLAG_OPEN_REPARSE_POINT, nullptr);
  if (file == INVALID_HANDLE_VALUE && ::GetLastError() == ERROR_SHARING_VIOLATION) {
    return std::nullopt;
  }
  return own(file);
}

void unlock_folder(Descriptor) {}

// A lock belongs to its handle, so there is nothing to keep apart.
bool unshare_descriptors() { return true; }

std::size_t open_files_allowed() { return 128; }

}  // namespace fastloader::os
