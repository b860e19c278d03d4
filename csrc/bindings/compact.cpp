// The inner loop of transport/compact.py.
#include <nanobind/ndarray.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "bindings/leaf_memory.h"
#include "os/compiler.h"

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

// Tells whether it is an image of three channels that lie together for each pixel, as the tensors
// that are made from Pillow's and OpenCV's images do. torch copies those one element at a time.
bool is_interleaved(const dltensor& sample, const dltensor& batch) {
  return sample.device.device_type == batch.device.device_type && sample.dtype == batch.dtype &&
         (sample.dtype.bits == 8 || sample.dtype.bits == 32) && sample.ndim == 3 &&
         batch.ndim == 4 && sample.data && sample.strides &&
         std::equal(sample.shape, sample.shape + 3, batch.shape + 1) && sample.shape[0] == 3 &&
         sample.strides[0] == 1 && sample.strides[2] == 3 &&
         sample.strides[1] == 3 * sample.shape[2];
}

template <class Element>
void to_planes(const void* pixels, std::size_t size_bytes, void* planes) {
  os::run_widest([=] {
    const std::size_t count = size_bytes / sizeof(Element) / 3;
    const Element* __restrict from = static_cast<const Element*>(pixels);
    Element* __restrict into = static_cast<Element*>(planes);
    for (std::size_t i = 0; i < count; ++i) {
      for (std::size_t channel = 0; channel < 3; ++channel)
        into[channel * count + i] = from[3 * i + channel];
    }
  });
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
    if (!nb::getattr(sample, requires_grad).is(Py_False)) return false;
    if (const char* bytes = dense_bytes(each, batch)) {
      std::copy_n(bytes, each_bytes, next);
    } else if (is_interleaved(each, batch) && sample.attr("is_neg")().is(Py_False)) {
      const char* const pixels = static_cast<const char*>(each.data) + each.byte_offset;
      (each.dtype.bits == 8 ? to_planes<std::uint8_t> : to_planes<std::uint32_t>)(pixels,
                                                                                  each_bytes, next);
    } else {
      return false;
    }
    next += each_bytes;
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
