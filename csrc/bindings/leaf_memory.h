#pragma once

#include "bindings/bindings.h"

namespace fastloader::bindings {

void bind_leaf_memory(nb::module_& module);

}  // namespace fastloader::bindings
