"""Snapshots of arrays and tensors. Their bytes are hashed: a write need leave no other sign."""

import bisect
import ctypes
import mmap
import multiprocessing
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import cpython, torch_internals
from fastloader.reuse.snapshot import Identity, Read, Spot
from fastloader.system import resources
from fastloader.transport.pack import span_bytes

_HASHED_BYTES_PER_S = 10e9
# From here on a worker checks a buffer after it has let the loop go on.
_SLOW_BYTES = 1 << 20
# Hashing less than this is quicker than asking the system whether it is shared.
_WORTH_ASKING_BYTES = 1 << 16
# Files are promised not to change. Up to this size, a writable map of one is hashed all the same.
_MOST_FILE_BYTES = 256 << 20


def _digest(address: int, size_bytes: int) -> int:
    # Workers check side by side as it is.
    is_alone = size_bytes >= _SLOW_BYTES and multiprocessing.parent_process() is None
    threads = min(resources.usual_cpus(), 8) if is_alone else 1
    return _core.digest_at(address, size_bytes, threads)


def probe_content(spot: Spot, size_bytes: int, read: Read, is_shared: object = False) -> None:
    is_slow = size_bytes >= _SLOW_BYTES
    if is_slow and spot.scope.is_lenient:
        return
    spot.spend(size_bytes / _HASHED_BYTES_PER_S)
    spot.probe(read, flags=_core.Tape.SLOW * is_slow, is_shared=bool(is_shared))


def is_within(bounds: list[int] | None, address: int) -> bool | None:
    return None if bounds is None else bisect.bisect_right(bounds, address) % 2 == 1


def _is_among(spot: Spot, list_bounds: Callable[[], list[int] | None], address: int) -> bool | None:
    scratch = spot.snapshot.scratch
    if list_bounds not in scratch:
        scratch[list_bounds] = list_bounds()
    return is_within(scratch[list_bounds], address)


def _is_shared(spot: Spot, address: int) -> bool | None:
    """Whether all forks see the same bytes there at all times. None if the system does not say."""
    return _is_among(spot, resources.shared_address_bounds, address)


def _is_hashed(spot: Spot, address: int, size_bytes: int, is_writable: bool) -> bool:
    """Of shared memory. Even if it is read-only here, another view or process may write to it."""
    return spot.scope.by_value and (
        (is_writable and size_bytes <= _MOST_FILE_BYTES)
        or not _is_among(spot, resources.file_address_bounds, address)
    )


def may_change_unseen(spot: Spot, address: int) -> bool:
    """Of read-only memory. Where the system does not say what it is, it is taken for a file's."""
    is_shared = _is_shared(spot, address)
    return is_shared is False or (bool(is_shared) and _is_hashed(spot, address, 0, False))


def digest_buffer(buffer: Any) -> tuple[int, int]:
    array = np.frombuffer(buffer, np.uint8)
    return array.size, _digest(array.ctypes.data, array.size)


def visit_bytes(spot: Spot, buffer: Any, is_shared: object = False) -> None:
    probe_content(spot, memoryview(buffer).nbytes, digest_buffer, is_shared)


def visit_c_data(spot: Spot, data: Any) -> None:
    visit_bytes(spot, data, cpython.is_shared_value(data))


def visit_mmap(spot: Spot, mapping: mmap.mmap) -> None:
    spot.probe(Identity)
    spot.probe(
        lambda it: None if it.closed else (len(it), it.tell()), lambda it, saved: it.seek(saved[1])
    )
    if not mapping.closed:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        is_shared, is_writable = _is_shared(spot, address), not memoryview(mapping).readonly
        if not is_shared or _is_hashed(spot, address, len(mapping), is_writable):
            visit_bytes(spot, mapping, is_shared)


def base_of(array: np.ndarray) -> Any:
    """Finds the array of which this one is a view, which may be itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _array_layout(array: np.ndarray) -> tuple[object, ...]:
    # The address tells which arrays overlap, and which part of a shared file this one shows.
    return array.__array_interface__["data"], array.shape, array.strides, array.dtype


def _place_in_file(array: np.ndarray) -> object:
    owner: Any = base_of(array)
    return owner.filename, owner.offset + array.ctypes.data - owner.ctypes.data


def digest_array(array: np.ndarray) -> int:
    array = np.asarray(array)
    if not array.flags.forc:
        start, end = byte_bounds(array)
        if end - start <= 4 * array.nbytes:
            return _digest(start, end - start)
        array = array.copy("K")
    return _digest(array.ctypes.data, array.nbytes)


def byte_reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Gives how far an array's memory goes before its first element, and its whole length."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(step for step in steps if step < 0), sum(map(abs, steps)) + itemsize


def byte_bounds(values: np.ndarray) -> tuple[int, int]:
    before_bytes, size_bytes = byte_reach(values.shape, values.strides, values.itemsize)
    start = values.__array_interface__["data"][0] - before_bytes
    return start, start + size_bytes


def _objects(array: np.ndarray) -> Any:
    array = np.asarray(array)
    return array if array.dtype.kind == "O" and array.flags.forc else array.ravel().tolist()


def visit_array(spot: Spot, array: np.ndarray) -> None:
    spot.probe((lambda it: _array_layout(it)[1:]) if spot.scope.by_value else _array_layout)
    if array.dtype.hasobject:
        if not (array.dtype.kind == "O" and array.flags.forc):
            spot.spend(array.size * 100e-9)
        spot.track(_objects, layout="list")
        return
    owner = base_of(array)
    is_memmap = isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap)
    is_on_block = isinstance(getattr(owner.base, "obj", owner.base), mmap.mmap | ctypes.Array)
    may_be_shared = (
        is_on_block
        or (isinstance(owner.base, torch.Tensor) and owner.base.is_shared())
        or (owner.base is not None and array.nbytes >= _WORTH_ASKING_BYTES)
    )
    is_shared = may_be_shared and _is_shared(spot, array.ctypes.data)
    is_file = is_memmap and (is_shared or (is_shared is None and owner.mode != "c"))
    if is_file and spot.scope.by_value and owner.filename:
        spot.probe(_place_in_file)
    elif (is_file or is_shared) and not _is_hashed(
        spot, array.ctypes.data, array.nbytes, array.flags.writeable
    ):
        spot.probe(lambda it: (Identity(base_of(it)), it.ctypes.data, _is_sent(base_of(it).base)))
    else:
        start, end = byte_bounds(array) if array.size else (0, 0)
        is_shared = is_on_block if is_shared is None else is_shared
        probe_content(spot, min(end - start, 4 * array.nbytes), digest_array, is_shared)


def _view_layout(view: memoryview) -> tuple[object, ...]:
    offset = np.asarray(view).ctypes.data - np.asarray(memoryview(view.obj)).ctypes.data
    return offset, view.shape, view.strides, view.format


def visit_view(spot: Spot, _: memoryview) -> None:
    spot.probe(_view_layout)
    spot.track(lambda it: [it.obj])


def visit_record(spot: Spot, record: np.void) -> None:
    if record.dtype.hasobject:
        raise spot.uncomparable("is a record that holds objects")
    spot.probe(lambda it: (it.dtype, it.tobytes()))


def _is_sent(owner: object) -> bool:
    """A batch that is sent to another process gets other pages at the same address."""
    return isinstance(owner, torch.Tensor) and _plainly(torch.Tensor.is_shared, owner)


def _plainly(read: Read, tensor: torch.Tensor) -> Any:
    """A subclass may intercept every method of a tensor."""
    if type(tensor) is torch.Tensor:
        return read(tensor)
    with torch_internals.without_subclass_hooks():
        return read(tensor)


def _tensor_layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return (
        tensor.data_ptr(),
        (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu),
        (tensor.requires_grad, tensor.grad is None, tensor.is_conj(), tensor.is_neg()),
    )


def _digest_tensor(tensor: torch.Tensor) -> int:
    if not tensor.is_cpu or tensor.untyped_storage().nbytes() < span_bytes(tensor):
        raise ValueError("its storage is not there to be read")
    return _digest(tensor.data_ptr(), span_bytes(tensor))


def visit_tensor(spot: Spot, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise spot.uncomparable("is not a dense tensor")
    if not tensor.is_cpu or tensor.grad_fn is not None or tensor.grad is not None:
        raise spot.uncomparable("is on a device or has gradients")
    first = int(spot.scope.by_value)
    spot.probe(lambda it: _plainly(_tensor_layout, it)[first:])
    # is_shared() is also true of a private map of a file, and false of a tensor on NumPy's memmap.
    size_bytes = span_bytes(tensor)
    is_borrowed = size_bytes >= _WORTH_ASKING_BYTES and not tensor.untyped_storage().resizable()
    is_shared = (tensor.is_shared() or is_borrowed) and _is_shared(spot, tensor.data_ptr())
    if is_shared and not _is_hashed(spot, tensor.data_ptr(), size_bytes, True):
        spot.probe(lambda it: (Identity(it), it.data_ptr(), _is_sent(it)))
    else:
        read = partial(_plainly, _digest_tensor)
        probe_content(spot, size_bytes, read, is_shared or tensor.is_shared())
