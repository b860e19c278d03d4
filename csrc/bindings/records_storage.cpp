#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/records.h"
#include "storage/slow_storage.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;
using storage::FileFacts;
using storage::SlowStorage;
using storage::Staging;

// A fastloader.storage.origin.Origin. It releases the GIL while it waits.
class PythonOrigin : public storage::Origin {
 public:
  explicit PythonOrigin(nb::object origin) : origin_(share_between_threads(std::move(origin))) {}

  std::vector<FileFacts> describe(const std::vector<const std::string*>& names) override {
    const nb::gil_scoped_acquire gil;
    nb::list urls;
    for (const std::string* name : names) urls.append(bytes_of(*name));
    std::vector<FileFacts> all;
    for (const nb::handle facts : origin_->attr("describe")(urls)) {
      all.push_back({nb::cast<read::Version>(facts[0]), nb::cast<std::uint64_t>(facts[1]),
                     nb::cast<bool>(facts[2])});
    }
    return all;
  }

  const std::string* fetch(const std::vector<storage::Range>& ranges) override {
    const nb::gil_scoped_acquire gil;
    nb::list requests;
    for (const auto& range : ranges) {
      requests.append(
          nb::make_tuple(bytes_of(*range.name), range.version, range.offset, range.size_bytes));
    }
    // Copied here, so that a request that outlives an interrupted call cannot write to our memory.
    const nb::object replies = origin_->attr("fetch")(requests);
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const nb::object reply = replies[i];
      if (reply.is_none()) return ranges[i].name;
      const auto bytes = nb::cast<nb::bytes>(reply);
      if (bytes.size() != ranges[i].size_bytes) throw std::logic_error("a reply of the wrong size");
      std::memcpy(ranges[i].into, bytes.data(), bytes.size());
    }
    return nullptr;
  }

 private:
  std::shared_ptr<nb::object> origin_;
};

nb::bytearray read_bytes(SlowStorage& self, const nb::bytes& file, read::Version version,
                         std::int64_t offset, std::size_t size_bytes) {
  const std::string name = string_of(file);
  nb::bytearray bytes(nullptr, size_bytes);
  read::Read wanted{&name, version, offset, size_bytes, static_cast<std::byte*>(bytes.data())};
  {
    const ReleasedGil released;
    self.read(&wanted, 1);
  }
  if (wanted.absent) throw read::ReadError("Cannot read '" + name + "': there is no such file.");
  return bytes;
}

// A slow storage is asked about all the files at once.
std::vector<read::Version> versions(read::Storage& storage, const std::vector<nb::bytes>& files) {
  std::vector<std::string> names;
  std::vector<const std::string*> pointers;
  std::vector<read::Version> found;
  for (const nb::bytes& file : files) names.push_back(string_of(file));
  for (const std::string& name : names) pointers.push_back(&name);
  const ReleasedGil released;
  storage.look_up(pointers.data(), pointers.size());
  for (const std::string& name : names) found.push_back(storage.version(name));
  return found;
}

}  // namespace

void bind_slow_storage(nb::module_& module) {
  module.def("versions", &versions, "storage"_a, "names"_a);
  nb::class_<Staging>(module, "Staging")
      .def(
          "__init__",
          [](Staging* self, const nb::bytes& folder, int index, int blocks, std::uint64_t size) {
            new (self)
                Staging(string_of(folder), os::duplicate(index), os::duplicate(blocks), size);
          },
          "folder"_a, "index_descriptor"_a, "blocks_descriptor"_a, "ring_bytes"_a)
      .def_prop_ro("last_error", &Staging::last_error);

  nb::class_<SlowStorage, read::Storage>(module, "SlowStorage")
      .def(
          "__init__",
          [](SlowStorage* self, nb::object origin, std::shared_ptr<Staging> staging) {
            new (self) SlowStorage(
                origin.is_none() ? storage::drive_origin() : std::make_shared<PythonOrigin>(origin),
                std::move(staging));
          },
          "origin"_a.none(), "staging"_a.none(), "With no origin, names are paths.")
      .def("refresh", &SlowStorage::refresh)
      .def(
          "version_and_size",
          [](SlowStorage& self, const nb::bytes& file) {
            const std::string name = string_of(file);
            const ReleasedGil released;
            const FileFacts facts = self.facts(name);
            return std::pair(facts.version, facts.size_bytes);
          },
          "name"_a)
      .def("read_bytes", &read_bytes, "name"_a, "version"_a, "offset"_a, "size_bytes"_a);
}

}  // namespace fastloader::bindings
