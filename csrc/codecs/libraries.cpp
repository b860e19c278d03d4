// Blosc, zstd, LZ4 and zlib-ng are linked from the blosc2 wheel's archive, which has headers for
// Blosc alone. libdeflate and Brotli are loaded at run time.
#include "codecs/libraries.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>

#include "os/compiler.h"
#include "os/os.h"

#ifdef FASTLOADER_HAS_BLOSC2
#include <b2nd.h>
#include <blosc2.h>

extern "C" {
struct ZSTD_DCtx_s;
struct ZstdInput {
  const void* data;
  std::size_t size, position;
};
struct ZstdOutput {
  void* data;
  std::size_t size, position;
};
ZSTD_DCtx_s* ZSTD_createDCtx();
std::size_t ZSTD_freeDCtx(ZSTD_DCtx_s*);
std::size_t ZSTD_DCtx_setParameter(ZSTD_DCtx_s*, int parameter, int value);
std::size_t ZSTD_decompressDCtx(ZSTD_DCtx_s*, void*, std::size_t, const void*, std::size_t);
std::size_t ZSTD_decompressStream(ZSTD_DCtx_s*, ZstdOutput*, ZstdInput*);
unsigned ZSTD_isError(std::size_t);
const char* ZSTD_getErrorName(std::size_t);
int LZ4_decompress_safe(const char*, char*, int input_size, int capacity);
std::int32_t zng_uncompress(std::uint8_t*, std::size_t*, const std::uint8_t*, std::size_t);
}
#endif

namespace fastloader::read {
namespace {

struct Libdeflate {
  using Decompress = int (*)(void*, const void*, std::size_t, void*, std::size_t,
                             std::size_t* consumed, std::size_t* produced);
  void* (*allocate)();
  void (*free)(void*);
  Decompress zlib, gzip, raw;
  std::uint32_t (*crc32)(std::uint32_t, const void*, std::size_t);
};

std::atomic<const Libdeflate*> libdeflate{nullptr};

struct FreeDecompressor {
  void operator()(void* state) const { libdeflate.load()->free(state); }
};

struct Brotli {
  void* (*create)(void*, void*, void*);
  void (*destroy)(void*);
  int (*set_parameter)(void*, int parameter, std::uint32_t value);
  int (*decompress)(void*, std::size_t*, const std::byte**, std::size_t*, std::byte**,
                    std::size_t*);
};

std::atomic<const Brotli*> brotli{nullptr};

template <class Function>
bool find(const std::string& library, Function& function, const char* name) {
  function = reinterpret_cast<Function>(os::library_symbol(library, name));
  return function != nullptr;
}

std::size_t inflate_with(const Libdeflate& library, Codec wrapper, ByteView input,
                         std::byte* output, std::size_t capacity) {
  constexpr int kInsufficientSpace = 3;
  auto& state = FASTLOADER_PER_THREAD(std::unique_ptr<void, FreeDecompressor>);
  if (!state) state.reset(library.allocate());
  if (!state) throw std::bad_alloc();
  const auto decompress = wrapper == Codec::kZlib   ? library.zlib
                          : wrapper == Codec::kGzip ? library.gzip
                                                    : library.raw;
  std::size_t total = 0;
  do {  // A gzip file may be several members end to end, and padded with zeros.
    std::size_t consumed = 0, produced = 0;
    const int status = decompress(state.get(), input.data, input.size, output + total,
                                  capacity - total, &consumed, &produced);
    if (status == kInsufficientSpace) throw_too_long("deflate");
    if (status != 0) throw_damaged("deflate");
    total += produced;
    input = {input.data + consumed, input.size - consumed};
  } while (wrapper == Codec::kGzip && input.size > 0 && input.data[0] != std::byte{0});
  return total;
}

}  // namespace

void throw_damaged(const char* codec, const std::string& detail) {
  throw ReadError(std::string("its ") + codec + " data is damaged" +
                  (detail.empty() ? "" : " (" + detail + ")"));
}

void throw_too_long(const char* codec) { throw_damaged(codec, "it decodes to too many bytes"); }

void throw_wrong_size(std::size_t size_bytes, std::size_t expected_bytes) {
  throw ReadError("it is damaged: it holds " + std::to_string(size_bytes) + " bytes in place of " +
                  std::to_string(expected_bytes));
}

bool load_libdeflate(const std::string& library) {
  if (libdeflate.load()) return true;
  Libdeflate found{};
  if (!find(library, found.allocate, "libdeflate_alloc_decompressor") ||
      !find(library, found.free, "libdeflate_free_decompressor") ||
      !find(library, found.zlib, "libdeflate_zlib_decompress_ex") ||
      !find(library, found.gzip, "libdeflate_gzip_decompress_ex") ||
      !find(library, found.raw, "libdeflate_deflate_decompress_ex") ||
      !find(library, found.crc32, "libdeflate_crc32") ||
      found.crc32(0, "123456789", 9) != 0xcbf43926) {
    return false;
  }
  libdeflate.store(new Libdeflate(found));
  return true;
}

bool load_brotli(const std::string& library) {
  Brotli found{};
  if (!brotli.load() && find(library, found.create, "BrotliDecoderCreateInstance") &&
      find(library, found.destroy, "BrotliDecoderDestroyInstance") &&
      find(library, found.set_parameter, "BrotliDecoderSetParameter") &&
      find(library, found.decompress, "BrotliDecoderDecompressStream")) {
    brotli.store(new Brotli(found));
  }
  return brotli.load() != nullptr;
}

std::size_t decode_brotli(ByteView input, std::byte* output, std::size_t capacity) {
  constexpr int kSuccess = 1, kNeedsMoreOutput = 3, kLargeWindow = 1;
  const auto* library = brotli.load();
  if (!library) throw NoDecoder("Brotli");
  const std::unique_ptr<void, void (*)(void*)> state(library->create({}, {}, {}), library->destroy);
  if (!state) throw std::bad_alloc();
  library->set_parameter(state.get(), kLargeWindow, 1);  // ArrayRecord's window_log above 24.
  std::size_t room = capacity;
  const int status = library->decompress(state.get(), &input.size, &input.data, &room, &output, {});
  if (status == kNeedsMoreOutput) throw_too_long("Brotli");
  if (status != kSuccess) throw_damaged("Brotli");
  return capacity - room;
}

std::uint32_t crc32(ByteView bytes) {
  const auto* library = libdeflate.load();
  if (!library) throw NoDecoder("CRC-32");
  return library->crc32(0, bytes.data, bytes.size);
}

std::size_t inflate(Codec wrapper, ByteView input, std::byte* output, std::size_t capacity) {
  const auto* library = libdeflate.load();
#ifdef FASTLOADER_HAS_BLOSC2
  // libdeflate copies matches byte by byte near the end of its input. Where a few bytes stand for
  // many (masks, sprites), that is most of the chunk, and zlib-ng is 2 to 5 times as fast.
  const bool is_mostly_end = input.size <= 512 && input.size <= capacity / 20;
  if (wrapper == Codec::kZlib && (!library || is_mostly_end)) {
    if (zng_uncompress(reinterpret_cast<std::uint8_t*>(output), &capacity,
                       reinterpret_cast<const std::uint8_t*>(input.data), input.size) != 0) {
      throw_damaged("deflate");
    }
    return capacity;
  }
#endif
  if (library) return inflate_with(*library, wrapper, input, output, capacity);
  throw NoDecoder("deflate");
}

#ifdef FASTLOADER_HAS_BLOSC2

namespace {

template <auto kFree>
struct FreedBy {
  template <class Object>
  void operator()(Object* object) const {
    kFree(object);
  }
};

using ZstdContext = std::unique_ptr<ZSTD_DCtx_s, FreedBy<ZSTD_freeDCtx>>;

std::size_t checked_zstd(std::size_t result) {
  if (ZSTD_isError(result)) throw_damaged("zstd", ZSTD_getErrorName(result));
  return result;
}

int as_int(std::size_t size) { return static_cast<int>(std::min<std::size_t>(size, INT_MAX)); }

// At load, so that no fork can come in the middle of it. It starts no thread.
[[maybe_unused]] const bool blosc_is_set_up = (blosc2_init(), true);

}  // namespace

std::size_t decode_zstd(ByteView input, std::byte* output, std::size_t capacity) {
  auto& context = FASTLOADER_PER_THREAD(ZstdContext);
  if (!context) context.reset(ZSTD_createDCtx());
  if (!context) throw std::bad_alloc();
  return checked_zstd(ZSTD_decompressDCtx(context.get(), output, capacity, input.data, input.size));
}

void decode_zstd_parts(const std::function<ByteView()>& next_part, std::byte* output,
                       std::size_t size_bytes) {
  // With a stable output, zstd uses it as its window, and allocates and copies nothing.
  constexpr int kWindowLogMax = 100, kStableOutput = 1001;
  const ZstdContext context(ZSTD_createDCtx());
  if (!context) throw std::bad_alloc();
  if (!ZSTD_isError(ZSTD_DCtx_setParameter(context.get(), kStableOutput, 1))) {
    ZSTD_DCtx_setParameter(context.get(), kWindowLogMax, 31);
  }
  ZstdOutput to{output, size_bytes, 0};
  bool inside_frame = false;
  for (auto part = next_part(); part.size > 0; part = next_part()) {
    ZstdInput from{part.data, part.size, 0};
    // zstd itself fails after several calls that make no progress.
    while (from.position < from.size) {
      inside_frame = checked_zstd(ZSTD_decompressStream(context.get(), &to, &from)) != 0;
    }
  }
  if (inside_frame) throw_damaged("zstd", "it ends too soon");
  if (to.position != size_bytes) throw_wrong_size(to.position, size_bytes);
}

std::size_t decode_lz4_block(ByteView input, std::byte* output, std::size_t capacity) {
  const int size =
      LZ4_decompress_safe(reinterpret_cast<const char*>(input.data),
                          reinterpret_cast<char*>(output), as_int(input.size), as_int(capacity));
  if (size < 0) throw_damaged("LZ4");
  return static_cast<std::size_t>(size);
}

std::size_t decode_blosc(ByteView input, std::byte* output, std::size_t capacity) {
  std::size_t declared = 0;
  if (input.size < BLOSC_MIN_HEADER_LENGTH) throw_damaged("Blosc", "it has no header");
  // Blosc reads an extended header without asking whether the buffer holds one.
  std::byte padded[BLOSC_EXTENDED_HEADER_LENGTH] = {};
  if (input.size < sizeof padded) {
    std::memcpy(padded, input.data, input.size);
    input.data = padded;
  }
  if (blosc1_cbuffer_validate(input.data, input.size, &declared) < 0) throw_damaged("Blosc");
  if (declared > capacity) throw_too_long("Blosc");
  // A context for each chunk: one that lasted could hold threads (BLOSC_NTHREADS) across a fork.
  const std::unique_ptr<blosc2_context, FreedBy<blosc2_free_ctx>> context(
      blosc2_create_dctx(BLOSC2_DPARAMS_DEFAULTS));
  if (!context) throw std::bad_alloc();
  const int size = blosc2_decompress_ctx(context.get(), input.data, as_int(input.size), output,
                                         as_int(capacity));
  if (size < 0) throw_damaged("Blosc", blosc2_error_string(size));
  return static_cast<std::size_t>(size);
}

std::size_t decode_blosc2_frame(ByteView input, std::byte* output, std::size_t capacity) {
  auto* frame = reinterpret_cast<std::uint8_t*>(const_cast<std::byte*>(input.data));
  std::unique_ptr<blosc2_schunk, FreedBy<blosc2_schunk_free>> chunks(
      blosc2_schunk_from_buffer(frame, static_cast<std::int64_t>(input.size), false));
  if (!chunks || chunks->nchunks != 1) throw_damaged("Blosc2");
  // "caterva" is the older name.
  if (blosc2_meta_exists(chunks.get(), "b2nd") < 0 &&
      blosc2_meta_exists(chunks.get(), "caterva") < 0) {
    const int size = blosc2_schunk_decompress_chunk(chunks.get(), 0, output, as_int(capacity));
    if (size < 0) throw_damaged("Blosc2", blosc2_error_string(size));
    return static_cast<std::size_t>(size);
  }
  // With two or more axes, the elements are stored block by block. Padding to whole blocks at most
  // doubles each of 8 axes.
  constexpr int kMaxPadding = 8;
  if (chunks->chunksize < 0 ||
      static_cast<std::size_t>(chunks->chunksize) >> kMaxPadding > capacity) {
    throw_too_long("Blosc2");
  }
  b2nd_array_t* opened = nullptr;
  if (b2nd_from_schunk(chunks.get(), &opened) < 0) throw_damaged("Blosc2");
  const std::unique_ptr<b2nd_array_t, FreedBy<b2nd_free>> array(opened);
  const auto element_bytes = chunks.release()->typesize;  // The array owns them now.
  std::size_t size_bytes = 0;
  if (os::product_overflows(array->nitems, element_bytes, &size_bytes) || size_bytes > capacity) {
    throw_too_long("Blosc2");
  }
  if (b2nd_to_cbuffer(array.get(), output, static_cast<std::int64_t>(size_bytes)) < 0) {
    throw_damaged("Blosc2");
  }
  return size_bytes;
}

#else

std::size_t decode_zstd(ByteView, std::byte*, std::size_t) { throw NoDecoder("zstd"); }
void decode_zstd_parts(const std::function<ByteView()>&, std::byte*, std::size_t) {
  throw NoDecoder("zstd");
}
std::size_t decode_lz4_block(ByteView, std::byte*, std::size_t) { throw NoDecoder("LZ4"); }
std::size_t decode_blosc(ByteView, std::byte*, std::size_t) { throw NoDecoder("Blosc"); }
std::size_t decode_blosc2_frame(ByteView, std::byte*, std::size_t) { throw NoDecoder("Blosc2"); }

#endif

}  // namespace fastloader::read
