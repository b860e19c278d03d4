// Pillow's own operations on Pillow's own memory: moves, and a row for each kernel.
#include "bindings/pillow.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ops/image/pillow/affine.h"
#include "ops/image/pillow/blend.h"
#include "ops/image/pillow/blur.h"
#include "ops/image/pillow/colours.h"
#include "ops/image/pillow/convolve.h"
#include "ops/image/pillow/floats.h"
#include "ops/image/pillow/pack.h"
#include "ops/image/pillow/point.h"
#include "os/compiler.h"

namespace fastloader::bindings {
namespace {

using namespace image;
using namespace nb::literals;

// What `Image.im.ptr` points to begins so. Its mode was text before Pillow 12, and is now a number.
template <class Mode>
struct PillowsImage {
  Mode mode;
  int type, depth, bands, width, height;
  void* palette;
  std::uint8_t **narrow_rows, **wide_rows, **rows;
  void* blocks[2];
  int pixel_bytes, row_bytes;

  static std::optional<Raster> read(const void* address) {
    const auto& it = *static_cast<const PillowsImage*>(address);
    const bool is_known = it.pixel_bytes == 1
                              ? it.bands == 1
                              : it.pixel_bytes == kPixelBytes && it.bands <= kPixelBytes;
    if (!is_known || it.width < 1 || it.height < 1 ||
        it.row_bytes != std::int64_t{it.width} * it.pixel_bytes || !it.rows ||
        it.rows != (it.pixel_bytes == 1 ? it.narrow_rows : it.wide_rows)) {
      return std::nullopt;
    }
    return Raster{it.rows, it.width, it.height, it.pixel_bytes, it.bands};
  }
};

// Both are set with the GIL, by find_pillows_layout().
std::optional<Raster> (*read_layout)(const void*) = nullptr;
PyTypeObject* core_type = nullptr;

bool find_pillows_layout(nb::handle core, Size size) {
  core_type = Py_TYPE(core.ptr());
  for (const auto read : {PillowsImage<int>::read, PillowsImage<char[7]>::read}) {
    read_layout = read;
    if (const auto found = raster_of(core); found && found->size() == size && found->bands == 3)
      return true;
  }
  core_type = nullptr;
  return false;
}

template <class Loops>
auto run_kernel(const Loops& loops) {
  const ReleasedGil release;
  return os::run_widest(loops);
}

template <auto kKernel, class Result, class... Arguments>
auto bound(Result (*)(Arguments...)) {
  return [](Arguments... arguments) { return run_kernel([&] { return kKernel(arguments...); }); };
}

template <auto kKernel>
void define(nb::module_& module, const char* name) {
  module.def(name, bound<kKernel>(kKernel));
}

void bind_kernels(nb::module_& module) {
  define<affine::run>(module, "transform_affine");
  define<blend::run>(module, "blend");
  define<blur::run>(module, "gaussian_blur");
  define<colours::grey_to_rgb>(module, "grey_to_rgb");
  define<colours::hsv_to_rgb>(module, "hsv_to_rgb");
  define<colours::rgb_to_grey>(module, "rgb_to_grey");
  define<colours::rgb_to_hsv>(module, "rgb_to_hsv");
  define<convolve::run>(module, "convolve");
  define<point::histogram>(module, "histogram");
  module.def("look_up", [](const Raster& input, const nb::bytes& table, const Raster& output) {
    const std::string_view entries(table.c_str(), table.size());
    run_kernel([&] { point::look_up(input, entries, output); });
  });
  module.def("packed", [](const Raster& input) {
    const auto size_bytes = Py_ssize_t{input.width} * input.height * input.bands;
    auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, size_bytes));
    if (!bytes.is_valid()) throw nb::python_error();
    auto* const output = reinterpret_cast<std::uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
    run_kernel([&] { pack::run(input, output); });
    return bytes;
  });
  module.def("first_pixel", [](const Raster& input) {
    return input.pixel_bytes == 1 ? std::uint32_t{input.rows[0][0]} : load_pixel(input.rows[0], 0);
  });
  module.def("bytes_to_floats", [](std::uintptr_t input, std::size_t count, std::uintptr_t output) {
    run_kernel([&] {
      floats::from_bytes(reinterpret_cast<const std::uint8_t*>(input), count,
                         reinterpret_cast<float*>(output));
    });
  });
  module.def("normalise",
             [](std::uintptr_t input, std::size_t pixels, const std::vector<float>& means,
                const std::vector<float>& deviations, bool is_planar, std::uintptr_t output) {
               run_kernel([&] {
                 floats::normalise(reinterpret_cast<const float*>(input), pixels, means, deviations,
                                   is_planar, reinterpret_cast<float*>(output));
               });
             });
  module.def("run_kernels_portably", [](bool wanted) { os::avoids_avx2 = wanted; });
}

// Moves never change once Python has them, and each has been checked.
template <class Change>
Moves changed(Moves moves, std::int64_t most_pixels, const Change& change) {
  change(moves);
  moves.check(most_pixels);
  return moves;
}

// Grey pixels, and those that lie in several blocks, are copied before they are moved. So a large
// image is done in bands of rows, which are tall enough to share few of their inputs.
void render_image(const Moves& moves, const PixelSource& source, const Raster& output) {
  constexpr std::int64_t kBandPixels = 1 << 20, kLeastRows = 32;
  output.require(moves.output, output.pixel_bytes);
  const std::int64_t pixels =
      std::max(moves.input.width * moves.input.height, moves.output.width * moves.output.height);
  const std::int64_t bands = std::min(pixels / kBandPixels, output.height / kLeastRows);
  if (bands < 2 || !std::holds_alternative<Raster>(source))
    return store(bindings::render(moves, source), moves, output);
  for (std::int64_t band = 0; band < bands; ++band) {
    const std::int64_t top = output.height * band / bands;
    Raster rows = output;
    rows.rows += top;
    rows.height = static_cast<int>(output.height * (band + 1) / bands - top);
    Moves part = moves;
    part.crop(0, top, rows.size());
    store(bindings::render(part, source), part, rows);
  }
}

void bind_moves(nb::module_& module) {
  constexpr std::int64_t kAny = std::int64_t{1} << 48;
  nb::class_<Moves>(module, "Moves")
      .def(nb::new_([](int width, int height) {
        return changed(Moves({width, height}), kAny, [](Moves&) {});
      }))
      .def_prop_ro(
          "size",
          [](const Moves& self) { return std::pair{self.output.width, self.output.height}; })
      .def_prop_ro("pads", [](const Moves& self) { return self.has(Move::kPad); })
      .def("__len__", [](const Moves& self) { return self.list.size(); })
      .def("needed",
           [](const Moves& self) {
             const auto [x, y] = Renderer().plan(self);
             return std::array{x.begin, y.begin, x.end, y.end};
           })
      .def("cropped",
           [](const Moves& self, int left, int top, int right, int bottom) {
             const Size size{std::int64_t{right} - left, std::int64_t{bottom} - top};
             // A crop that only shifts would count as none.
             if (left < 0 || top < 0 || right > self.output.width || bottom > self.output.height) {
               throw Unusual("its box is not within the image");
             }
             return changed(self, kAny, [&](Moves& moves) { moves.crop(left, top, size); });
           })
      .def("flipped",
           [](const Moves& self, bool is_vertical) {
             return changed(self, kAny, [&](Moves& moves) { moves.flip(is_vertical); });
           })
      .def("resized",
           [](const Moves& self, int width, int height, Filter filter, PassOrder order,
              std::array<float, 4> box) {
             return changed(self, kAny, [&](Moves& moves) {
               moves.resize({width, height}, filter, Rounding::kPillow, order,
                            {{{{box[0], box[2]}, {box[1], box[3]}}}});
             });
           })
      .def("then", [](const Moves& self, const Moves& later) {
        if (!(later.input == self.output)) throw nb::value_error("the moves are for another size");
        return changed(self, kAny, [&](Moves& moves) {
          if (moves.list.empty()) moves.fixed = later.fixed;
          for (const Move& move : later.list) moves.add(move);
        });
      });
}

}  // namespace

std::optional<Raster> raster_of(nb::handle core) noexcept {
  if (Py_TYPE(core.ptr()) != core_type) return std::nullopt;
  const nb::object capsule = nb::getattr(core, "ptr", nb::none());
  if (!PyCapsule_CheckExact(capsule.ptr())) return std::nullopt;
  return read_layout(PyCapsule_GetPointer(capsule.ptr(), PyCapsule_GetName(capsule.ptr())));
}

Pixels render(const Moves& moves, const PixelSource& source) {
  if (const auto* raster = std::get_if<Raster>(&source)) return image::render(moves, *raster);
  const JpegFile& file = *std::get<const JpegFile*>(source);
  return file.kept.render(moves, file.view(), file.header.is_grey, [&](const Moves& wanted) {
    return image::render(wanted, *file.libjpeg, file.view(), file.header);
  });
}

void bind_pillow(nb::module_& module) {
  module.def("find_pillows_layout", &find_pillows_layout, "core"_a, "size"_a);
  nb::class_<JpegFile>(module, "JpegFile")
      .def(nb::new_(
          [](nb::bytes bytes, std::shared_ptr<const Libjpeg> libjpeg, std::int64_t most_pixels) {
            JpegFile file{std::move(bytes), std::move(libjpeg), {}};
            file.header = read_jpeg_header(file.view(), most_pixels);
            if (!file.header.has_several_scans) file.libjpeg->check(file.view(), file.header);
            return file;
          }))
      .def_prop_ro("size",
                   [](const JpegFile& self) {
                     return std::pair{self.header.size.width, self.header.size.height};
                   })
      .def(
          "decode_into",
          [](const JpegFile& self, const Raster& into) {
            const Moves none(self.header.size);
            if (self.kept.shelf) return store(bindings::render(none, &self), none, into);
            const double start_s = os::monotonic_s();
            self.libjpeg->decode_whole(self.view(), self.header, into);
            count_fixed_work(none, self.header, os::monotonic_s() - start_s);
          },
          WithoutGil())
      .def(
          "on_shelf",
          [](const JpegFile& self, std::shared_ptr<read::Shelf> shelf, std::uint64_t group) {
            return JpegFile{self.bytes, self.libjpeg, self.header, {std::move(shelf), group}};
          },
          "shelf"_a, "group"_a, "Gives the same file, whose pixels are kept there.")
      .def_prop_ro("is_grey", [](const JpegFile& self) { return self.header.is_grey; })
      .def_prop_ro("has_several_scans",
                   [](const JpegFile& self) { return self.header.has_several_scans; });
  bind_moves(module);
  module.def("render_image", &render_image, WithoutGil());
  bind_kernels(module);
}

}  // namespace fastloader::bindings
