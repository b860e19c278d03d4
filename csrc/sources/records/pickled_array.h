#pragma once

#include <optional>

#include "sources/records/columns.h"

namespace fastloader::read {

// Where the elements of a pickled NumPy array lie, in protocols 2 to 5. Nothing is run: the few
// calls that NumPy writes are recognised by name. Any other pickle, damaged ones included, comes
// back as Form::kBytes with the reason. Empty if the record has misses.
std::optional<Value> find_pickled_array(Record& record, Span pickle);

}  // namespace fastloader::read
