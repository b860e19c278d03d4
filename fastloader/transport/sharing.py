"""Lets a batch be sent to another process while the program goes on using it.

A batch from torch's workers is already in torch's shared memory. Ours is not, so a queue, a pool or
`share_memory_()` would have torch copy it there and free the old bytes: under a NumPy or DLPack
view, or under an operation on another thread.

So each tensor of a batch lies on a `LeafMemory`. When torch is about to move one, a shared file is
mapped at the same address instead. Where that cannot be done torch moves it, and the old bytes
last as long as the storage does. But a queue moves it on a thread, under whatever the program is
writing to it. So after the first such move, batches are moved before the program gets them.
"""

import functools
import math
import threading
import time
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import storage_internals
from fastloader.transport.structure import parts_of

_STILL_S, _MOST_LOOKS = 0.02, 50
are_moved = False  # A thread has had to move a batch that the program was holding.

_USUAL_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64")
}


def tensor_of(memory: Any, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    if 1 < len(shape) <= 32 and dtype in _USUAL_DTYPES and 0 not in shape:  # This is the quickest.
        return torch.from_numpy(np.ndarray(shape, _USUAL_DTYPES[dtype], memory))
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype)
    # Not view(): autograd forbids some in-place calls on views.
    return flat if len(shape) == 1 else flat.resize_(shape)


def new_tensor(dtype: torch.dtype, shape: Any) -> torch.Tensor:
    return tensor_of(_core.LeafMemory(math.prod(shape) * dtype.itemsize), dtype, shape)


@functools.cache
def guard_leaves() -> None:
    """Call before a process makes its first batch. No other storage is affected."""
    storage_internals.intercept_sharing(_storage_to_share)


def move_now(batch: Any) -> None:
    for part in parts_of(batch):
        if torch.is_tensor(part) and part.is_cpu and part.layout is torch.strided:
            part.share_memory_()


def _await_stillness(storage: torch.UntypedStorage) -> None:
    global are_moved
    are_moved, before = True, None
    for _ in range(_MOST_LOOKS):
        if (now := _core.digest_at(storage.data_ptr(), storage.nbytes(), 1)) == before:
            return
        before = now
        time.sleep(_STILL_S)


def _storage_to_share(storage: torch.UntypedStorage, by_descriptor: bool) -> Any:
    is_on_host = storage.device.type == "cpu"
    memory = _core.LeafMemory.at(storage.data_ptr(), storage.nbytes()) if is_on_host else None
    if memory is None:
        return storage
    if by_descriptor and memory.has_own_pages and memory.twin is None:
        twin, descriptor = storage_internals.new_shared(storage.nbytes())
        memory.share(twin, descriptor, twin.data_ptr())
    if by_descriptor and memory.twin is not None:
        vars(storage)["is_shared"] = lambda: True
        return memory.twin
    storage_internals.keep_with(storage, memory)
    if not (by_descriptor or are_moved or threading.current_thread() is threading.main_thread()):
        _await_stillness(storage)
    return storage
