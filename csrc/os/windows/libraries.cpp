#include <algorithm>

#include "os/windows/win32.h"

namespace fastloader::os {
namespace {

void* exported(HMODULE module, const char* name) {
  return module ? reinterpret_cast<void*>(::GetProcAddress(module, name)) : nullptr;
}

// Unlike dlsym, GetProcAddress does not look in the libraries that a module imports.
void* imported(HMODULE module, const char* name) {
  const auto* base = reinterpret_cast<const char*>(module);
  const auto* start = reinterpret_cast<const IMAGE_DOS_HEADER*>(base);
  const auto* headers = reinterpret_cast<const IMAGE_NT_HEADERS*>(base + start->e_lfanew);
  const auto& table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT];
  if (table.Size == 0) return nullptr;
  const auto* entry = reinterpret_cast<const IMAGE_IMPORT_DESCRIPTOR*>(base + table.VirtualAddress);
  for (; entry->Name != 0; ++entry) {
    // By the address of an imported function, since two loaded libraries may have one name.
    const auto function = *reinterpret_cast<const LPCWSTR*>(base + entry->FirstThunk);
    HMODULE library = nullptr;
    ::GetModuleHandleExW(
        GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
        function, &library);
    if (void* found = function ? exported(library, name) : nullptr) return found;
  }
  return nullptr;
}

}  // namespace

void* library_symbol(const std::string& library, const char* name) {
  std::wstring path = widen(library);
  std::replace(path.begin(), path.end(), L'/', L'\\');
  // As Python loads an extension. These flags refuse a name that is not a whole path.
  const HMODULE module = ::LoadLibraryExW(
      path.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR);
  if (!module) return nullptr;
  void* const found = exported(module, name);
  return found ? found : imported(module, name);
}

}  // namespace fastloader::os
