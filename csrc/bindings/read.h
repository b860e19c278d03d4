// What the bindings of the read engine share.
#pragma once

#include <cstddef>
#include <string>

#include "bindings/bindings.h"

namespace fastloader::bindings {

void bind_arrays(nb::module_& module);

inline std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// The memory of a contiguous Python buffer of a known size. Make and destroy it with the GIL.
class Bytes {
 public:
  // Neither asks for the format, which NumPy cannot give for every dtype.
  enum Access { kReadOnly = PyBUF_SIMPLE, kWritable = PyBUF_WRITABLE };

  Bytes(nb::handle object, std::size_t size_bytes, Access access) {
    if (PyObject_GetBuffer(object.ptr(), &view_, access) != 0) throw nb::python_error();
    if (static_cast<std::size_t>(view_.len) != size_bytes) {
      PyBuffer_Release(&view_);
      throw nb::value_error("the buffer has the wrong size");
    }
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() { PyBuffer_Release(&view_); }

  std::byte* data() const { return static_cast<std::byte*>(view_.buf); }

 private:
  Py_buffer view_;
};

}  // namespace fastloader::bindings
