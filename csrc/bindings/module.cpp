#include <nanobind/stl/vector.h>

#include <system_error>

#include "bindings/bindings.h"
#include "pool/batch_source.h"

namespace {

void translate_system_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    const int number = error.code().default_error_condition().value();
    const auto text = fastloader::bindings::message_of(error);
    PyErr_SetObject(PyExc_OSError, nanobind::make_tuple(number, text).ptr());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  using namespace fastloader::bindings;
  // A batch or a daemon thread may rightly hold one of our objects when the interpreter ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_system_error);
  nb::class_<fastloader::BatchSource>(module, "BatchSource")
      .def_prop_ro("field_bytes", &fastloader::BatchSource::field_bytes);
  bind_pool(module);
  bind_compact(module);
  bind_reuse(module);
  bind_first_calls(module);
  bind_read(module);
  bind_tables(module);
}
