// Sources over what Python holds, and the one that puts sources side by side.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/diversion.h"
#include "bindings/read.h"
#include "sources/plain_sources.h"
#include "sources/zip_source.h"
#include "storage/files_ahead.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;

// One field of bytes, which `read(indices)` gives as a list.
class PythonBytes final : public BatchSource {
 public:
  explicit PythonBytes(const nb::callable& read) : read_(share(read)) {}

  std::vector<std::size_t> field_bytes() const override { return {sizeof(VaryingValue)}; }

  void fill(const BatchRequest& request) override {
    calling_python([&] {
      const auto values = nb::cast<nb::list>(nb::handle(read_.get())(request.indices));
      for (std::size_t i = 0; i < request.indices.size(); ++i) {
        const auto bytes = nb::cast<nb::bytes>(values[i]);
        std::byte* const field = request.outputs.at(0) + i * sizeof(VaryingValue);
        std::memcpy(request.arena->allocate(bytes.size(), field), bytes.data(), bytes.size());
      }
    });
  }

 private:
  std::shared_ptr<PyObject> read_;
};

// The (path, label) pairs of a list, as they were when it was made. No path is copied.
struct LabelledFiles {
  LabelledFiles(const nb::list& samples, const nb::bytes& folder) {
    pairs.extend(samples);
    nb::list owners;
    owners.append(pairs);
    std::vector<std::string_view> paths;
    const auto labels = std::make_shared<Integers>();
    for (nb::handle pair : pairs) {
      const bool is_pair = PyTuple_CheckExact(pair.ptr()) && nb::len(pair) == 2;
      PyObject* const path = is_pair ? PyTuple_GetItem(pair.ptr(), 0) : Py_None;
      PyObject* const label = is_pair ? PyTuple_GetItem(pair.ptr(), 1) : Py_None;
      if (!PyUnicode_CheckExact(path) || !PyLong_CheckExact(label) ||
          !nb::try_cast(nb::handle(label), labels->emplace_back())) {
        throw nb::type_error("its samples are not all tuples of a str and an int");
      }
      paths.push_back(encoded(path, owners));
    }
    files = std::make_shared<WholeFiles>(to_string(folder), std::move(paths), share(owners));
    classes = std::make_shared<MemoryRows>(reinterpret_cast<const std::byte*>(labels->data()),
                                           labels->size(), sizeof(std::int64_t), labels);
  }

  static std::string_view encoded(PyObject* path, nb::list& owners) {
    Py_ssize_t size = 0;
    const char* const text = PyUnicode_AsUTF8AndSize(path, &size);
    if (text && size == PyUnicode_GetLength(path)) return {text, std::size_t(size)};  // ASCII.
    PyErr_Clear();
    const auto bytes = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(path));
    if (!bytes.is_valid()) throw nb::python_error();
    owners.append(bytes);
    return {bytes.c_str(), bytes.size()};
  }

  // By identity, since a label of 1.0 equals one of 1.
  bool is_of(const nb::list& samples) const {
    if (samples.size() != pairs.size()) return false;
    auto pair = pairs.begin();
    for (nb::handle sample : samples) {
      if (!sample.is(*pair++)) return false;
    }
    return true;
  }

  nb::list pairs;  // Nobody may change it.
  std::shared_ptr<BatchSource> files, classes;
};

// The files of a batch that Python loads. A dataset's own threads may take from it as it closes.
class OpenedAhead {
 public:
  OpenedAhead(const nb::list& paths, bool holds, DrivePace& pace) {
    std::vector<std::string> names;
    for (nb::handle path : paths) names.push_back(to_string(nb::cast<nb::bytes>(path)));
    files_ = std::make_shared<FilesAhead>(std::move(names), holds, pace);
  }

  std::optional<os::Descriptor> take(const nb::bytes& path) {
    const std::string name = to_string(path);
    const auto files = files_;
    const ReleasedGil released;
    os::Descriptor file = files ? files->take_if_current(name) : os::Descriptor();
    return file ? std::optional(std::move(file)) : std::nullopt;
  }

  bool has_begun_all() const { return files_ && files_->has_begun_all(); }

  void close() {
    auto files = std::move(files_);
    if (pid_ != os::process_id()) static_cast<void>(new auto(files));  // A fork has no threads.
    const ReleasedGil released;
    files.reset();
  }

 private:
  std::shared_ptr<FilesAhead> files_;
  int pid_ = os::process_id();
};

}  // namespace

void bind_plain_sources(nb::module_& module) {
  module.attr("SLOW_FILE_S") = DrivePace::kSlowS;
  module.attr("OPEN_FILES_STAY") = os::kOpenFilesStay;
  nb::class_<Diversion>(module, "Diversion")
      .def(nb::init<nb::handle, const nb::callable&>(), "function"_a, "hook_for"_a)
      .def("close", &Diversion::close);
  nb::class_<DrivePace>(module, "DrivePace")
      .def(nb::init<>())
      .def("note", &DrivePace::note, "waited_s"_a)
      .def_prop_ro("is_slow", &DrivePace::is_slow);
  nb::class_<OpenedAhead>(module, "FilesAhead")
      .def(nb::init<const nb::list&, bool, DrivePace&>(), "paths"_a, "holds"_a, "pace"_a,
           nb::keep_alive<1, 4>())
      .def("take", &OpenedAhead::take, "path"_a)
      .def_prop_ro("has_begun_all", &OpenedAhead::has_begun_all)
      .def("close", &OpenedAhead::close);
  nb::class_<ZipSource, BatchSource>(module, "ZipSource")
      .def(nb::init<std::vector<std::shared_ptr<BatchSource>>, std::vector<std::size_t>>(),
           "sources"_a, "owners"_a);
  nb::class_<MemoryRows, BatchSource>(module, "MemoryRows")
      .def(
          "__init__",
          [](MemoryRows* self, nb::handle buffer, std::size_t rows, std::size_t row_bytes) {
            // A view, which also keeps an array from being resized.
            const auto view = nb::steal(PyMemoryView_FromObject(buffer.ptr()));
            if (!view.is_valid()) throw nb::python_error();
            const Bytes bytes(view, rows * row_bytes, Bytes::kReadOnly);
            new (self) MemoryRows(bytes.data(), rows, row_bytes, share(view));
          },
          "buffer"_a, "rows"_a, "row_bytes"_a);
  nb::class_<PythonBytes, BatchSource>(module, "PythonBytes").def(nb::init<nb::callable>());
  nb::class_<WholeFiles, BatchSource>(module, "WholeFiles");
  nb::class_<LabelledFiles>(module, "LabelledFiles", nb::is_weak_referenceable())
      .def(nb::init<nb::list, nb::bytes>(), "samples"_a, "folder"_a)
      .def("is_of", &LabelledFiles::is_of)
      .def_ro("pairs", &LabelledFiles::pairs)
      .def_ro("files", &LabelledFiles::files)
      .def_ro("classes", &LabelledFiles::classes);
}

}  // namespace fastloader::bindings
