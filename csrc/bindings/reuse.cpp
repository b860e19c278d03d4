// What reuse/ compares with: the tape, and a digest of memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>
#include <structmember.h>

#include "bindings/tape.h"
#include "storage/digest.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;

void make_layout(TypeLayout* self, bool is_constant, bool is_instance, bool has_dict,
                 bool is_visited, std::optional<Aspect> content, nb::tuple slots) {
  TypeLayout layout{is_constant, is_instance, has_dict, is_visited, content, {}};
  for (nb::handle slot : slots) {
    const auto* descriptor = reinterpret_cast<PyMemberDescrObject*>(slot.ptr());
    if (Py_TYPE(slot.ptr()) != &PyMemberDescr_Type || descriptor->d_member->type != T_OBJECT_EX) {
      throw nb::type_error("expected the descriptors of __slots__");
    }
    layout.slot_offsets.push_back(descriptor->d_member->offset);
  }
  new (self) TypeLayout(std::move(layout));
}

}  // namespace

void bind_reuse(nb::module_& module) {
  nb::enum_<Aspect>(module, "Aspect")
      .value("INSTANCE", Aspect::kInstance)
      .value("LIST", Aspect::kList)
      .value("TUPLE", Aspect::kTuple)
      .value("DICT", Aspect::kDict)
      .value("SET", Aspect::kSet)
      .value("CELL", Aspect::kCell)
      .value("HELD", Aspect::kHeld)
      .value("SELF", Aspect::kSelf)
      .value("FUNCTION", Aspect::kFunction)
      .value("NAME", Aspect::kName)
      .value("ITEMS", Aspect::kItems)
      .value("NAMESPACE", Aspect::kNamespace)
      .value("VALUE", Aspect::kValue);

  nb::class_<TypeLayout>(module, "TypeLayout")
      .def("__init__", &make_layout, nb::kw_only(), "is_constant"_a = false,
           "is_instance"_a = false, "has_dict"_a = false, "is_visited"_a = false,
           "content"_a = nb::none(), "slots"_a = nb::tuple());

  auto tape =
      nb::class_<Tape>(module, "Tape")
          .def(nb::init<nb::object, nb::object, nb::object, double, double>(), "layout_of"_a,
               "bookkeeping"_a, "missing"_a, "budget_s"_a, "most_nodes"_a)
          .def("advance", &Tape::advance)
          .def("add", &Tape::add, "node"_a, "aspect"_a, "read"_a.none(), "flags"_a,
               "followed"_a.none())
          .def("spend", &Tape::spend, "seconds"_a, "node"_a)
          .def("allow", &Tape::allow, "seconds"_a)
          .def("renew", &Tape::renew, "entry"_a)
          .def("release", &Tape::release)
          .def("retake", &Tape::retake)
          .def("mark", &Tape::mark, "node"_a)
          .def("reach", &Tape::reach, "entry"_a, "is_strict"_a)
          .def("glance", &Tape::glance, "entry"_a)
          .def("digests", &Tape::digests)
          .def("fingerprint", &Tape::fingerprint, "describe"_a)
          .def("next_change", &Tape::next_change, "start"_a, "skipped_flags"_a, "required_flags"_a)
          .def("first_difference", &Tape::first_difference, "other"_a)
          .def("items", &Tape::items, "entry"_a, "with_nodes"_a)
          .def("item_constant", &Tape::item_constant, "entry"_a, "place"_a)
          .def("at", &Tape::object, "node"_a)
          .def("type_at", &Tape::type, "node"_a)
          .def("source", &Tape::source, "node"_a)
          .def("contains", &Tape::contains, "object"_a.none())
          .def("node_of", [](const Tape& self, std::size_t at) { return self.entry(at).node; })
          .def("aspect_of", [](const Tape& self, std::size_t at) { return self.entry(at).aspect; })
          .def("count_of", [](const Tape& self, std::size_t at) { return self.entry(at).count; })
          .def("__len__", &Tape::size)
          .def_prop_ro("size_bytes", &Tape::size_bytes)
          .def_prop_ro("cost_s", &Tape::cost_s);
  tape.attr("PARENT_ONLY") = static_cast<int>(Tape::kParentOnly);
  tape.attr("SLOW") = static_cast<int>(Tape::kSlow);
  tape.attr("TRUSTED") = static_cast<int>(Tape::kTrusted);

  module.def(
      "digest_at",
      [](std::uintptr_t address, std::size_t size_bytes, std::size_t threads) {
        std::optional<ReleasedGil> unlocked;
        if (size_bytes >= 1 << 20) unlocked.emplace();
        return read::digest({reinterpret_cast<const std::byte*>(address), size_bytes}, threads);
      },
      "address"_a, "size_bytes"_a, "threads"_a, "The caller keeps the bytes alive.");
}

}  // namespace fastloader::bindings
