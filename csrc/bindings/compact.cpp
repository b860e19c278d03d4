// The inner loop of transport/compact.py.
#include <nanobind/ndarray.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "bindings/leaf_memory.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;
using nb::dlpack::dltensor;

// The start of DLPackExchangeAPI, version 1. It shows a tensor's memory without linking libtorch.
struct ExchangeApi {
  std::uint32_t major_version, minor_version;
  void *older_api, *allocate, *export_owning, *import_owning;
  int (*view)(void* object, dltensor* into);
};

// Its bytes in row order, or null. Rows of one element are refused because torch can negate a view
// lazily, which DLPack does not show; such a view, the imaginary part of a conjugate, has gaps.
const char* dense_bytes(const dltensor& sample, const dltensor& batch) {
  if (sample.device.device_type != batch.device.device_type || sample.dtype != batch.dtype ||
      sample.ndim + 1 != batch.ndim || !sample.data || !sample.strides) {
    return nullptr;
  }
  std::int64_t elements = 1;
  for (int axis = sample.ndim - 1; axis >= 0; --axis) {
    const std::int64_t size = sample.shape[axis];
    if (size != batch.shape[axis + 1] || (size > 1 && sample.strides[axis] != elements)) {
      return nullptr;
    }
    elements *= size;
  }
  const bool may_be_negated =
      elements == 1 && sample.dtype.code == static_cast<int>(nb::dlpack::dtype_code::Float);
  return may_be_negated ? nullptr : static_cast<const char*>(sample.data) + sample.byte_offset;
}

bool stack(nb::handle samples, nb::handle target, nb::capsule exchange_api) {
  const auto* api = static_cast<const ExchangeApi*>(exchange_api.data());
  if (api->major_version != 1 || !api->view) return false;
  const auto view = [api](nb::handle tensor, dltensor& into) {
    if (api->view(tensor.ptr(), &into) == 0) return true;
    PyErr_Clear();
    return false;
  };
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  dltensor batch, each;
  if (!view(target, batch) || batch.ndim < 1 ||
      batch.shape[0] != static_cast<std::int64_t>(nb::len(samples)) ||
      batch.dtype.code == static_cast<int>(nb::dlpack::dtype_code::Complex)) {
    return false;  // A complex tensor may be a lazy conjugate.
  }
  std::size_t each_bytes = batch.dtype.bits * batch.dtype.lanes / 8;
  for (int axis = 1; axis < batch.ndim; ++axis) each_bytes *= batch.shape[axis];
  char* next = static_cast<char*>(batch.data) + batch.byte_offset;
  for (nb::handle sample : samples) {
    if (!sample.type().is(target.type()) || !view(sample, each)) return false;
    const char* bytes = dense_bytes(each, batch);
    if (!bytes || !nb::getattr(sample, requires_grad).is(Py_False)) return false;
    next = std::copy_n(bytes, each_bytes, next);
  }
  return true;
}

}  // namespace

void bind_compact(nb::module_& module) {
  module.def("stack", &stack, "samples"_a, "target"_a, "exchange_api"_a,
             nb::sig("def stack(samples: object, target: object, exchange_api: object) -> bool"),
             "torch.stack into a dense target, if that is no more than a copy. Returns whether.");
  bind_leaf_memory(module);
}

}  // namespace fastloader::bindings
