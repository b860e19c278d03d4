// Tells Python of each piece of code just before it first runs. Later runs cost next to nothing.
//
// From 3.12 on, sys.monitoring calls note_start and then forgets the code. Before that, a
// frame-evaluation hook (PEP 523) marks each code object. Everything here needs the GIL.
#include "bindings/bindings.h"
#include "bindings/python_frames.h"
#include "os/os.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;

PyObject* listener = nullptr;  // Never released: a frame may start while the interpreter exits.

bool& is_paused() { return FASTLOADER_PER_THREAD(bool); }

// False if the listener raised.
bool tell(PyObject* code, PyObject* globals) {
  is_paused() = true;
  PyObject* result = PyObject_CallFunctionObjArgs(listener, code, globals, nullptr);
  is_paused() = false;
  Py_XDECREF(result);
  return result != nullptr;
}

#if PY_VERSION_HEX < 0x030C0000

[[maybe_unused]] constexpr int kDeepestCall = 1000;
Py_ssize_t mark_index = -1;

// The mark is the address of the globals, since one code object may be run with several.
PyObject* evaluate(PyThreadState* thread, InterpreterFrame* frame, int is_throwing) {
#if PY_VERSION_HEX >= 0x030B0000
  // Only under a hook does each call take C stack, which a deep recursion would overflow.
  if (thread->recursion_limit - thread->recursion_remaining > kDeepestCall) {
    _PyInterpreterState_SetEvalFrameFunc(thread->interp, _PyEval_EvalFrameDefault);
  }
#endif
  auto* code = reinterpret_cast<PyObject*>(frame->f_code);
  void* mark = nullptr;
  _PyCode_GetExtra(code, mark_index, &mark);
  if (mark != frame->f_globals && !is_throwing && !is_paused()) {
    // The mark comes last, or another thread could run the code while the listener is still at it.
    if (!tell(code, frame->f_globals)) return nullptr;
    if (_PyCode_SetExtra(code, mark_index, frame->f_globals) < 0) return nullptr;
  }
  return _PyEval_EvalFrameDefault(thread, frame, is_throwing);
}

bool is_hooked() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == evaluate;
}

bool set_hook(bool is_wanted) {
  PyInterpreterState* interpreter = PyInterpreterState_Get();
  const bool is_free =
      _PyInterpreterState_GetEvalFrameFunc(interpreter) == _PyEval_EvalFrameDefault;
  if (!is_free && !is_hooked()) return false;  // A debugger's, say.
  if (is_wanted && (mark_index = _PyEval_RequestCodeExtraIndex(nullptr)) < 0) return false;
  _PyInterpreterState_SetEvalFrameFunc(interpreter,
                                       is_wanted ? evaluate : _PyEval_EvalFrameDefault);
  return true;
}

#else

bool is_hooked() { return false; }
bool set_hook(bool /*is_wanted*/) { return false; }

#endif

}  // namespace

void bind_first_calls(nb::module_& module) {
  module.def(
      "set_call_listener", [](nb::object function) { listener = function.release().ptr(); },
      "listener"_a, "It gets the code and its globals.");
  module.def(
      "pause_call_listener", [](bool value) { return std::exchange(is_paused(), value); },
      "is_paused"_a, "For the calling thread. Returns whether it was paused.");
  module.def("set_frame_hook", &set_hook, "is_wanted"_a, "Returns whether that was possible.");
  module.def("has_frame_hook", &is_hooked);
  module.def(
      "note_start",
      [](nb::handle done, nb::handle code, nb::handle /*offset*/) -> nb::object {
        if (is_paused()) return nb::none();
        if (!tell(code.ptr(), PyEval_GetGlobals())) throw nb::python_error();
        return nb::borrow(done);
      },
      "done"_a, "code"_a, "offset"_a, "For sys.monitoring, whose DISABLE is to be `done`.");
}

}  // namespace fastloader::bindings
