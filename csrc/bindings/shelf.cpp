// The shelf, and the smallest form of what goes on it.
#include "cache/shelf.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include "bindings/read.h"
#include "codecs/palette.h"
#include "storage/digest.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;

CacheKey key_of(const nb::bytes& name, std::uint64_t group) {
  const ByteView bytes{static_cast<const std::byte*>(name.data()), name.size()};
  return {digest(bytes, 1), mix(0, std::string_view(name.c_str(), name.size())), group};
}

ByteView view_of(const Bytes& bytes) { return {bytes.data(), bytes.size()}; }

bool put(Shelf& self, const nb::bytes& name, std::uint64_t group, const nb::list& parts) {
  std::deque<Bytes> held;
  std::vector<ByteView> views;
  for (nb::handle part : parts) views.push_back(view_of(held.emplace_back(part)));
  const CacheKey key = key_of(name, group);
  const ReleasedGil release;
  return self.put(key, views);
}

nb::object with_palette(nb::handle elements, std::size_t element_bytes, std::size_t lanes) {
  const Bytes held(elements);
  Buffer& coded = FASTLOADER_PER_THREAD(Buffer);
  std::size_t size_bytes = 0;
  nb::object result = nb::none();
  if (code_by_palette(view_of(held), {element_bytes, lanes}, coded, size_bytes)) {
    result = nb::bytes(coded.data(), size_bytes);
  }
  coded.release_if_large();
  return result;
}

}  // namespace

void bind_shelf(nb::module_& module) {
  nb::class_<Shelf::Found>(module, "Found")
      .def_prop_ro("address",
                   [](const Shelf::Found& self) {
                     return reinterpret_cast<std::uintptr_t>(self.bytes().data);
                   })
      .def_prop_ro("size_bytes", [](const Shelf::Found& self) { return self.bytes().size; });
  nb::class_<Shelf>(module, "Shelf")
      .def(
          "__init__",
          [](Shelf* self, std::shared_ptr<ChunkCache> memory, std::shared_ptr<Counters> counters,
             std::shared_ptr<ChunkCache> disk_index, int disk_handle) {
            os::Descriptor file = disk_index ? os::duplicate(disk_handle) : os::Descriptor();
            new (self) Shelf(std::move(memory), {std::move(disk_index), std::move(file)},
                             std::move(counters));
          },
          "memory"_a, "counters"_a, "disk_index"_a = nb::none(), "disk_handle"_a = -1)
      .def(
          "find",
          [](Shelf& self, const nb::bytes& name, std::uint64_t group) {
            const CacheKey key = key_of(name, group);
            const ReleasedGil release;
            Shelf::Found found = self.find(key);
            return found ? std::optional(std::move(found)) : std::nullopt;
          },
          "name"_a, "group"_a, nb::keep_alive<0, 1>())
      .def(
          "has",
          [](const Shelf& self, const nb::bytes& name, std::uint64_t group) {
            return self.has(key_of(name, group));
          },
          "name"_a, "group"_a)
      .def("put", &put, "name"_a, "group"_a, "parts"_a)
      .def("count_miss", &Shelf::count_miss, "size_bytes"_a, "is_kept"_a)
      .def("release", &Shelf::release, "group"_a, "may_be_found"_a, WithoutGil());
  module.def(
      "with_palette", &with_palette, "elements"_a, "element_bytes"_a, "lanes"_a,
      nb::sig(
          "def with_palette(elements: object, element_bytes: int, lanes: int) -> bytes | None"));
  module.def(
      "expand_palette",
      [](nb::handle coded, std::size_t element_bytes, std::size_t lanes, std::uintptr_t address,
         std::size_t size_bytes) {
        const Bytes held(coded);
        expand_palette(view_of(held), {element_bytes, lanes}, reinterpret_cast<std::byte*>(address),
                       size_bytes);
      },
      "coded"_a, "element_bytes"_a, "lanes"_a, "address"_a, "size_bytes"_a);
}

}  // namespace fastloader::bindings
