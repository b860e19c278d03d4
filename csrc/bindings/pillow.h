// Lets a function take an image of Pillow's, as `Image.im`, and see its memory as a Raster.
#pragma once

#include <optional>
#include <variant>

#include "bindings/read.h"
#include "sources/kept_pixels.h"

namespace fastloader::bindings {

// Empty if it is no such image, or before find_pillows_layout() has succeeded.
std::optional<image::Raster> raster_of(nb::handle core) noexcept;

// A JPEG file on which Pillow's decoder cannot fail, unless it has several scans.
struct JpegFile {
  nb::bytes bytes;
  std::shared_ptr<const image::Libjpeg> libjpeg;
  image::JpegHeader header;
  read::KeptPixels kept{};

  read::ByteView view() const {
    return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
  }
};

using PixelSource = std::variant<image::Raster, const JpegFile*>;

// It needs no GIL, and throws Unusual if libjpeg warns of a file.
image::Pixels render(const image::Moves& moves, const PixelSource& source);

void bind_pillow(nb::module_& module);

}  // namespace fastloader::bindings

template <>
struct nanobind::detail::type_caster<fastloader::image::Raster> {
  NB_TYPE_CASTER(fastloader::image::Raster, const_name("object"))

  bool from_python(handle core, std::uint32_t, cleanup_list*) noexcept {
    const auto found = fastloader::bindings::raster_of(core);
    if (found) value = *found;
    return found.has_value();
  }
};
