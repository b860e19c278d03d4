#pragma once

#include <memory>
#include <string>

#include "bindings/bindings.h"

namespace fastloader::bindings {

void bind_slow_storage(nb::module_& module);

// A Python object that any thread may hold and drop.
inline std::shared_ptr<nb::object> share_between_threads(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

inline std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

}  // namespace fastloader::bindings
