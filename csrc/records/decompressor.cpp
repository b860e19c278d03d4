#include "records/decompressor.h"

#include "os/os.h"
#include "read/codecs.h"
#include "records/record.h"

namespace fastloader::records {

using read::Codec;

Decompressor::Decompressor(const std::string& brotli_library, Fallback fallback)
    : has_zstd_(read::is_available(Codec::kZstd)),
      has_gzip_(read::is_available(Codec::kGzip)),
      fallback_(std::move(fallback)) {
  if (brotli_library.empty()) return;
  brotli_ = reinterpret_cast<decltype(brotli_)>(
      os::library_symbol(brotli_library, "BrotliDecoderDecompress"));
}

void Decompressor::decompress(const std::string& codec, read::ByteView input, std::byte* output,
                              std::size_t size_bytes) const {
  if ((codec == "zstd" && has_zstd_) || (codec == "gz" && has_gzip_)) {
    try {
      read::decode_chain({{codec == "gz" ? Codec::kGzip : Codec::kZstd}}, 0, input, output,
                         size_bytes);
    } catch (const read::ReadError& error) {
      throw Damage(error.what());
    }
  } else if (codec == "br" && brotli_) {
    constexpr int kSuccess = 1;
    std::size_t written = size_bytes;
    if (brotli_(input.size, input.data, &written, output) != kSuccess || written != size_bytes)
      throw Damage("its brotli data does not decode to " + std::to_string(size_bytes) + " bytes");
  } else {
    fallback_(codec, input, output, size_bytes);
  }
}

}  // namespace fastloader::records
