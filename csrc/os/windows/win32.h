// What the files of the Windows implementation share. They use the Win32 API alone, and no
// descriptor of a C runtime: the extension may have another runtime than Python's.
#pragma once

#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "os/os.h"

namespace fastloader::os {

// Handles have 32 significant bits.
inline HANDLE handle_of(int number) {
  return reinterpret_cast<HANDLE>(static_cast<std::intptr_t>(number));
}
inline HANDLE handle_of(const Descriptor& descriptor) { return handle_of(descriptor.number()); }

// Empty for either value by which a call says that it failed.
inline Descriptor own(HANDLE handle) {
  if (handle == nullptr || handle == INVALID_HANDLE_VALUE) return {};
  return Descriptor(static_cast<int>(reinterpret_cast<std::intptr_t>(handle)));
}

[[noreturn]] void throw_error(DWORD code, const std::string& what);
// Not a std::string, since making one may change the last error.
[[noreturn]] inline void throw_last_error(const char* what) { throw_error(::GetLastError(), what); }

// From what os.fsencode gives: UTF-8, with any lone surrogate encoded like a letter.
std::wstring widen(const std::string& path);

}  // namespace fastloader::os
