#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/read.h"
#include "storage/slow_storage.h"
#include "storage/versions.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;

void translate_read_error(const std::exception_ptr& thrown, void* changed) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ReadError& error) {
    PyObject* type = error.kind == ReadError::Kind::kChanged    ? static_cast<PyObject*>(changed)
                     : error.kind == ReadError::Kind::kMismatch ? PyExc_ValueError
                                                                : PyExc_OSError;
    PyErr_SetObject(type, message_of(error).ptr());
  }
}

// A fastloader.readers.storage.url_backend.UrlBackend. It releases the GIL while it waits.
class PythonBackend : public Backend {
 public:
  explicit PythonBackend(nb::object backend) : backend_(share(backend)) {}

  std::vector<FileFacts> describe(const std::vector<const std::string*>& names) override {
    const nb::gil_scoped_acquire gil;
    nb::list urls;
    for (const std::string* name : names) urls.append(to_bytes(*name));
    std::vector<FileFacts> all;
    for (const nb::handle facts : nb::handle(backend_.get()).attr("describe")(urls)) {
      all.push_back({nb::cast<Version>(facts[0]), nb::cast<std::uint64_t>(facts[1]),
                     nb::cast<bool>(facts[2])});
    }
    return all;
  }

  const std::string* fetch(const std::vector<Range>& ranges) override {
    const nb::gil_scoped_acquire gil;
    nb::list requests;
    for (const auto& range : ranges) {
      requests.append(
          nb::make_tuple(to_bytes(*range.name), range.version, range.offset, range.size_bytes));
    }
    // Copied here, so that a request that outlives an interrupted call cannot write to our memory.
    const nb::object replies = nb::handle(backend_.get()).attr("fetch")(requests);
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
  std::shared_ptr<PyObject> backend_;
};

nb::bytearray read_bytes(SlowStorage& self, const nb::bytes& file, Version version,
                         std::int64_t offset, std::size_t size_bytes) {
  const std::string name = to_string(file);
  nb::bytearray bytes(nullptr, size_bytes);
  Read wanted{&name, version, offset, size_bytes, static_cast<std::byte*>(bytes.data())};
  {
    const ReleasedGil released;
    self.read(&wanted, 1);
  }
  return bytes;
}

// A slow storage is asked about all the files at once.
std::vector<Version> versions(Storage& storage, const std::vector<nb::bytes>& files) {
  std::vector<std::string> names;
  std::vector<const std::string*> pointers;
  std::vector<Version> found;
  for (const nb::bytes& file : files) names.push_back(to_string(file));
  for (const std::string& name : names) pointers.push_back(&name);
  const ReleasedGil released;
  storage.look_up(pointers.data(), pointers.size());
  for (const std::string& name : names) found.push_back(storage.version(name));
  return found;
}

}  // namespace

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
  nb::class_<LibraryFiles, Storage>(module, "LibraryFiles")
      .def(
          "__init__",
          [](LibraryFiles* self, const nb::bytes& opened, Version version) {
            new (self) LibraryFiles(to_string(opened), version);
          },
          "opened"_a, "version"_a)
      .def("borrow", &LibraryFiles::borrow, "descriptor"_a);
  module.attr("CAN_BORROW_DESCRIPTORS") = LibraryFiles::kCanBorrow;
  module.def(
      "version_of_descriptor",
      [](int number, const nb::bytes& path, bool may_wait) {
        return version_of(to_string(path), os::status_of(number), may_wait);
      },
      "descriptor"_a, "path"_a, "may_wait"_a = false);
  module.def("is_settled", is_settled, "version"_a);
  module.def("have_same_stamps", have_same_stamps, "one"_a, "other"_a);
  module.def("versions", &versions, "storage"_a, "names"_a);
  nb::class_<Staging>(module, "Staging")
      .def(
          "__init__",
          [](Staging* self, const nb::bytes& folder, int index, int blocks, std::uint64_t size) {
            new (self)
                Staging(to_string(folder), os::duplicate(index), os::duplicate(blocks), size);
          },
          "folder"_a, "index_descriptor"_a, "blocks_descriptor"_a, "ring_bytes"_a)
      .def_prop_ro("last_error", &Staging::last_error);

  nb::class_<SlowStorage, Storage>(module, "SlowStorage")
      .def(
          "__init__",
          [](SlowStorage* self, nb::object backend, std::shared_ptr<Staging> staging) {
            new (self) SlowStorage(
                backend.is_none() ? drive_backend() : std::make_shared<PythonBackend>(backend),
                std::move(staging));
          },
          "backend"_a.none(), "staging"_a.none(), "With no backend, names are paths.")
      .def("refresh", &SlowStorage::refresh)
      .def(
          "version_and_size",
          [](SlowStorage& self, const nb::bytes& file) {
            const std::string name = to_string(file);
            const ReleasedGil released;
            const FileFacts facts = self.facts(name);
            return std::pair(facts.version, facts.size_bytes);
          },
          "name"_a)
      .def("read_bytes", &read_bytes, "name"_a, "version"_a, "offset"_a, "size_bytes"_a);
}

}  // namespace fastloader::bindings
