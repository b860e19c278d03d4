#pragma once

#include <nanobind/nanobind.h>

namespace fastloader::bindings {

namespace nb = nanobind;

void bind_ring(nb::module_& module);
void bind_compact(nb::module_& module);
void bind_pool(nb::module_& module);
void bind_reuse(nb::module_& module);
void bind_read(nb::module_& module);
void bind_records(nb::module_& module);

}  // namespace fastloader::bindings
