// What the bindings of the read engine share.
#pragma once

#include <nanobind/ndarray.h>

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "bindings/bindings.h"
#include "pool/batch_source.h"

namespace fastloader::bindings {

using Integers = std::vector<std::int64_t>;
using Indices = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void bind_storage(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_selections(nb::module_& module);
void bind_records(nb::module_& module);
void bind_plain_sources(nb::module_& module);
void bind_images(nb::module_& module);
void bind_shelf(nb::module_& module);

inline Integers to_vector(const Indices& indices) {
  return {indices.data(), indices.data() + indices.size()};
}

// Adds the methods of a ChunkUser, since nanobind knows only one base for a class.
template <class Class>
Class announcing(Class bound) {
  using User = typename Class::Type;
  return bound
      .def(
          "announce",
          [](User& user, const Indices& at, const Indices& turns) {
            return user.announce(to_vector(at), to_vector(turns));
          },
          WithoutGil())
      .def("retire", [](User& user, std::uint64_t ticket) { user.retire(ticket); }, WithoutGil());
}

// A reference that any thread may drop.
inline std::shared_ptr<PyObject> share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

// For any thread. What Python raises becomes an error that needs no GIL.
template <class Call>
auto calling_python(Call&& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;  // Ctrl-C, which only Python's own thread gets.
    throw std::runtime_error(nb::repr(error.value()).c_str());
  }
}

inline std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// The memory of a contiguous Python buffer. Make and destroy it with the GIL.
class Bytes {
 public:
  // Neither asks for the format, which NumPy cannot give for every dtype.
  enum Access { kReadOnly = PyBUF_SIMPLE, kWritable = PyBUF_WRITABLE };

  explicit Bytes(nb::handle object, Access access = kReadOnly) {
    if (PyObject_GetBuffer(object.ptr(), &view_, access) != 0) throw nb::python_error();
  }
  Bytes(nb::handle object, std::size_t size_bytes, Access access) : Bytes(object, access) {
    if (size() != size_bytes) throw nb::value_error("the buffer has the wrong size");
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() { PyBuffer_Release(&view_); }

  std::byte* data() const { return static_cast<std::byte*>(view_.buf); }
  std::size_t size() const { return static_cast<std::size_t>(view_.len); }

 private:
  Py_buffer view_;
};

inline BatchRequest request_for(Integers indices, std::uint64_t pass_seed = 0,
                                std::int64_t position = 0, std::size_t place = 0) {
  return {std::move(indices), pass_seed, {}, nullptr, nullptr, nullptr, place, position};
}

// Calls `fill(request)` without the GIL, with these buffers as the request's outputs.
template <class Fill>
void fill_outputs(const BatchSource& source, BatchRequest request, const nb::list& outputs,
                  Fill fill) {
  const auto sizes = source.field_bytes();
  if (outputs.size() != sizes.size()) throw nb::value_error("each field needs an output");
  std::deque<Bytes> buffers;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    buffers.emplace_back(outputs[i], sizes[i] * request.indices.size(), Bytes::kWritable);
    request.outputs.push_back(buffers.back().data());
  }
  const ReleasedGil release;
  fill(request);
}

}  // namespace fastloader::bindings
