#include "os/overlay.h"

namespace fastloader::os {

// Windows cannot replace a view in one step, and torch shares by name there.
bool lay_over(Pages&, int, std::byte*) { return false; }

bool lift_overlay(Pages&) { return false; }

}  // namespace fastloader::os
