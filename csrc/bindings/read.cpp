#include "bindings/bindings.h"

namespace fastloader::bindings {

void bind_read(nb::module_&) {}

}  // namespace fastloader::bindings
