// The read engine's building blocks: storage, codecs, shared memory, the cache and conversion.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/read.h"
#include "read/chunk_cache.h"
#include "read/codecs.h"
#include "read/convert.h"
#include "read/read_ahead.h"
#include "read/storage.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;

// A path need not be UTF-8, so neither need a message.
void set_error(PyObject* type, const char* message) {
  PyErr_SetObject(type, nb::steal(PyUnicode_DecodeFSDefault(message)).ptr());
}

void translate_read_error(const std::exception_ptr& thrown, void* file_changed) {
  try {
    std::rethrow_exception(thrown);
  } catch (const FileChanged& error) {
    set_error(static_cast<PyObject*>(file_changed), error.what());
  } catch (const ReadError& error) {
    set_error(PyExc_OSError, error.what());
  }
}

void bind_storage(nb::module_& module) {
  PyObject* changed = PyErr_NewException("fastloader._core.FileChanged", PyExc_OSError, nullptr);
  module.attr("FileChanged") = nb::handle(changed);
  nb::register_exception_translator(translate_read_error, changed);

  nb::class_<Storage>(module, "Storage")
      .def("version",
           [](Storage& storage, const nb::bytes& name) {
             const auto text = to_string(name);
             const ReleasedGil release;
             return storage.version(text);
           })
      .def_prop_ro("is_slow", &Storage::is_slow);
  module.def("local_storage", local_storage);
  module.def("descriptor_storage", descriptor_storage);
}

void bind_codecs(nb::module_& module) {
  nb::enum_<Codec>(module, "Codec")
      .value("ZLIB", Codec::kZlib)
      .value("GZIP", Codec::kGzip)
      .value("DEFLATE", Codec::kDeflate)
      .value("ZSTD", Codec::kZstd)
      .value("LZ4_SIZED", Codec::kLz4Sized)
      .value("LZ4_HDF5", Codec::kLz4Hdf5)
      .value("BLOSC", Codec::kBlosc)
      .value("BLOSC2_FRAME", Codec::kBlosc2Frame)
      .value("LZF", Codec::kLzf)
      .value("SHUFFLE", Codec::kShuffle)
      .value("FLETCHER32", Codec::kFletcher32)
      .value("CRC32C", Codec::kCrc32c)
      .value("EXPECT_CRC32", Codec::kExpectCrc32);
  module.def("load_libdeflate",
             [](const nb::bytes& path) { return load_libdeflate(to_string(path)); });
  module.def("codec_is_available", is_available);
}

void bind_shared(nb::module_& module) {
  nb::class_<SharedBlock>(module, "SharedBlock")
      .def(nb::init<std::size_t>())
      .def_static("from_descriptor",
                  [](int number) { return std::make_shared<SharedBlock>(os::duplicate(number)); })
      .def_prop_ro("descriptor", [](const SharedBlock& block) { return block.file().number(); })
      .def("words", [](SharedBlock& block) {
        return nb::ndarray<nb::numpy, std::uint64_t, nb::ndim<1>>(block.data(), {block.size() / 8},
                                                                  nb::find(block));
      });

  nb::class_<Counters>(module, "Counters")
      .def_static("private", [] { return std::make_shared<Counters>(); })
      .def_static("in_block",
                  [](std::shared_ptr<SharedBlock> block, std::size_t slot) {
                    if (slot >= block->size() / sizeof(Counters)) throw nb::index_error();
                    auto* counters = reinterpret_cast<Counters*>(block->data()) + slot;
                    return std::shared_ptr<Counters>(std::move(block), counters);
                  })
      .def("totals",
           [](const Counters& counters) {
             return std::vector<std::uint64_t>{counters.bytes_read, counters.bytes_decoded,
                                               counters.bytes_delivered, counters.cache_hits,
                                               counters.cache_misses};
           })
      .def(
          "add",
          [](Counters& counters, std::uint64_t bytes_read, std::uint64_t bytes_decoded,
             std::uint64_t bytes_delivered, std::uint64_t cache_hits, std::uint64_t cache_misses) {
            counters.bytes_read += bytes_read;
            counters.bytes_decoded += bytes_decoded;
            counters.bytes_delivered += bytes_delivered;
            counters.cache_hits += cache_hits;
            counters.cache_misses += cache_misses;
          },
          "bytes_read"_a = 0, "bytes_decoded"_a = 0, "bytes_delivered"_a = 0, "cache_hits"_a = 0,
          "cache_misses"_a = 0)
      .def("next_generation", [](Counters& counters) { return ++counters.generation; });
  module.attr("COUNTERS_BYTES") = sizeof(Counters);

  nb::class_<ChunkCache>(module, "ChunkCache")
      .def(nb::init<std::shared_ptr<SharedBlock>, std::size_t>())
      .def_static("block_bytes", ChunkCache::block_bytes)
      .def("grow_budget", &ChunkCache::grow_budget, WithoutGil())
      .def_prop_ro("budget_bytes", &ChunkCache::budget_bytes);
  module.def("stop_reading_ahead", stop_reading_ahead, WithoutGil());
}

void bind_conversion(nb::module_& module) {
  nb::enum_<Scalar>(module, "Scalar")
      .value("OPAQUE", Scalar::kOpaque)
      .value("BOOL", Scalar::kBool)
      .value("INT8", Scalar::kInt8)
      .value("INT16", Scalar::kInt16)
      .value("INT32", Scalar::kInt32)
      .value("INT64", Scalar::kInt64)
      .value("UINT8", Scalar::kUint8)
      .value("UINT16", Scalar::kUint16)
      .value("UINT32", Scalar::kUint32)
      .value("UINT64", Scalar::kUint64)
      .value("FLOAT16", Scalar::kFloat16)
      .value("FLOAT32", Scalar::kFloat32)
      .value("FLOAT64", Scalar::kFloat64);
  nb::class_<Element>(module, "Element")
      .def(nb::init<Scalar, std::size_t, std::size_t>(), "scalar"_a, "size_bytes"_a,
           "swap_bytes"_a);
  nb::class_<Conversion>(module, "Conversion")
      .def(nb::init<Element, std::vector<double>, std::vector<double>, std::optional<double>,
                    bool>(),
           "output"_a, "scale"_a, "offset"_a, "fill_nan"_a.none(), "channels_first"_a);
  nb::class_<Converter>(module, "Converter")
      .def(nb::init<Element, Conversion, std::vector<std::int64_t>>())
      .def("convert", [](const Converter& converter, nb::handle input, nb::handle output) {
        const Bytes from(input, converter.input_bytes(), Bytes::kReadOnly);
        const Bytes to(output, converter.output_bytes(), Bytes::kWritable);
        const ReleasedGil release;
        converter.convert(from.data(), to.data());
      });
}

}  // namespace

void bind_read(nb::module_& module) {
  bind_storage(module);
  bind_codecs(module);
  bind_shared(module);
  bind_conversion(module);
  bind_arrays(module);
}

}  // namespace fastloader::bindings
