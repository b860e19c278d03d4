// The limit for small deflate chunks: a decoder alone, on bytes that are already in memory.
// From Python, the call would cost as much as the work.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <vector>

extern "C" int zng_uncompress(char*, std::size_t*, const char*, std::size_t);

// With the libdeflate in `library`, or with zlib-ng if that is null.
extern "C" int inflate_all(const char* library, const char* packed, const std::int64_t* offsets,
                           const std::int64_t* order, std::int64_t count, std::size_t chunk_bytes) {
  std::vector<char> chunk(chunk_bytes);
  int failures = 0;
  if (!library) {
    for (const std::int64_t* number = order; number < order + count; ++number) {
      failures += zng_uncompress(chunk.data(), &chunk_bytes, packed + offsets[*number],
                                 offsets[*number + 1] - offsets[*number]) != 0;
    }
    return failures;
  }
  void* handle = dlopen(library, RTLD_NOW);
  using Inflate = int (*)(void*, const void*, std::size_t, void*, std::size_t, std::size_t*);
  const auto inflate = reinterpret_cast<Inflate>(dlsym(handle, "libdeflate_zlib_decompress"));
  void* state = reinterpret_cast<void* (*)()>(dlsym(handle, "libdeflate_alloc_decompressor"))();
  for (const std::int64_t* number = order; number < order + count; ++number) {
    failures += inflate(state, packed + offsets[*number], offsets[*number + 1] - offsets[*number],
                        chunk.data(), chunk_bytes, nullptr) != 0;
  }
  reinterpret_cast<void (*)(void*)>(dlsym(handle, "libdeflate_free_decompressor"))(state);
  return failures;
}
