"""default_collate's two stacking rules, writing straight into the ring."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.transport.sharing import guard_leaves, new_tensor, tensor_of

# A batch with more large leaves than this has the rest stacked elsewhere, and copied in.
MAX_SLOTS = 32
# From here on a sample is worth a check and a copy of its own, which writes past the cache.
_GATHER_SAMPLE_BYTES = 16 << 10
_EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)  # Not in older torch.

TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


def is_plain(tensor: torch.Tensor) -> bool:
    """Tells whether bytes, dtype and layout are all there is to this tensor."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def are_alike_arrays(samples: Sequence[Any]) -> bool:
    """Tells whether stacking these is no more than joining their bytes."""
    shape, dtype = samples[0].shape, samples[0].dtype
    return (
        bool(shape)
        and dtype in TORCH_DTYPES
        and all(
            type(sample) is np.ndarray
            and sample.dtype == dtype
            and sample.shape == shape
            and sample.flags.c_contiguous
            for sample in samples
        )
    )


def copy_rows(samples: Sequence[Any], target: torch.Tensor) -> bool:
    """torch.stack into the target, if that is no more than a copy. Returns whether it was."""
    return bool(_EXCHANGE_API) and _core.stack(samples, target, _EXCHANGE_API)


def tensor_on(buffer: Any, offset: int, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    memory = _core.LeafMemory(buffer, offset, math.prod(shape) * dtype.itemsize)
    return tensor_of(memory, dtype, shape)


def empty_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Stands for `Stacker.empty` where there are no workers, and so no ring."""
    return torch.empty(shape, dtype=dtype, device="cpu")


class Stacker:
    """Allocates one worker's stacked tensors, and remembers which of them are slots."""

    def __init__(self, port: _core.Port) -> None:
        guard_leaves()
        self._port = port
        # By address: the slot, and the buffer that lives as long as any tensor on it.
        self.slots: dict[int, tuple[_core.Lease, weakref.ref[memoryview]]] = {}

    def adopt_rules(self, registry: dict[Any, Any]) -> None:
        """Put our rules in place of torch's, leaving any that the user registered."""
        if registry.get(torch.Tensor) is torch_internals.stock_stack_tensors:
            registry[torch.Tensor] = self.stack_tensors
            if registry.get(np.ndarray) is torch_internals.stock_stack_arrays:
                registry[np.ndarray] = self.stack_arrays

    def withdraw_rules(self, registry: dict[Any, Any]) -> None:
        if registry.get(torch.Tensor) == self.stack_tensors:
            registry[torch.Tensor] = torch_internals.stock_stack_tensors
        if registry.get(np.ndarray) == self.stack_arrays:
            registry[np.ndarray] = torch_internals.stock_stack_arrays

    @torch_internals.standing_for(torch_internals.stock_stack_tensors)
    def stack_tensors(self, samples: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
        first = samples[0]
        if not is_plain(first):
            return torch_internals.stock_stack_tensors(samples, collate_fn_map=collate_fn_map)
        shape, dtype, each_bytes = first.shape, first.dtype, first.nbytes
        out = self.empty((len(samples), *shape), dtype)
        if each_bytes >= _GATHER_SAMPLE_BYTES and all(
            is_plain(sample)
            and sample.dtype is dtype
            and sample.shape == shape
            and sample.is_contiguous()
            for sample in samples
        ):
            _core.gather(out.data_ptr(), [sample.data_ptr() for sample in samples], each_bytes)
            return out
        if copy_rows(samples, out):
            return out
        try:
            return torch.stack(samples, 0, out=out)  # type: ignore[arg-type]
        except TypeError:  # Not all are tensors, for which torch's rule has an error of its own.
            return torch_internals.stock_stack_tensors(samples, collate_fn_map=collate_fn_map)

    @torch_internals.standing_for(torch_internals.stock_stack_arrays)
    def stack_arrays(self, samples: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
        first = samples[0]
        shape, dtype = first.shape, first.dtype
        if collate_fn_map.get(torch.Tensor) != self.stack_tensors or not are_alike_arrays(samples):
            return torch_internals.stock_stack_arrays(samples, collate_fn_map=collate_fn_map)
        out = self.empty((len(samples), *shape), TORCH_DTYPES[dtype])
        if first.nbytes >= _GATHER_SAMPLE_BYTES:
            _core.gather(out.data_ptr(), [sample.ctypes.data for sample in samples], first.nbytes)
        else:
            rows = np.frombuffer(_core.view_at(out.data_ptr(), out.nbytes), dtype)
            np.concatenate(samples, out=rows.reshape(len(samples) * shape[0], *shape[1:]))
        return out

    def stack_into_slot(self, samples: Sequence[Any]) -> _core.Lease:
        """Of tensors or arrays that make a large leaf. Raises KeyError if it ends up elsewhere."""
        rule = self.stack_arrays if type(samples[0]) is np.ndarray else self.stack_tensors
        stacked = rule(samples, collate_fn_map={torch.Tensor: self.stack_tensors})
        return self.slots[stacked.data_ptr() if is_plain(stacked) else 0][0]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes < _core.SMALL_LEAF_BYTES or len(self.slots) >= MAX_SLOTS:
            return new_tensor(dtype, shape)
        lease = self._port.acquire(size_bytes)
        buffer = memoryview(lease)  # type: ignore[arg-type]
        self.slots[lease.address] = lease, weakref.ref(buffer)
        return tensor_on(buffer, 0, dtype, shape)
