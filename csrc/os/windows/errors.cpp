#include <iterator>
#include <system_error>

#include "os/windows/win32.h"

namespace fastloader::os {
namespace {

// Not std::system_category, whose messages are in the code page of the user's language.
class WindowsErrors final : public std::error_category {
 public:
  const char* name() const noexcept override { return "Windows"; }

  std::string message(int code) const override {
    wchar_t wide[512];
    char text[3 * std::size(wide)];
    const DWORD flags =
        FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    const DWORD length = ::FormatMessageW(flags, nullptr, static_cast<DWORD>(code), 0, wide,
                                          static_cast<DWORD>(std::size(wide)), nullptr);
    const int size = ::WideCharToMultiByte(CP_UTF8, 0, wide, static_cast<int>(length), text,
                                           sizeof text, nullptr, nullptr);
    return std::string(text, static_cast<std::size_t>(size)) + "(WinError " + std::to_string(code) +
           ")";
  }

  std::error_condition default_error_condition(int code) const noexcept override {
    switch (code) {
      case ERROR_FILE_NOT_FOUND:
      case ERROR_PATH_NOT_FOUND:
        return std::errc::no_such_file_or_directory;
      case ERROR_ACCESS_DENIED:
      case ERROR_SHARING_VIOLATION:
      case ERROR_LOCK_VIOLATION:
        return std::errc::permission_denied;
      case ERROR_TOO_MANY_OPEN_FILES:
        return std::errc::too_many_files_open;
      case ERROR_NOT_ENOUGH_MEMORY:
      case ERROR_OUTOFMEMORY:
      case ERROR_COMMITMENT_LIMIT:
      case ERROR_NO_SYSTEM_RESOURCES:
        return std::errc::not_enough_memory;
      case ERROR_DISK_FULL:
      case ERROR_HANDLE_DISK_FULL:
        return std::errc::no_space_on_device;
      case ERROR_INVALID_HANDLE:
        return std::errc::bad_file_descriptor;
      default:
        return std::errc::io_error;
    }
  }
};

}  // namespace

void throw_error(DWORD code, const std::string& what) {
  static const auto* const errors = new WindowsErrors;  // Threads may throw while the program ends.
  throw std::system_error(static_cast<int>(code), *errors, what);
}

}  // namespace fastloader::os
