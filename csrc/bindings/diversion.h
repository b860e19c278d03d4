// Sends the calls of a built-in function to a hook. The function stays the same object, with the
// same hash, so no code that keeps, compares, binds or pickles it can tell.
#pragma once

#include <utility>

#include "bindings/bindings.h"

namespace fastloader::bindings {

// Use it only with the GIL. It leaves alone what it cannot divert, or what is diverted already.
class Diversion {
 public:
  // `hook_for` is given an undiverted copy of the function.
  Diversion(nb::handle function, const nb::callable& hook_for) {
    if (!PyCFunction_CheckExact(function.ptr())) return;
    auto* const builtin = reinterpret_cast<PyCFunctionObject*>(function.ptr());
    if (builtin->m_ml->ml_flags != (METH_FASTCALL | METH_KEYWORDS)) return;
    const auto copy =
        nb::steal(PyCFunction_NewEx(builtin->m_ml, builtin->m_self, builtin->m_module));
    if (!copy) throw nb::python_error();
    hook_ = hook_for(copy);
    function_ = nb::borrow(function);
    method_ = {*builtin->m_ml, hook_.ptr()};
    // The interpreter skips `vectorcall` where the flags are exactly as above. This one is idle.
    method_.definition.ml_flags |= METH_COEXIST;
    definition_ = std::exchange(builtin->m_ml, &method_.definition);
    vectorcall_ = std::exchange(builtin->vectorcall, &call_hook);
  }
  Diversion(const Diversion&) = delete;
  ~Diversion() { close(); }

  void close() {
    if (!function_) return;
    auto* const builtin = reinterpret_cast<PyCFunctionObject*>(function_.ptr());
    builtin->m_ml = definition_;
    builtin->vectorcall = vectorcall_;
    function_.reset();
  }

 private:
  struct Method {
    PyMethodDef definition;  // It comes first, so that the function leads to the hook.
    PyObject* hook;
  };

  static PyObject* call_hook(PyObject* function, PyObject* const* arguments, std::size_t count,
                             PyObject* names) {
    PyMethodDef* const definition = reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
    // The diversion may end during the call. A thread that is ended at exit must drop nothing.
    PyObject* const hook = reinterpret_cast<Method*>(definition)->hook;
    Py_INCREF(hook);
    PyObject* const result = PyObject_Vectorcall(hook, arguments, count, names);
    Py_DECREF(hook);
    return result;
  }

  nb::object function_, hook_;
  Method method_{};
  PyMethodDef* definition_ = nullptr;
  vectorcallfunc vectorcall_ = nullptr;
};

}  // namespace fastloader::bindings
