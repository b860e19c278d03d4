// Image recipes: for one image at a time, and as a source of batches.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/pillow.h"
#include "sources/image_source.h"

namespace fastloader::bindings {
namespace {

using namespace image;
using namespace nb::literals;
using read::ByteView;
using WidthAndHeight = std::pair<std::int64_t, std::int64_t>;

// `decoder.size_of(file)` gives (width, height), and `decoder.decode(file, cause)` the pixels.
class PythonDecoder final : public read::OtherDecoder {
 public:
  explicit PythonDecoder(nb::handle decoder) : decoder_(share(decoder)) {}

  Size size_of(ByteView file) const override {
    return calling_python([&] {
      const auto size =
          nb::cast<WidthAndHeight>(method("size_of")(nb::bytes(file.data, file.size)));
      return Size{size.first, size.second};
    });
  }

  void decode(ByteView file, Size size, const char* cause, read::Buffer& into) const override {
    calling_python([&] {
      const std::size_t size_bytes = size.width * size.height * kPixelBytes;
      const Bytes pixels(method("decode")(nb::bytes(file.data, file.size), cause), size_bytes,
                         Bytes::kReadOnly);
      std::memcpy(into.resize(size_bytes), pixels.data(), size_bytes);
    });
  }

 private:
  nb::object method(const char* name) const { return nb::handle(decoder_.get()).attr(name); }

  std::shared_ptr<PyObject> decoder_;
};

// What torch.Generator.get_state() begins with.
struct TorchState {
  std::uint64_t seed;
  std::int32_t left, is_seeded;
  std::uint64_t next, words[Mersenne::kWords];
};
using StateBytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void load(Mersenne& generator, const StateBytes& bytes) {
  TorchState state;
  if (bytes.size() < sizeof state) throw Unusual("torch's generator has an unknown state");
  std::memcpy(&state, bytes.data(), sizeof state);
  std::copy_n(state.words, Mersenne::kWords, generator.words.begin());
  generator.index = state.left == 1 ? Mersenne::kWords : static_cast<std::uint32_t>(state.next);
}

// random.getstate()[1]: the words, then the index.
void load(Mersenne& generator, const nb::tuple& state) {
  if (state.size() != Mersenne::kWords + 1)
    throw Unusual("random's generator has an unknown state");
  std::size_t at = 0;
  for (nb::handle word : state) {
    (at < Mersenne::kWords ? generator.words[at++] : generator.index) =
        nb::cast<std::uint32_t>(word);
  }
}

// One image's moves. The caller advances the real generators by what they took.
struct Drawn {
  Moves moves;
  std::uint64_t torch_words, python_words;
  std::uint32_t last_torch_word, last_python_word;
};

void bind_steps(nb::module_& module) {
  nb::enum_<Filter>(module, "Filter")
      .value("BILINEAR", Filter::kBilinear)
      .value("BICUBIC", Filter::kBicubic)
      .value("LANCZOS", Filter::kLanczos)
      .value("BOX", Filter::kBox)
      .value("HAMMING", Filter::kHamming)
      .value("MKS2013", Filter::kMks2013)
      .value("MKS2021", Filter::kMks2021);
  nb::enum_<Rounding>(module, "Rounding")
      .value("PILLOW", Rounding::kPillow)
      .value("TORCH", Rounding::kTorch);
  nb::enum_<PadMode>(module, "PadMode")
      .value("CONSTANT", PadMode::kConstant)
      .value("EDGE", PadMode::kEdge)
      .value("REFLECT", PadMode::kReflect)
      .value("SYMMETRIC", PadMode::kSymmetric);
  nb::enum_<Library>(module, "ImageLibrary")
      .value("V1", Library::kV1)
      .value("V2", Library::kV2)
      .value("TIMM", Library::kTimm);
  nb::enum_<PassOrder>(module, "PassOrder")
      .value("NEVER", PassOrder::kNever)
      .value("IF_VERY_TALL", PassOrder::kIfVeryTall)
      .value("IF_IT_SHRINKS_MORE", PassOrder::kIfItShrinksMore);
  nb::class_<Size>(module, "ImageSize")
      .def(nb::init<std::int64_t, std::int64_t>(), "width"_a, "height"_a)
      .def_ro("width", &Size::width)
      .def_ro("height", &Size::height);
  nb::class_<RandomResizedCrop>(module, "RandomResizedCrop")
      .def(nb::init<Library, Size, Range, Range, Range, std::vector<Filter>, Rounding>());
  nb::class_<Resize>(module, "Resize")
      .def(nb::init<Size, std::int64_t, std::int64_t, Filter, Rounding>());
  nb::class_<CenterCrop>(module, "CenterCrop").def(nb::init<Size>());
  nb::class_<RandomCrop>(module, "RandomCrop")
      .def(nb::init<Library, Size, std::array<std::int64_t, 4>, bool, PadMode, Colour>());
  nb::class_<RandomFlip>(module, "RandomFlip").def(nb::init<bool, float>());
  nb::class_<LibraryTraits>(module, "LibraryTraits")
      .def(
          "__init__",
          [](LibraryTraits* self, PassOrder order, bool is_fused, bool wraps,
             const nb::callable& exp) {
            new (self) LibraryTraits{order, is_fused, wraps, [exp = share(exp)](float power) {
                                       return calling_python([&] {
                                         return nb::cast<float>(nb::handle(exp.get())(power));
                                       });
                                     }};
          },
          "vertical_first"_a, "uniform_is_fused"_a, "uniform_wraps"_a, "exp"_a);
}

void bind_recipe(nb::module_& module) {
  nb::exception<Unusual>(module, "UnusualImage");
  nb::class_<Libjpeg>(module, "Libjpeg").def_static("find", [](const nb::bytes& path) {
    const auto found = Libjpeg::find(to_string(path));
    return found ? std::optional(found) : std::nullopt;
  });
  nb::enum_<Packing>(module, "Packing")
      .value("GREY", Packing::kGrey)
      .value("COLOUR_PLANES", Packing::kColourPlanes)
      .value("RGB", Packing::kRgb)
      .value("RGBX", Packing::kRgbx);
  nb::class_<Bitmap>(module, "Bitmap")
      .def(nb::init<Size, Packing>())
      .def_ro("size", &Bitmap::size)
      .def_ro("packing", &Bitmap::packing);
  bind_pillow(module);
  nb::class_<Drawn>(module, "Drawn")
      .def_ro("moves", &Drawn::moves)
      .def_prop_ro("words",
                   [](const Drawn& self) { return std::pair{self.torch_words, self.python_words}; })
      .def_prop_ro("last_words", [](const Drawn& self) {
        return std::pair{self.last_torch_word, self.last_python_word};
      });
  nb::class_<Recipe>(module, "ImageRecipe")
      .def(
          "__init__",
          [](Recipe* self, std::vector<Step> steps, int channels, bool is_planar,
             const nb::bytes& table, LibraryTraits traits, std::shared_ptr<const Libjpeg> libjpeg,
             std::int64_t most_pixels) {
            new (self) Recipe(std::move(steps), {channels, is_planar, to_string(table)},
                              std::move(traits), std::move(libjpeg), most_pixels);
          },
          "steps"_a, "channels"_a, "is_planar"_a, "table"_a, "traits"_a, "libjpeg"_a.none(),
          "most_pixels"_a)
      .def(
          "draw",
          [](const Recipe& self, Size input, const std::optional<StateBytes>& torch_state,
             const std::optional<nb::tuple>& python_state) {
            Generators generators;
            if (torch_state) load(generators.torch, *torch_state);
            if (python_state) load(generators.python, *python_state);
            Moves moves = self.draw(input, generators);
            self.check(moves);  // Before the caller allocates its output.
            return Drawn{std::move(moves), generators.torch.drawn, generators.python.drawn,
                         generators.torch.last, generators.python.last};
          },
          "input"_a, "torch_state"_a.none(), "python_state"_a.none())
      .def("render", [](const Recipe& self, const Moves& moves, const PixelSource& source,
                        std::uintptr_t address, std::size_t size_bytes) {
        if (size_bytes != self.output_bytes(moves.output))
          throw nb::value_error("the output has the wrong size");
        const ReleasedGil release;
        self.finish(render(moves, source), reinterpret_cast<std::byte*>(address));
      });
}

class ScratchArena final : public Arena {
  std::byte* allocate(std::size_t size_bytes, std::byte*) override {
    return room_.resize(size_bytes);
  }
  read::Buffer room_;
};

// For checks: the bytes of one sample's fields, from a worker with this seed, and the words drawn.
nb::tuple try_sample(BatchSource& source, std::int64_t index, std::uint64_t seed) {
  WorkerDraws draws;
  draws.seed(seed);
  ScratchArena arena;
  BatchRequest request{{index}, seed, {}, nullptr, &arena, &draws};
  nb::list fields;
  for (const std::size_t size_bytes : source.field_bytes()) {
    nb::bytearray field;
    field.resize(size_bytes);
    request.outputs.push_back(static_cast<std::byte*>(field.data()));
    fields.append(field);
  }
  {
    const ReleasedGil release;
    source.fill(request);
  }
  return nb::make_tuple(fields, draws.generators.torch.drawn, draws.generators.python.drawn);
}

}  // namespace

void bind_images(nb::module_& module) {
  using read::ImageField, read::ImageSource;
  bind_steps(module);
  bind_recipe(module);
  nb::class_<ImageField>(module, "ImageField")
      .def_static(
          "of_files",
          [](std::shared_ptr<const Recipe> recipe, Size output, nb::handle other_decoder) {
            return ImageField{
                std::move(recipe), output, std::make_shared<PythonDecoder>(other_decoder), {}};
          })
      .def(
          "keep_on",
          [](ImageField& self, std::shared_ptr<read::Shelf> shelf, std::uint64_t group) {
            self.kept = {std::move(shelf), group};
          },
          "shelf"_a, "group"_a)
      .def_static("of_pixels",
                  [](std::shared_ptr<const Recipe> recipe, Size output, Bitmap stored) {
                    return ImageField{std::move(recipe), output, nullptr, stored};
                  });
  nb::class_<ImageSource::Part>(module, "ImagePart")
      .def(nb::init<std::int64_t, std::vector<std::optional<ImageField>>>(), "end"_a, "fields"_a);
  nb::class_<ImageSource, BatchSource>(module, "ImageSource")
      .def(nb::init<std::shared_ptr<BatchSource>, std::vector<bool>, std::vector<ImageSource::Part>,
                    std::size_t>(),
           "inner"_a, "is_varying"_a, "parts"_a, "group_samples"_a)
      .def("try_sample", [](ImageSource& self, std::int64_t index, std::uint64_t seed) {
        return try_sample(self, index, seed);
      });
}

}  // namespace fastloader::bindings
