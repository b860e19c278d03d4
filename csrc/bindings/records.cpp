#include "bindings/bindings.h"

namespace fastloader::bindings {

void bind_records(nb::module_&) {}

}  // namespace fastloader::bindings
