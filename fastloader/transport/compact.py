"""default_collate and packing in one step, for batches that are only tensors, arrays and numbers.

The interpreter's work on each leaf often costs more than its bytes do. So both sides work out once
what to do for a structure. A message is the structure's description and then the small leaves end
to end, with a slot for each large leaf. Native workers send the same without the description, which
their consumer knows. Any other batch, and any that fails here, takes the general way and gets
torch's result or error.

A description is a dict or list of descriptions, or for a leaf `(torch's dtype, shape)`.
"""

import functools
import marshal
import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.transport.sharing import tensor_of
from fastloader.transport.stacking import (
    MAX_SLOTS,
    TORCH_DTYPES,
    Stacker,
    are_alike_arrays,
    copy_rows,
    is_plain,
    tensor_on,
)

MARK = b"\0"  # No pickle starts with it.
_REMEMBERED = 64
_NUMBERS: dict[type, torch.dtype] = {int: torch.int64, float: torch.float64} | {
    np.dtype(name).type: getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}


class _Unusual(Exception):
    """The batch must take the general way."""


class Compact:
    """A collated batch as its message."""

    __slots__ = ("body", "slots")

    def __init__(self, body: bytes, slots: list[_core.Lease]) -> None:
        self.body, self.slots = body, slots


class Compactor:
    """Stands in for one worker's default_collate, while its registry holds just `rules`."""

    def __init__(
        self, general: Callable[[Any], Any], rules: dict[Any, Any], stacker: Stacker
    ) -> None:
        self._general = general
        self._stacker = stacker
        self._rules = rules
        self._scratch = functools.lru_cache(_REMEMBERED)(_scratch_for)

    def __call__(self, samples: Any) -> Any:
        try:
            if type(samples) is list and torch_internals.collate_registry == self._rules:
                return self._compact(samples)
        except Exception:
            self._stacker.slots.clear()
        return self._general(samples)

    def _compact(self, samples: list[Any]) -> Compact:
        columns: list[Sequence[Any]] = []
        description = marshal.dumps(_describe(samples, columns), 2)
        parts, targets = self._scratch(description)
        large = []
        for column, target in zip(columns, targets, strict=True):
            kind = type(column[0])
            if target is None:
                large.append(column)
            elif kind is torch.Tensor:
                if copy_rows(column, target):
                    continue
                if torch.stack(column, out=target) is not target:  # type: ignore[arg-type]
                    raise _Unusual
            elif kind is np.ndarray and are_alike_arrays(column):
                np.concatenate(column, out=target.numpy().reshape(-1, *column[0].shape[1:]))
            elif kind in _NUMBERS and {kind}.issuperset(map(type, column)):
                target.numpy()[:] = column
            else:
                raise _Unusual
        if len(large) > MAX_SLOTS:
            raise _Unusual
        return Compact(b"".join(parts), [*map(self._stacker.stack_into_slot, large)])


def _describe(column: Sequence[Any], columns: list[Sequence[Any]]) -> Any:
    """Also appends each leaf's samples to `columns`."""
    first = column[0]
    kind = type(first)
    if kind is torch.Tensor and is_plain(first):
        dtype, shape = first.dtype, first.shape
    elif kind is dict and {str}.issuperset(map(type, first)):
        return {key: _describe([*map(itemgetter(key), column)], columns) for key in first}
    elif kind is tuple or kind is list:
        if set(map(len, column)) != {len(first)}:
            raise _Unusual
        return [_describe(part, columns) for part in zip(*column, strict=True)]
    elif kind is np.ndarray:
        dtype, shape = TORCH_DTYPES[first.dtype], first.shape
    else:
        dtype, shape = _NUMBERS[kind], ()
    size_bytes = math.prod(shape) * dtype.itemsize * len(column)
    if not size_bytes or (kind in _NUMBERS and size_bytes >= _core.SMALL_LEAF_BYTES):
        raise _Unusual
    columns.append(column)
    return _dtype_name(dtype), (len(column), *shape)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _leaves(node: Any) -> Iterator[tuple[torch.dtype, tuple[int, ...]]]:
    if type(node) is tuple:
        yield getattr(torch, node[0]), node[1]
    else:
        for child in node.values() if type(node) is dict else node:
            yield from _leaves(child)


class Layout(NamedTuple):
    """Where a message has each leaf of its batch."""

    dtypes: list[torch.dtype]  # These three are for the small leaves.
    shapes: list[Any]
    extents: list[tuple[int, int]]  # Each has an offset and a size.
    large: list[tuple[int, torch.dtype, Any]]  # Each one's place among all leaves comes first.

    def tensors(self, body: bytes, start: int, buffer_of_slot: Callable[[int], Any]) -> list[Any]:
        dtypes, shapes, extents, large = self
        tensors = list(map(tensor_of, _core.scatter(body, start, extents), dtypes, shapes))
        for slot, (place, dtype, shape) in enumerate(large):
            tensors.insert(place, tensor_on(buffer_of_slot(slot), 0, dtype, shape))
        return tensors


@functools.lru_cache(_REMEMBERED)
def layout_of(leaves: tuple[tuple[torch.dtype, tuple[int, ...]], ...]) -> Layout:
    layout, offset = Layout([], [], [], []), 0
    for place, (dtype, shape) in enumerate(leaves):
        if (size_bytes := math.prod(shape) * dtype.itemsize) >= _core.SMALL_LEAF_BYTES:
            layout.large.append((place, dtype, shape))
            continue
        layout.dtypes.append(dtype)
        layout.shapes.append(shape)
        layout.extents.append((offset, size_bytes))
        offset += size_bytes
    return layout


@functools.lru_cache(_REMEMBERED)
def _parsed(description: bytes) -> tuple[Any, Layout]:
    return (structure := marshal.loads(description)), layout_of(tuple(_leaves(structure)))


def _scratch_for(description: bytes) -> tuple[list[Any], list[Any]]:
    """Gives the parts of a message, and a tensor on the part of each leaf. A large one has None."""
    dtypes, shapes, extents, large = _parsed(description)[1]
    buffers = [bytearray(size_bytes) for _, size_bytes in extents]
    targets: list[Any] = [*map(tensor_on, buffers, [0] * len(buffers), dtypes, shapes)]
    for place, *_ in large:
        targets.insert(place, None)
    return [MARK + len(description).to_bytes(4, "little") + description, *buffers], targets


def expand(body: bytes, buffer_of_slot: Callable[[int], Any]) -> Any:
    start = 5 + int.from_bytes(body[1:5], "little")
    structure, layout = _parsed(body[5:start])
    return _build(structure, iter(layout.tensors(body, start, buffer_of_slot)))


def _build(node: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if type(node) is tuple:
        return next(tensors)
    if type(node) is dict:
        return {key: _build(child, tensors) for key, child in node.items()}
    return [_build(child, tensors) for child in node]
