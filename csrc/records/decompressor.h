#pragma once

#include <functional>
#include <string>

#include "read/bytes.h"

namespace fastloader::records {

// The codecs of record files, by MDS's names: "zstd", "gz", "br", "bz2" and "snappy".
class Decompressor {
 public:
  // Like decompress(), for what has no native decoder here. Any thread may call it.
  using Fallback = std::function<void(const std::string&, read::ByteView, std::byte*, std::size_t)>;

  // `brotli_library` may be empty.
  Decompressor(const std::string& brotli_library, Fallback fallback);

  // The result must be exactly `size_bytes` long. Throws Damage.
  void decompress(const std::string& codec, read::ByteView input, std::byte* output,
                  std::size_t size_bytes) const;

 private:
  int (*brotli_)(std::size_t, const std::byte*, std::size_t*, std::byte*) = nullptr;
  bool has_zstd_, has_gzip_;
  Fallback fallback_;
};

}  // namespace fastloader::records
