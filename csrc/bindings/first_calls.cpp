// Tells Python of each piece of code just before it first runs. Later runs cost next to nothing.
//
// From 3.12 on, sys.monitoring calls note_start and then forgets the code. Before that, a
// frame-evaluation hook (PEP 523) marks each code object. Everything here needs the GIL.
#include <cstring>
#include <unordered_map>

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
#if PY_VERSION_HEX >= 0x030B0000
    PyThreadState_EnterTracing(thread);  // As under sys.monitoring, no profiler slows the listener.
    const bool is_told = tell(code, frame->f_globals);
    PyThreadState_LeaveTracing(thread);
#else
    const bool is_told = tell(code, frame->f_globals);
#endif
    if (!is_told) return nullptr;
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

// Unlike the listener, it hears of compiled functions too, and starts afresh when a new one is
// made. It is a profile function, and passes each event on to the one that it has displaced.
class CallLog {
 public:
  explicit CallLog(nb::callable before_first_run)
      : before_first_run_(std::move(before_first_run)) {}

  void start() {
    PyThreadState* const thread = PyThreadState_Get();
    outer_ = thread->c_profilefunc;
    outer_argument_ = nb::borrow(thread->c_profileobj);
    PyEval_SetProfile(&hear, nb::find(this).ptr());
  }

  void stop() {
    if (PyThreadState_Get()->c_profilefunc == &hear) {
      PyEval_SetProfile(outer_, outer_argument_.ptr());
    }
    outer_argument_.reset();
  }

  nb::list functions, compiled;  // Whoever reads them empties them.

 private:
  using Call = std::pair<const void*, const void*>;  // Some code, and what it calls or null.
  struct Hash {
    std::size_t operator()(const Call& call) const {
      return std::uintptr_t(call.first) / 16 * 31 + std::uintptr_t(call.second);
    }
  };
  static constexpr std::size_t kMostCalls = 100'000;  // A program may compile code without end.

  static int hear(PyObject* log, PyFrameObject* frame, int event, PyObject* called) {
    CallLog& self = *nb::inst_ptr<CallLog>(log);
    const bool is_compiled = event == PyTrace_C_CALL && PyCFunction_Check(called);
    try {
      if ((is_compiled || event == PyTrace_CALL) && !is_paused()) {
        self.note(frame,
                  is_compiled ? reinterpret_cast<PyCFunctionObject*>(called)->m_ml : nullptr);
      }
    } catch (nb::python_error& error) {
      error.restore();
      return -1;
    }
    return self.outer_ ? self.outer_(self.outer_argument_.ptr(), frame, event, called) : 0;
  }

  void note(PyFrameObject* running, const PyMethodDef* called) {
    const auto code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(running)));
    const nb::handle frame(reinterpret_cast<PyObject*>(running));
    // Without a seed, random.Random asks the system for one in C.
    if (called && std::strcmp(called->ml_name, "seed") == 0 &&
        frame.attr("f_locals").attr("get")("a", 0).is_none()) {
      compiled.append(nb::make_tuple("urandom", "random"));
    }
    if (seen_.size() > kMostCalls) seen_.clear();
    if (!seen_.try_emplace(Call(code.ptr(), called), code).second) return;
    const nb::object globals = frame.attr("f_globals");
    if (called) {
      compiled.append(nb::make_tuple(called->ml_name, globals.attr("get")("__name__", "")));
    } else {
      functions.append(nb::make_tuple(code, globals));
      before_first_run_(code, globals);
    }
  }

  std::unordered_map<Call, nb::object, Hash> seen_;  // It holds the code, to keep its address.
  nb::callable before_first_run_;
  Py_tracefunc outer_ = nullptr;
  nb::object outer_argument_;
};

}  // namespace

void bind_first_calls(nb::module_& module) {
  module.def(
      "set_call_listener", [](nb::object function) { listener = function.release().ptr(); },
      "listener"_a, "It gets the code and its globals.");
  module.def(
      "pause_call_listener", [](bool value) { return std::exchange(is_paused(), value); },
      "is_paused"_a, "For the calling thread. Returns whether it was paused.");
  nb::class_<CallLog>(module, "CallLog", "A context that notes each new call of its thread.")
      .def(nb::init<nb::callable>(), "before_first_run"_a,
           "It gets the code and its globals, and must not hold the log.")
      .def("__enter__", &CallLog::start)
      .def(
          "__exit__", [](CallLog& self, const nb::args&) { self.stop(); },
          nb::sig("def __exit__(self, *exception: object) -> None"))
      .def_ro("functions", &CallLog::functions, "Each piece of code, with its globals.")
      .def_ro("compiled", &CallLog::compiled, "Each name, with the module that called it.");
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
