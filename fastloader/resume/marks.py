"""Checks that a stream which resumes by skipping batches gives those that it gave before.

One that shuffles from entropy does not, and skipping would lose some samples and repeat others. So
a pass marks a few of its batches with their digests, and a resumed pass first reads up to them.
"""

import contextlib
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.survey.reachable import attributes_of

_FIRST, _EVERY, _KEPT = 4, 32, 6
_MOST_PARTS, _MOST_ITEMS, _MOST_ELEMENTS = 256, 16, 1024
_SCALARS = {str, bytes, int, bool, float}


class Digests(NamedTuple):
    discrete: int  # It covers integers and text, such as labels, which added noise leaves alone.
    whole: int


# A mark is how many batches one worker's stream had given, and the last one's digests.
Marks = tuple[tuple[int, int, int], ...]


def is_marked(number: int) -> bool:
    """Few batches are marked, since this is on the path of every batch."""
    return number <= _FIRST or number % _EVERY == 0


def with_mark(marks: Marks, number: int, digests: Digests) -> Marks:
    return (*marks[1 - _KEPT :], (number, *digests))


def digests_of(batch: Any) -> Digests:
    discrete = whole = 0
    for data, is_discrete in _samples_of_leaves(batch):
        whole = zlib.crc32(data, whole)
        discrete = zlib.crc32(data, discrete) if is_discrete else discrete
    return Digests(discrete, whole)


def _samples_of_leaves(batch: Any) -> Iterator[tuple[bytes, bool]]:
    """Gives some bytes of each leaf, level by level. It calls none of the user's code."""
    pending = deque([batch])
    for _ in range(_MOST_PARTS):
        if not pending:
            return
        kind = type(node := pending.popleft())
        if issubclass(kind, torch.Tensor):
            yield _sample_of_tensor(node)
        elif issubclass(kind, np.ndarray | np.generic) or _has_values(kind):
            spaced = (array := np.asarray(node)).flat[:: _step(array.size)]
            if array.dtype.hasobject:
                pending.append(spaced.tolist())
            else:
                yield spaced.tobytes(), array.dtype.kind not in "fc" and _varies(spaced)
        elif kind in _SCALARS:
            yield _sample_of_scalar(node), kind is not float
        elif issubclass(kind, dict):  # Sorted, since a set may have decided the keys' order.
            items = sorted(dict.items(node), key=lambda it: it[0] if type(it[0]) is str else "")
            pending += [value for _, value in items]
        elif issubclass(kind, list | tuple):
            base: Any = list if issubclass(kind, list) else tuple
            items = base.__getitem__(node, slice(None, None, base.__len__(node) // _MOST_ITEMS | 1))
            if len(kinds := {*map(type, items)}) == 1 and kinds < _SCALARS:
                column = [*map(_sample_of_scalar, items)]
                yield b"".join(column), float not in kinds and _varies(np.array(column))
            else:
                pending += items
        elif not issubclass(kind, type | ModuleType):
            pending += [value for _, value in attributes_of(node)]


def _has_values(kind: type) -> bool:
    is_known = kind.__module__.partition(".")[0] in ("PIL", "pandas", "pyarrow")
    return is_known and (hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"))


def _varies(values: np.ndarray) -> bool:
    """Tells whether values differ. One for a whole batch, such as its shard, tells nothing."""
    return len(values) < 2 or values.tobytes() != values[:1].tobytes() * len(values)


def _sample_of_scalar(value: Any) -> bytes:
    if isinstance(value, str | bytes):
        spaced = value[:: _step(len(value))]
        return spaced if isinstance(spaced, bytes) else spaced.encode(errors="replace")
    return (value.hex() if isinstance(value, float) else hex(value)).encode()


def _step(size: int) -> int:
    """The step is odd, or it might fall on the same column of every sample."""
    return size // _MOST_ELEMENTS | 1


def _sample_of_tensor(tensor: torch.Tensor) -> tuple[bytes, bool]:
    with torch_internals.without_subclass_hooks(), contextlib.suppress(RuntimeError):
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if is_dense and tensor.is_cpu and tensor.data_ptr():  # A wrapper subclass has no bytes.
            # Not numpy(), which would forbid resizing the tensor.
            dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
            data = _core.view_at(dense.data_ptr(), dense.nbytes)
            spaced = np.frombuffer(data, f"V{dense.itemsize}")[:: _step(dense.numel())]
            is_discrete = not (dense.is_floating_point() or dense.is_complex())
            return spaced.tobytes(), is_discrete and _varies(spaced)
    return b"", False


def are_repeated(saved: Mapping[int, Marks], seen: Mapping[tuple[int, int], Digests]) -> bool:
    """Compares marks by worker and number. Discrete leaves decide, if they tell batches apart."""
    pairs = [
        (Digests(*digests), seen.get((worker, number)))
        for worker, marks in saved.items()
        for number, *digests in marks
    ]
    if len({before.discrete for before, _ in pairs}) > 1:
        return all(now and now.discrete == before.discrete for before, now in pairs)
    return all(now == before for before, now in pairs)
