#include "bindings/bindings.h"

namespace fastloader::bindings {

void bind_pool(nb::module_&) {}

}  // namespace fastloader::bindings
