"""A message becomes a batch again. pack.py describes the format."""

import math
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.transport import compact

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_unpacking = threading.local()


def leaf(number: int) -> Any:
    return _unpacking.leaves[number]


def known_definition(number: int) -> Any:
    return _unpacking.known_definitions[number]


def unpack(body: bytes, slots: Sequence[Any], known_definitions: Sequence[Any]) -> Any:
    """`slots` are writable buffers. Each lives as long as a tensor or array on it."""
    if body.startswith(compact.MARK):
        return compact.expand(body)
    blocks, leaves, structure = pickle.loads(body)
    storages: dict[int, torch.UntypedStorage] = {}
    built: list[Any] = []
    for number, dtype, shape, view in leaves:
        block = blocks[number]
        if type(dtype) is not str:
            buffer, offset = (
                (bytearray(block), 0) if type(block) is bytes else (slots[block[0]], block[1])
            )
            built.append(np.ndarray(shape, dtype, buffer, offset, order=view))
        elif view is None:
            built.append(_whole(block, slots, _DTYPES[dtype], shape))
        else:
            if number not in storages:
                size_bytes = len(block) if type(block) is bytes else block[2]
                storages[number] = _whole(block, slots, torch.uint8, [size_bytes]).untyped_storage()
            empty = torch.empty(0, dtype=_DTYPES[dtype], device="cpu")
            built.append(empty.set_(storages[number], view[0], shape, view[1]))
    _unpacking.leaves, _unpacking.known_definitions = built, known_definitions
    try:
        return pickle.loads(structure)
    finally:
        _unpacking.leaves = _unpacking.known_definitions = None


def _whole(block: Any, slots: Sequence[Any], dtype: torch.dtype, shape: Any) -> torch.Tensor:
    if type(block) is bytes:
        return copied_tensor(block, dtype, shape)
    return tensor_on(slots[block[0]], block[1], dtype, shape)


def copied_tensor(data: bytes | memoryview, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _core.view_at(tensor.data_ptr(), tensor.nbytes)[:] = data
    return tensor


def tensor_on(buffer: Any, offset: int, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    flat = torch.frombuffer(buffer, dtype=dtype, count=math.prod(shape), offset=offset)
    return flat.resize_(shape)  # Not view(): autograd forbids some in-place calls on views.
