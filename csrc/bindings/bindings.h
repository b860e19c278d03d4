#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <thread>

namespace fastloader::bindings {

namespace nb = nanobind;

// Releases the GIL for its lifetime. Before 3.14, Python ends a daemon thread that wants it back
// while the interpreter exits, and unwinding that thread through C++ would abort the process. So
// the thread sleeps for good instead, as it does in later versions.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() noexcept(false) {
    struct Trap {
      bool is_unwinding = true;
      ~Trap() {
        while (is_unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
      }
    } trap;
    PyEval_RestoreThread(state_);
    trap.is_unwinding = false;
  }

 private:
  PyThreadState* state_;
};
using WithoutGil = nb::call_guard<ReleasedGil>;

// A path need not be UTF-8, so neither need a message. On Windows the first way can fail.
inline nb::object message_of(const std::exception& error) {
  if (PyObject* text = PyUnicode_DecodeFSDefault(error.what())) return nb::steal(text);
  PyErr_Clear();
  return nb::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
}

void bind_ring(nb::module_& module);
void bind_compact(nb::module_& module);
void bind_pool(nb::module_& module);
void bind_reuse(nb::module_& module);
void bind_first_calls(nb::module_& module);
void bind_read(nb::module_& module);
void bind_tables(nb::module_& module);

}  // namespace fastloader::bindings
