// Chunk maps, and the sources that read samples from them.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/read.h"
#include "sources/arrays/array_source.h"
#include "sources/arrays/hdf5_index.h"
#include "sources/concat_source.h"
#include "sources/file_source.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;
using Words = nb::ndarray<std::uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

ChunkTable to_table(nb::handle words) {
  const auto view = nb::cast<Words>(words, false);
  if (view.size() < 2) throw nb::value_error("a chunk table starts with its state");
  return {view.data(), view.size(), share(words)};
}

// `read(chunk)` returns the chunk as a contiguous array.
LibraryReader to_library_reader(nb::handle read, const Layout& layout) {
  if (read.is_none()) return {};
  std::size_t size_bytes = layout.element.size_bytes;
  for (const auto length : layout.chunk_shape) size_bytes *= length;
  return [read = share(read), size_bytes](std::uint64_t chunk, std::byte* into) {
    // Not on a native thread: the library's lock may be held by one that is waiting for it.
    if (!PyGILState_GetThisThreadState()) throw_not_ready();
    const nb::gil_scoped_acquire gil;
    const nb::object values = nb::handle(read.get())(chunk);
    std::memcpy(into, Bytes(values, size_bytes, Bytes::kReadOnly).data(), size_bytes);
  };
}

// A filter is its stored and decoded types, such as "i2", with its scale and offset.
using GivenFilter = std::tuple<std::string, std::string, double, double>;
using GivenStage = std::pair<Codec, std::variant<std::uint64_t, GivenFilter>>;

Stage to_stage(const GivenStage& given) {
  const auto* filter = std::get_if<GivenFilter>(&given.second);
  if (!filter) return {given.first, std::get<std::uint64_t>(given.second)};
  const auto type = [](const std::string& name) {
    return NumberType{name.at(0), static_cast<std::uint8_t>(name.at(1) - '0')};
  };
  const auto& [stored, decoded, scale, offset] = *filter;
  return {given.first, 0, {type(stored), type(decoded), scale, offset}};
}

void bind_maps(nb::module_& module) {
  nb::class_<Layout>(module, "Layout")
      .def(
          "__init__",
          [](Layout* layout, const nb::bytes& name, const nb::bytes& identity, Integers shape,
             Integers chunk_shape, Integers strides, std::size_t header_bytes, Element element,
             const nb::bytes& fill, const std::vector<GivenStage>& stages) {
            new (layout) Layout{to_string(name),
                                mix(0, to_string(identity)),
                                std::move(shape),
                                std::move(chunk_shape),
                                std::move(strides),
                                header_bytes,
                                element,
                                to_string(fill),
                                {}};
            for (const GivenStage& stage : stages) layout->stages.push_back(to_stage(stage));
          },
          "name"_a, "identity"_a, "shape"_a, "chunk_shape"_a, "strides"_a, "header_bytes"_a,
          "element"_a, "fill"_a, "stages"_a);

  nb::class_<ChunkMap>(module, "ChunkMap");
  module.attr("INDEX_NOT_READY") = kIndexNotReady;

  module.def(
      "table_map",
      [](const Layout& layout, std::shared_ptr<Storage> storage, const nb::bytes& file,
         Version version, nb::handle table, nb::handle read) {
        return table_map(layout, std::move(storage), to_string(file), version, to_table(table),
                         to_library_reader(read, layout));
      },
      "layout"_a, "storage"_a, "file"_a, "version"_a, "table"_a, "read"_a.none());
  module.def(
      "zarr_map",
      [](Layout layout, std::shared_ptr<Storage> storage, const nb::bytes& metadata_file,
         Version version, const nb::bytes& prefix, std::string separator, bool is_scalar,
         Integers chunks_per_shard, bool index_at_end, bool index_has_checksum, nb::handle read) {
        auto library = to_library_reader(read, layout);
        return zarr_map(std::move(layout), std::move(storage),
                        {to_string(metadata_file), version, to_string(prefix), std::move(separator),
                         is_scalar, std::move(chunks_per_shard), index_at_end, index_has_checksum},
                        std::move(library));
      },
      "layout"_a, "storage"_a, "metadata_file"_a, "version"_a, "prefix"_a, "separator"_a,
      "is_scalar"_a, "chunks_per_shard"_a, "index_at_end"_a, "index_has_checksum"_a,
      "read"_a.none());
  module.def("library_map",
             [](const Layout& layout, nb::callable read, std::shared_ptr<Counters> generation) {
               return library_map(layout, to_library_reader(read, layout), std::move(generation));
             });
  module.def("memory_map", [](Layout layout, std::uintptr_t address, nb::handle owner) {
    return memory_map(std::move(layout), reinterpret_cast<const std::byte*>(address), share(owner));
  });

  module.def("list_hdf5_chunks",
             [](const nb::bytes& library, std::int64_t dataset_id, Integers shape,
                Integers chunk_shape, std::size_t filters, nb::handle table) {
               const auto path = to_string(library);
               const auto entries = to_table(table);
               const ReleasedGil release;
               return list_hdf5_chunks(
                   path, dataset_id, {std::move(shape), std::move(chunk_shape), filters}, entries);
             });
  module.def("set_table_state",
             [](nb::handle table, std::uint64_t state) { to_table(table).set_state(state); });
}

void bind_sources(nb::module_& module) {
  nb::class_<JoinedArray>(module, "JoinedArray")
      .def(nb::init<std::vector<std::shared_ptr<ChunkMap>>, std::shared_ptr<ChunkCache>, bool>(),
           "parts"_a, "cache"_a.none(), "keeps_all"_a);
  using Field = ArraySource::Field;
  nb::class_<Field>(module, "ArrayField")
      .def(nb::init<std::shared_ptr<JoinedArray>, Integers, Chain, bool>(), "array"_a, "shape"_a,
           "chain"_a, "overlap"_a);
  announcing(nb::class_<ArraySource, BatchSource>(module, "ArraySource"))
      .def(
          "__init__",
          [](ArraySource* source, const std::vector<Field>& fields, Integers counts, Integers steps,
             Integers origin, std::shared_ptr<Counters> counters) {
            new (source)
                ArraySource(fields, {std::move(counts), std::move(steps), std::move(origin)},
                            std::move(counters));
          },
          "fields"_a, "counts"_a, "steps"_a, "origin"_a, "counters"_a)
      .def("read",
           [](ArraySource& source, const Indices& indices, const nb::list& outputs) {
             fill_outputs(source, request_for(to_vector(indices)), outputs,
                          [&](auto& r) { source.read(r); });
           })
      .def("read_one", [](ArraySource& source, std::int64_t index, const nb::list& outputs) {
        fill_outputs(source, request_for({index}), outputs, [&](auto& r) { source.read(r); });
      });

  nb::class_<FileSource, BatchSource>(module, "FileSource")
      .def("__init__",
           [](FileSource* source, std::shared_ptr<Storage> storage,
              const std::vector<nb::bytes>& files, const nb::bytes& header, const Chain& chain,
              std::shared_ptr<Counters> counters) {
             std::vector<std::string> names;
             for (const auto& file : files) names.push_back(to_string(file));
             new (source) FileSource(std::move(storage), std::move(names), to_string(header), chain,
                                     std::move(counters));
           })
      .def("read", [](FileSource& source, const Indices& indices, const nb::list& outputs) {
        fill_outputs(source, request_for(to_vector(indices)), outputs,
                     [&](auto& r) { source.fill(r); });
      });

  nb::class_<ConcatSource, BatchSource>(module, "ConcatSource")
      .def(nb::init<std::vector<std::shared_ptr<BatchSource>>, Integers>());
}

}  // namespace

void bind_arrays(nb::module_& module) {
  bind_maps(module);
  bind_sources(module);
}

}  // namespace fastloader::bindings
