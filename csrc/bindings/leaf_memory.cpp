// The bytes of one tensor of a batch. transport/sharing.py says why they need an owner of their
// own.
#include "bindings/leaf_memory.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <new>
#include <stdexcept>
#include <unordered_map>

#include "os/overlay.h"
#include "ring/ring.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;

// Only a leaf with pages of its own can be shared in place. A program that holds more than this
// many small ones is collecting them, and further ones are packed closely.
constexpr std::size_t kMostPagedLeaves = 4096;
constexpr std::size_t kPackedAlignment = 64;

// The GIL guards all of this class.
class LeafMemory {
 public:
  explicit LeafMemory(std::size_t size_bytes)
      : has_own_pages_(paged_leaves_ < kMostPagedLeaves),
        alignment_(has_own_pages_ ? os::page_bytes() : kPackedAlignment) {
    const std::size_t rounded = (size_bytes + alignment_ - 1) / alignment_ * alignment_;
    void* data = ::operator new(rounded, std::align_val_t(alignment_));
    pages_ = {static_cast<std::byte*>(data), size_bytes, /*is_mapping=*/false};
    paged_leaves_ += has_own_pages_;
    by_address()[pages_.data] = this;
  }

  // A part of a buffer that never moves. In a lease, no other leaf may start on its last page.
  LeafMemory(nb::object buffer, std::size_t offset, std::size_t size_bytes)
      : buffer_(std::move(buffer)) {
    Py_buffer view;
    if (PyObject_GetBuffer(buffer_.ptr(), &view, PyBUF_WRITABLE) != 0) throw nb::python_error();
    const bool fits = offset + size_bytes <= static_cast<std::size_t>(view.len);
    pages_ = {static_cast<std::byte*>(view.buf) + offset, size_bytes, /*is_mapping=*/true};
    PyBuffer_Release(&view);
    if (!fits) throw std::runtime_error("a worker's message is damaged: a leaf exceeds its slot");
    has_own_pages_ = nb::isinstance<Lease>(buffer_) && offset % os::page_bytes() == 0;
    by_address()[pages_.data] = this;
  }

  LeafMemory(const LeafMemory&) = delete;

  ~LeafMemory() {
    const auto entry = by_address().find(pages_.data);
    if (entry != by_address().end() && entry->second == this) by_address().erase(entry);
    if (twin_ && !os::lift_overlay(pages_)) {
      buffer_.release();  // Another process still sees these pages, so they are given up for good.
    } else if (!buffer_) {
      paged_leaves_ -= has_own_pages_;
      ::operator delete(pages_.data, std::align_val_t(alignment_));
    }
  }

  static nb::object at(std::uintptr_t address, std::size_t size_bytes) {
    const auto entry = by_address().find(reinterpret_cast<std::byte*>(address));
    const bool is_it = entry != by_address().end() && entry->second->size_bytes() == size_bytes;
    return is_it ? nb::find(entry->second) : nb::none();
  }

  std::byte* data() const { return pages_.data; }
  std::size_t size_bytes() const { return pages_.size_bytes; }
  bool has_own_pages() const { return has_own_pages_; }
  nb::object twin() const { return twin_ ? twin_ : nb::none(); }

  // It keeps the GIL, so no thread starts another operation on the tensor meanwhile.
  void share(nb::object twin, int file, std::uintptr_t file_data) {
    if (has_own_pages_ && !twin_ &&
        os::lay_over(pages_, file, reinterpret_cast<std::byte*>(file_data))) {
      twin_ = std::move(twin);
    }
  }

 private:
  // Never destroyed, since a batch may outlive this module's statics.
  static std::unordered_map<const std::byte*, LeafMemory*>& by_address() {
    static auto* const leaves = new std::unordered_map<const std::byte*, LeafMemory*>;
    return *leaves;
  }

  static inline std::size_t paged_leaves_ = 0;

  bool has_own_pages_ = false;
  std::size_t alignment_ = 0;
  os::Pages pages_{};
  nb::object buffer_, twin_;
};

int export_leaf(PyObject* self, Py_buffer* view, int flags) {
  const LeafMemory& leaf = *nb::inst_ptr<LeafMemory>(self);
  return PyBuffer_FillInfo(view, self, leaf.data(), static_cast<Py_ssize_t>(leaf.size_bytes()),
                           /*readonly=*/0, flags);
}

PyType_Slot leaf_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_leaf)}, {0, nullptr}};

nb::list scatter(const nb::bytes& source, std::size_t start,
                 const std::vector<std::pair<std::size_t, std::size_t>>& extents) {
  nb::list leaves;
  for (const auto& [offset, size_bytes] : extents) {
    if (start + offset + size_bytes > source.size()) {
      throw std::runtime_error("a worker's message is damaged: it is cut short");
    }
    const nb::object object = nb::inst_alloc(nb::type<LeafMemory>());
    const auto* leaf = new (nb::inst_ptr<LeafMemory>(object)) LeafMemory(size_bytes);
    nb::inst_mark_ready(object);
    std::memcpy(leaf->data(), source.c_str() + start + offset, size_bytes);
    leaves.append(object);
  }
  return leaves;
}

}  // namespace

void bind_leaf_memory(nb::module_& module) {
  nb::class_<LeafMemory>(module, "LeafMemory", nb::type_slots(leaf_slots))
      .def(nb::init<std::size_t>(), "size_bytes"_a)
      .def(nb::init<nb::object, std::size_t, std::size_t>(), "buffer"_a, "offset"_a, "size_bytes"_a)
      .def_static("at", &LeafMemory::at, "address"_a, "size_bytes"_a,
                  nb::sig("def at(address: int, size_bytes: int) -> LeafMemory | None"))
      .def_prop_ro("has_own_pages", &LeafMemory::has_own_pages)
      .def_prop_ro("twin", &LeafMemory::twin)
      .def("share", &LeafMemory::share, "twin"_a, "file"_a, "file_data"_a,
           "Maps the file of `twin`, a shared storage of the same size, here. If it can.");
  module.def("scatter", &scatter, "source"_a, "start"_a, "extents"_a,
             "Copies each (offset, size) after `start` into a LeafMemory of its own.");
}

}  // namespace fastloader::bindings
