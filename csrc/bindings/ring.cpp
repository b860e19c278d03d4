#include "ring/ring.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "bindings/bindings.h"
#include "os/compiler.h"
#include "ring/copy.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;

int export_lease(PyObject* self, Py_buffer* view, int flags) {
  const Lease& lease = *nb::inst_ptr<Lease>(self);
  return PyBuffer_FillInfo(view, self, lease.data(), static_cast<Py_ssize_t>(lease.size_bytes()),
                           /*readonly=*/0, flags);
}

int export_mapping(PyObject* self, Py_buffer* view, int flags) {
  const os::Mapping& mapping = *nb::inst_ptr<os::Mapping>(self);
  return PyBuffer_FillInfo(view, self, mapping.data(), static_cast<Py_ssize_t>(mapping.size()),
                           /*readonly=*/0, flags);
}

PyType_Slot mapping_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_mapping)},
                               {0, nullptr}};
PyType_Slot lease_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_lease)},
                             {0, nullptr}};

std::uintptr_t address_of(const std::byte* data) { return reinterpret_cast<std::uintptr_t>(data); }

void gather(std::uintptr_t target, const std::vector<std::uintptr_t>& sources,
            std::size_t each_bytes) {
  const std::size_t total_bytes = each_bytes * sources.size();
  std::optional<ReleasedGil> unlocked;
  if (total_bytes >= 1 << 20) unlocked.emplace();
  auto* next = reinterpret_cast<std::byte*>(target);
  for (const std::uintptr_t source : sources) {
    copy_into_batch(next, reinterpret_cast<const std::byte*>(source), each_bytes, total_bytes);
    next += each_bytes;
  }
}

using Numbers = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig>;

bool gather_rows(std::uintptr_t target, std::int64_t target_rows, std::size_t row_bytes,
                 std::uintptr_t source, std::int64_t source_rows, std::size_t step_bytes,
                 const Numbers& rows, const std::optional<Numbers>& places) {
  constexpr std::size_t kAhead = 8;  // Shuffled rows miss the cache, and can wait side by side.
  const std::size_t count = rows.size(), total_bytes = row_bytes * target_rows;
  if (places && places->size() != count) return false;
  const auto row_at = [&](std::size_t i) {
    const std::int64_t row = rows.data()[i];
    return row < 0 ? row + source_rows : row;
  };
  std::optional<ReleasedGil> unlocked;
  if (total_bytes >= 1 << 20) unlocked.emplace();
  for (std::size_t i = 0; i < count; ++i) {
    const std::int64_t row = row_at(i), place = places ? places->data()[i] : std::int64_t(i);
    if (row < 0 || row >= source_rows || place < 0 || place >= target_rows) return false;
    if (i + kAhead < count) {
      os::prefetch(reinterpret_cast<void*>(source + row_at(i + kAhead) * step_bytes));
    }
    if (row_bytes == 0) continue;
    copy_into_batch(reinterpret_cast<std::byte*>(target + place * row_bytes),
                    reinterpret_cast<const std::byte*>(source + row * step_bytes), row_bytes,
                    total_bytes);
  }
  return true;
}

}  // namespace

void bind_ring(nb::module_& module) {
  module.attr("CAN_DISCARD") = os::kCanDiscard;
  module.attr("SMALL_LEAF_BYTES") = kSmallLeafBytes;

  nb::class_<Segment>(module, "Segment")
      .def_prop_ro("address", [](const Segment& self) { return address_of(self.mapping.data()); })
      .def_prop_ro("size_bytes", [](const Segment& self) { return self.mapping.size(); });

  nb::class_<os::Mapping>(module, "PrivateView", nb::type_slots(mapping_slots));

  nb::class_<Lease>(module, "Lease", nb::type_slots(lease_slots), nb::is_weak_referenceable())
      .def_prop_ro("address", [](const Lease& self) { return address_of(self.data()); })
      .def_prop_ro("size_bytes", &Lease::size_bytes)
      .def_prop_ro("segment", [](const Lease& self) { return self.segment(); })
      .def("private_view", &Lease::private_view, nb::keep_alive<0, 1>())
      .def("retire", &Lease::retire);

  nb::class_<Ring>(module, "Ring")
      .def_static("create", &Ring::create)
      .def_prop_ro("descriptor", &Ring::descriptor)
      .def_prop_ro("size_bytes", &Ring::size_bytes)
      .def_prop_ro("evictions", &Ring::evictions)
      .def("holds", &Ring::holds)
      .def("pin", &Ring::pin)
      .def("close", &Ring::close, WithoutGil());

  module.def("held_leases", &Ring::held_leases);
  module.def("gather", &gather, "target"_a, "sources"_a, "each_bytes"_a,
             "Copies blocks of one size to consecutive places. The caller vouches for them.");
  module.def("gather_rows", &gather_rows, "target"_a, "target_rows"_a, "row_bytes"_a, "source"_a,
             "source_rows"_a, "step_bytes"_a, "rows"_a, "places"_a.none(),
             "Copies rows to their places, or in order. Returns false for one out of range.");
  module.def(
      "view_at",
      [](std::uintptr_t address, Py_ssize_t size_bytes) {
        static char nothing;
        char* start = size_bytes ? reinterpret_cast<char*>(address) : &nothing;
        return nb::steal(PyMemoryView_FromMemory(start, size_bytes, PyBUF_WRITE));
      },
      nb::sig("def view_at(address: int, size_bytes: int, /) -> memoryview"),
      "The bytes at an address. The caller keeps them alive.");
}

}  // namespace fastloader::bindings
