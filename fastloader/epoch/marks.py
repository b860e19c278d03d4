"""Whether a stream that resumes by skipping batches gives those that it gave before.

One that shuffles from entropy does not, and skipping would lose some samples and repeat others. So
a pass marks a few of its batches with their digests, and a resumed pass first reads up to them.
"""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.reachable import attributes_of

_FIRST, _EVERY, _KEPT = 4, 32, 6
_MOST_PARTS, _MOST_ELEMENTS = 256, 1024


class Digests(NamedTuple):
    discrete: int  # Of integers and text: labels, tokens and names. Added noise leaves these alone.
    whole: int


# The latest few of one worker: how many batches its stream had given, and the last one's digests.
Marks = tuple[tuple[int, int, int], ...]


def is_marked(number: int) -> bool:
    """Few are, since this is on the path of every batch."""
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
    """It calls none of the user's code, and changes nothing."""
    pending = [batch]
    for _ in range(_MOST_PARTS):
        if not pending:
            return
        kind = type(node := pending.pop())
        if issubclass(kind, torch.Tensor):
            yield _sample_of_tensor(node)
        elif issubclass(kind, np.ndarray | np.generic):
            spaced = (array := np.asarray(node)).flat[:: _step(array.size)]
            if array.dtype.hasobject:
                pending += spaced.tolist()
            else:
                yield spaced.tobytes(), array.dtype.kind not in "fc"
        elif kind is str or kind is bytes:
            spaced = node[:: _step(len(node))]
            yield spaced if kind is bytes else spaced.encode(errors="replace"), True
        elif kind is int or kind is bool or kind is float:
            yield (node.hex() if kind is float else hex(node)).encode(), kind is not float
        elif issubclass(kind, dict):  # Sorted, since a set may have decided the keys' order.
            items = sorted(dict.items(node), key=lambda it: it[0] if type(it[0]) is str else "")
            pending += [value for _, value in items]
        elif issubclass(kind, list | tuple):
            pending += (list if issubclass(kind, list) else tuple).__iter__(node)
        elif not issubclass(kind, type | ModuleType):
            pending += [value for _, value in attributes_of(node)]


def _step(size: int) -> int:
    """It is odd, or it might fall on the same column of every sample."""
    return size // _MOST_ELEMENTS | 1


def _sample_of_tensor(tensor: torch.Tensor) -> tuple[bytes, bool]:
    with torch_internals.without_subclass_hooks(), contextlib.suppress(RuntimeError):
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if is_dense and tensor.is_cpu and tensor.data_ptr():  # A wrapper subclass has no bytes.
            # Not numpy(), which would forbid resizing the tensor.
            dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
            data = _core.view_at(dense.data_ptr(), dense.nbytes)
            spaced = np.frombuffer(data, f"V{dense.itemsize}")[:: _step(dense.numel())]
            return spaced.tobytes(), not (dense.is_floating_point() or dense.is_complex())
    return b"", False


def are_repeated(saved: Mapping[int, Marks], seen: Mapping[tuple[int, int], Digests]) -> bool:
    """`seen` is by worker and number. Discrete leaves decide alone if they tell batches apart."""
    pairs = [
        (Digests(*digests), seen.get((worker, number)))
        for worker, marks in saved.items()
        for number, *digests in marks
    ]
    if len({before.discrete for before, _ in pairs}) > 1:
        return all(now and now.discrete == before.discrete for before, now in pairs)
    return all(now == before for before, now in pairs)
