#include "sources/kept_pixels.h"

#include "ops/image/pillow/pack.h"
#include "storage/digest.h"

namespace fastloader::read {
namespace {

std::uint64_t hash_of(const image::Moves& moves, std::uint64_t hash) {
  for (const image::Move& move : moves.list) {
    std::uint64_t extent;
    static_assert(sizeof extent == sizeof move.extent);
    std::memcpy(&extent, &move.extent, sizeof extent);
    for (const std::int64_t part :
         {std::int64_t{move.kind}, std::int64_t{move.is_vertical}, move.to, move.offset,
          static_cast<std::int64_t>(move.filter), static_cast<std::int64_t>(move.rounding)}) {
      hash = mix(hash, static_cast<std::uint64_t>(part));
    }
    hash = mix(hash, extent);
  }
  return hash;
}

void pack_pixels(const image::Pixels& pixels, bool is_grey, std::byte* output) {
  auto* into = reinterpret_cast<std::uint8_t*>(output);
  for (int y = 0; y < pixels.height; ++y, into += std::size_t(pixels.width) * (is_grey ? 1 : 3)) {
    if (!is_grey) image::pack::rgb_row(pixels.row(y), pixels.width, into);
    for (int x = 0; is_grey && x < pixels.width; ++x)
      into[x] = pixels.row(y)[x * image::kPixelBytes];
  }
}

}  // namespace

// Packed pixels are widened before they are moved, so no result is a view of an entry.
image::Pixels KeptPixels::render(const image::Moves& moves, ByteView file, bool is_grey,
                                 const FromFile& from_file) const {
  if (!shelf) return from_file(moves);
  const auto [first, rest] = moves.split();
  const image::Bitmap form{first.output, is_grey ? image::Packing::kGrey : image::Packing::kRgb};
  const std::size_t size_bytes = form.size_bytes();
  const CacheKey key{digest(file, 1), hash_of(first, mix(file.size, size_bytes)), group};
  if (const auto found = shelf->find(key)) return image::render(rest, found.bytes().data, form);
  if (!shelf->may_have_room(size_bytes)) {
    shelf->count_miss(size_bytes, false);
    return from_file(moves);
  }
  const image::Pixels pixels = from_file(first);
  Buffer& packed = FASTLOADER_PER_THREAD(Buffer);
  pack_pixels(pixels, is_grey, packed.resize(size_bytes));
  shelf->count_miss(size_bytes, shelf->put(key, {packed.view()}));
  const image::Pixels result =
      rest.list.empty() ? pixels : image::render(rest, packed.data(), form);
  packed.release_if_large();
  return result;
}

}  // namespace fastloader::read
