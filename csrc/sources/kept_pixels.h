// Keeps an image file's pixels, after the moves that are the same in every epoch.
//
// An entry is known by the file's content, so it serves any dataset, and can never be out of date.
#pragma once

#include <functional>

#include "cache/shelf.h"
#include "ops/image/rendering.h"

namespace fastloader::read {

struct KeptPixels {
  using FromFile = std::function<image::Pixels(const image::Moves&)>;

  // Gives what `from_file(moves)` would, and calls that only if the shelf lacks the file.
  image::Pixels render(const image::Moves& moves, ByteView file, bool is_grey,
                       const FromFile& from_file) const;

  std::shared_ptr<Shelf> shelf;  // With none, nothing is kept.
  std::uint64_t group = 0;
};

}  // namespace fastloader::read
