// The read engine's building blocks: codecs, shared memory, the cache and operations.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/read.h"
#include "cache/chunk_cache.h"
#include "cache/read_ahead.h"
#include "codecs/codecs.h"
#include "ops/convert_operation.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;

// Python's `function(codec, data, capacity)` gives the bytes, or raises ValueError for damage.
nb::handle fallback_function;

std::size_t decode_in_python(Codec codec, ByteView input, std::byte* output, std::size_t capacity) {
  const nb::gil_scoped_acquire gil;
  nb::bytes bytes;
  try {
    bytes =
        nb::cast<nb::bytes>(fallback_function(codec, nb::bytes(input.data, input.size), capacity));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    throw damage(nb::str(error.value()).c_str());
  }
  if (bytes.size() > capacity) throw damage("it decodes to too many bytes");
  std::memcpy(output, bytes.data(), bytes.size());
  return bytes.size();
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
      .value("EXPECT_CRC32", Codec::kExpectCrc32)
      .value("BROTLI", Codec::kBrotli)
      .value("BZIP2", Codec::kBzip2)
      .value("SNAPPY", Codec::kSnappy)
      .value("XZ", Codec::kXz)
      .value("CAST", Codec::kCast)
      .value("DELTA", Codec::kDelta)
      .value("SCALE_OFFSET", Codec::kScaleOffset);
  module.def("load_libdeflate",
             [](const nb::bytes& path) { return load_libdeflate(to_string(path)); });
  module.def("load_brotli", [](const nb::bytes& path) { return load_brotli(to_string(path)); });
  module.def("set_fallback_decoder", [](const nb::callable& function) {
    fallback_function = function.inc_ref();  // For good: any thread may be about to call it.
    set_fallback_decoder(decode_in_python);
  });
  module.def("codec_is_available", is_available);
  module.def("library_symbol", [](const nb::bytes& path, const char* name) {
    return reinterpret_cast<std::uintptr_t>(os::library_symbol(to_string(path), name));
  });
}

void bind_shared(nb::module_& module) {
  nb::class_<SharedBlock>(module, "SharedBlock")
      .def("__init__",
           [](SharedBlock* self, std::size_t size_bytes, bool is_sparse) {
             new (self)
                 SharedBlock(size_bytes, is_sparse ? os::Extent::kSparse : os::Extent::kWhole);
           })
      .def_static("from_descriptor",
                  [](int number, std::size_t size_bytes) {
                    return std::make_shared<SharedBlock>(os::duplicate(number), size_bytes);
                  })
      .def_prop_ro("size_bytes", &SharedBlock::size)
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
             return std::vector<std::uint64_t>{counters.bytes_read,      counters.bytes_decoded,
                                               counters.bytes_delivered, counters.cache_hits,
                                               counters.cache_misses,    counters.bytes_refused};
           })
      .def("add_uncached",
           [](Counters& counters, std::uint64_t bytes_read, std::uint64_t bytes_delivered) {
             counters.bytes_read += bytes_read;
             counters.bytes_delivered += bytes_delivered;
           })
      .def("next_generation", [](Counters& counters) { return ++counters.generation; });
  module.attr("COUNTERS_BYTES") = sizeof(Counters);

  nb::class_<ChunkCache>(module, "ChunkCache")
      .def(nb::init<std::shared_ptr<SharedBlock>, std::size_t, bool>(), "block"_a,
           "capacity_bytes"_a, "has_memory"_a = true)
      .def_static("block_bytes", ChunkCache::block_bytes, "capacity_bytes"_a, "has_memory"_a = true)
      .def("limit_kept", &ChunkCache::limit_kept, WithoutGil())
      .def_prop_ro("kept_bytes", &ChunkCache::kept_bytes)
      .def("grow_budget", &ChunkCache::grow_budget, WithoutGil())
      .def("clear", &ChunkCache::clear, "budget_bytes"_a, WithoutGil())
      .def("set_crowded", &ChunkCache::set_crowded, WithoutGil())
      .def_prop_ro("waits_given_up", &ChunkCache::waits_given_up)
      .def_prop_ro("capacity_bytes", &ChunkCache::capacity_bytes)
      .def_prop_ro("budget_bytes", &ChunkCache::budget_bytes);
  // A thread of Python's that waits for a chunk still answers Ctrl-C.
  ChunkCache::while_waiting = [] {
    if (!PyGILState_GetThisThreadState()) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  module.def("stop_reading_ahead", stop_reading_ahead, WithoutGil());
}

void bind_operations(nb::module_& module) {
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
      .def(nb::init<Element, std::vector<double>, std::vector<double>, std::optional<double>, bool,
                    std::vector<double>, bool>(),
           "output"_a, "scale"_a, "offset"_a, "fill_nan"_a.none(), "channels_first"_a,
           "missing"_a = std::vector<double>{}, "works_in_float32"_a = false);
  nb::class_<Operation>(module, "Operation");
  nb::class_<ConvertOperation, Operation>(module, "ConvertOperation")
      .def(nb::init<Element, Conversion, Integers, int>(), "input"_a, "conversion"_a, "shape"_a,
           "channel_axis"_a = -1);
  nb::class_<Chain>(module, "Chain")
      .def(nb::init<std::size_t, std::vector<std::shared_ptr<const Operation>>>(), "input_bytes"_a,
           "operations"_a)
      .def("run", [](const Chain& chain, nb::handle input, std::uint64_t draw, nb::handle output) {
        const Bytes from(input, chain.input_bytes(), Bytes::kReadOnly);
        const Bytes to(output, chain.output_bytes(), Bytes::kWritable);
        const ReleasedGil release;
        chain.run({from.data(), chain.input_bytes()}, draw, to.data());
      });
}

}  // namespace

void bind_read(nb::module_& module) {
  bind_storage(module);
  bind_codecs(module);
  bind_shared(module);
  bind_operations(module);
  bind_arrays(module);
  bind_selections(module);
  bind_records(module);
  bind_plain_sources(module);
  bind_shelf(module);
  bind_images(module);
}

}  // namespace fastloader::bindings
