#include "bindings/read.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "sources/records/array_record_shard.h"
#include "sources/records/mds_shard.h"
#include "sources/records/record_source.h"
#include "sources/records/table_shard.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;

template <class Element>
nb::ndarray<nb::numpy, Element> array_owning(std::unique_ptr<Element[]> data, std::size_t size) {
  const nb::capsule owner(data.get(), [](void* p) noexcept { delete[] static_cast<Element*>(p); });
  return {data.release(), {size}, owner};
}

// Keeps a batch's values until the GIL is held again.
class CollectingSink : public Sink {
 public:
  explicit CollectingSink(std::size_t size) : samples_(size), bytes_(size) {}

  void accept(std::size_t slot, const Sample& sample, std::vector<Target>& targets) override {
    samples_[slot] = sample;
    for (const Value& value : sample.values) {
      auto& bytes = bytes_[slot].emplace_back(new std::uint8_t[value.span.size]);
      targets.push_back({reinterpret_cast<std::byte*>(bytes.get())});
    }
  }

  // (values, draw, steps). A value is (bytes, why a pickle is no plain array), or the arguments of
  // fastloader.readers.datasets.record_samples._build_array.
  nb::tuple take(std::size_t slot) {
    const Sample& sample = samples_[slot];
    nb::list values;
    for (std::size_t i = 0; i < sample.values.size(); ++i) {
      const Value& value = sample.values[i];
      auto bytes = std::move(bytes_[slot][i]);
      if (value.form == Form::kBytes) {
        values.append(nb::make_tuple(nb::bytes(bytes.get(), value.span.size), value.dtype));
        continue;
      }
      values.append(nb::make_tuple(array_owning(std::move(bytes), value.span.size), value.dtype,
                                   value.shape, value.axes, value.form == Form::kLatin1Array,
                                   value.to_native_order));
    }
    return nb::make_tuple(values, sample.draw, sample.steps);
  }

 private:
  std::vector<Sample> samples_;
  std::vector<std::vector<std::unique_ptr<std::uint8_t[]>>> bytes_;
};

nb::list read_records(const RecordReader& reader, const Integers& indices, std::uint64_t seed) {
  CollectingSink sink(indices.size());
  {
    const ReleasedGil released;
    reader.read(indices, seed, sink);
  }
  nb::list samples;
  for (std::size_t slot = 0; slot < indices.size(); ++slot)
    samples.append(nb::make_tuple(reader.shard_of(indices[slot]), sink.take(slot)));
  return samples;
}

void bind_schema(nb::module_& module) {
  nb::enum_<Encoding>(module, "ColumnEncoding")
      .value("BYTES", Encoding::kBytes)
      .value("BARE_ARRAY", Encoding::kBareArray)
      .value("SHAPED_ARRAY", Encoding::kShapedArray)
      .value("TAGGED_ARRAY", Encoding::kTaggedArray)
      .value("PICKLE", Encoding::kPickle);
  nb::class_<Column>(module, "RecordColumn")
      .def(nb::init<std::string, std::size_t, Encoding, std::string, std::uint64_t, Integers,
                    std::int64_t>(),
           "name"_a, "position"_a, "encoding"_a, "dtype"_a, "item_bytes"_a, "shape"_a, "window"_a);
  nb::class_<Schema>(module, "RecordSchema")
      .def(nb::init<std::vector<std::uint32_t>, std::vector<Column>>(), "stored_sizes"_a,
           "columns"_a);
}

void bind_array_record_index(nb::module_& module) {
  using Index = ArrayRecordIndex;
  nb::class_<Index>(module, "ArrayRecordIndex")
      .def(
          "__init__",
          [](Index* self, Storage& storage, const nb::bytes& file, Version version,
             std::uint64_t file_bytes) {
            const std::string name = to_string(file);
            const ReleasedGil released;
            new (self) Index(read_array_record_index(storage, name, version, file_bytes));
          },
          "storage"_a, "name"_a, "version"_a, "file_bytes"_a)
      .def_prop_ro("records", [](const Index& self) { return self.chunks.back().first_record; })
      .def("__getstate__",
           [](const Index& self) {
             const nb::bytes chunks(self.chunks.data(), self.chunks.size() * sizeof(Index::Chunk));
             return std::tuple(chunks, self.is_compressed);
           })
      .def("__setstate__", [](Index& self, const std::tuple<nb::bytes, bool>& state) {
        const auto& [bytes, is_compressed] = state;
        std::vector<Index::Chunk> chunks(bytes.size() / sizeof(Index::Chunk));
        if (chunks.empty()) throw std::invalid_argument("a damaged ArrayRecord index");
        std::memcpy(chunks.data(), bytes.data(), chunks.size() * sizeof(Index::Chunk));
        new (&self) Index{std::move(chunks), is_compressed};
      });
}

void bind_shards(nb::module_& module) {
  bind_array_record_index(module);
  nb::class_<ShardFile>(module, "ShardFile")
      .def(
          "__init__",
          [](ShardFile* self, std::shared_ptr<Storage> storage, const nb::bytes& name,
             const nb::bytes& index_name, Version index_version, std::shared_ptr<Schema> schema) {
            new (self)
                ShardFile{storage, to_string(name), to_string(index_name), index_version, schema};
          },
          "storage"_a, "name"_a, "index_name"_a, "index_version"_a, "schema"_a);
  nb::class_<Shard>(module, "RecordShard");
  nb::class_<MdsShard, Shard>(module, "MdsShard")
      .def(nb::init<ShardFile, std::uint32_t, std::uint32_t, std::optional<Codec>, std::uint64_t>(),
           "file"_a, "records"_a, "raw_bytes"_a, "codec"_a.none(), "stored_bytes"_a);
  using Spans =
      nb::ndarray<const std::uint64_t, nb::shape<-1, -1, 2>, nb::c_contig, nb::device::cpu>;
  using Text = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  nb::class_<TableShard, Shard>(module, "TableShard")
      .def(
          "__init__",
          [](TableShard* self, const ShardFile& file, nb::handle spans, nb::handle text,
             std::uint64_t raw_bytes, std::optional<Codec> codec, std::uint64_t stored_bytes) {
            const auto numbers = nb::cast<Spans>(spans, false);
            const auto letters = nb::cast<Text>(text, false);
            FieldTable table{reinterpret_cast<const Span*>(numbers.data()),
                             numbers.shape(0),
                             numbers.shape(1),
                             {reinterpret_cast<const std::byte*>(letters.data()), letters.size()},
                             share(nb::make_tuple(spans, text))};
            new (self) TableShard(file, std::move(table), raw_bytes, codec, stored_bytes);
          },
          "file"_a, "spans"_a, "text"_a, "raw_bytes"_a, "codec"_a.none(), "stored_bytes"_a);
  nb::class_<ArrayRecordShard, Shard>(module, "ArrayRecordShard")
      .def(nb::init<ShardFile, std::shared_ptr<ArrayRecordIndex>>(), "file"_a, "index"_a);
}

void bind_reader(nb::module_& module) {
  nb::class_<Grouping>(module, "RecordGrouping")
      .def_prop_ro("starts",
                   [](const Grouping& self) {
                     return nb::bytes(self.starts.data(), self.starts.size() * 8);
                   })
      .def_ro("largest_bytes", &Grouping::largest_bytes)
      .def_ro("total_bytes", &Grouping::total_bytes)
      .def_ro("needs_whole_groups", &Grouping::needs_whole_groups)
      .def_ro("table_bytes", &Grouping::table_bytes);
  announcing(nb::class_<RecordReader>(module, "RecordReader"))
      .def(nb::init<std::vector<std::shared_ptr<const Shard>>, std::shared_ptr<Counters>>(),
           "shards"_a, "counters"_a)
      .def("use_cache", &RecordReader::use_cache, "cache"_a, "keeps_single_records"_a)
      .def("grouping", &RecordReader::grouping)
      .def("read", &read_records, "indices"_a, "seed"_a);
  nb::class_<RecordField>(module, "RecordField")
      .def(nb::init<std::string, Integers, std::optional<Chain>>(), "dtype"_a, "shape"_a,
           "chain"_a.none());
  nb::class_<RecordSource, BatchSource>(module, "RecordSource")
      .def(nb::init<std::shared_ptr<RecordReader>, std::vector<RecordField>>(), "reader"_a,
           "fields"_a);
}

}  // namespace

void bind_records(nb::module_& module) {
  bind_schema(module);
  bind_shards(module);
  bind_reader(module);
}

}  // namespace fastloader::bindings
