"""Gives the native lane a dataset as a worker that was forked at `iter()` would see it."""

import array
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from fastloader import _core
from fastloader.contract.declined import Declined
from fastloader.contract.source import Freeze, NativeSource
from fastloader.shortcuts.decision import Where
from fastloader.shortcuts.native import frozen_arrays
from fastloader.survey.wrappers import Nest, as_rows, unwrap

# A fork shares memory that a copy would double, so larger arrays are left to worker processes.
MOST_COPIED_BYTES = 256 << 20
_INDEX_DTYPES = (torch.int32, torch.int64)


class Freezer:
    """Makes one loader's frozen datasets, and keeps their large copies from pass to pass."""

    def __init__(self) -> None:
        self._copies: list[frozen_arrays.Copy] = []
        self._sharing: dict[tuple[int, int], tuple[object, bool]] = {}

    def freeze(
        self,
        nest: Nest,
        parts: list[NativeSource],
        describe: Callable[[Any, Freeze], NativeSource],
        where: Where,
    ) -> tuple[Nest, list[NativeSource]]:
        """Gives a twin of the dataset, and its leaves' sources, that no later change reaches."""
        last_copies, self._copies = self._copies, []  # They last until this pass has found them.
        self._last_sharing, self._sharing = self._sharing, {}
        try:
            held = {id(each): each for part in parts for each in part.in_memory}.values()
            private = (np.asarray(each) for each in held if not self._is_shared(each))
            size_bytes = sum(frozen_arrays.without_repeats(values).nbytes for values in private)
            self._is_too_much = size_bytes > MOST_COPIED_BYTES and where.would_fork
            if self._is_too_much and not where.is_promised:
                raise Declined(
                    f"it has {size_bytes >> 20:,} MiB of arrays in memory, which threads would "
                    'need a copy of. A file, shared memory or reuse_workers="always" needs none'
                )
            indices = [self._indices(each.chosen) for each in nest.all() if _is_subset(each)]
            parts = [describe(it.dataset, self._array) if it.in_memory else it for it in parts]
        finally:
            last_copies.clear()
            self._last_sharing.clear()
        return unwrap(_rebuilt(nest, iter(indices), (part.dataset for part in parts))), parts

    def _is_shared(self, original: Any) -> bool:
        """Asking the system takes milliseconds, so the answer is kept with its array."""
        values = np.asarray(original)
        key = id(original), values.ctypes.data
        known = self._sharing.get(key) or self._last_sharing.get(key)
        self._sharing[key] = known = known or (original, frozen_arrays.is_shared(values))
        return known[1]

    def _array(self, original: Any) -> Any:
        """Copies an array or tensor, or returns the original if no copy is needed."""
        if self._is_too_much or self._is_shared(original):
            return original
        values = np.asarray(original)
        self._copies.append(made := frozen_arrays.copy_of(frozen_arrays.without_repeats(values)))
        if made.values.shape != values.shape:
            return np.broadcast_to(made.values, values.shape)
        return torch.from_numpy(made.values) if type(original) is torch.Tensor else made.values

    def _indices(self, chosen: Any) -> Any:
        kind = type(chosen)
        if kind is range:
            return chosen
        if kind in (list, tuple):
            if kind is list and (packed := _core.as_int64(chosen)) is not None:
                return array.array("q", packed)
            if any(issubclass(each, torch.Tensor | np.ndarray) for each in set(map(type, chosen))):
                return _numbers_in(chosen)  # They can change in place.
            return tuple(chosen)
        if (
            kind is torch.Tensor
            and _has_numpy_view(chosen)
            and chosen.untyped_storage().resizable()
            and not chosen.is_shared()
        ):
            # A NumPy view of it would forbid resizing it.
            return np.from_dlpack(chosen).copy()
        if kind in (np.ndarray, np.memmap) or (kind is torch.Tensor and _has_numpy_view(chosen)):
            return self._array(chosen)
        if kind in (dict, array.array) or kind.__module__.partition(".")[0] == "pandas":
            return copy.deepcopy(chosen)
        raise Declined(f"a Subset's indices are a {kind.__name__}, which only Python can read")


def _numbers_in(chosen: Any) -> list[int]:
    try:
        return list(as_rows(chosen).tolist())
    except (TypeError, IndexError, OverflowError):
        raise Declined("a Subset's indices are not plain integers") from None


def _has_numpy_view(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and tensor.dtype in _INDEX_DTYPES


def _is_subset(nest: Nest) -> bool:
    return bool(nest.members) and nest.firsts is None


def _rebuilt(nest: Nest, indices: Iterator[Any], leaves: Iterator[Any]) -> Any:
    """Builds new wrappers around those leaves. Both are in the order of `nest.all()`."""
    if not nest.members:
        return next(leaves)
    if nest.firsts is None:
        chosen = next(indices)
        return Subset(_rebuilt(nest.members[0], indices, leaves), chosen)
    joined = object.__new__(ConcatDataset)  # Its constructor would ask for the lengths anew.
    joined.datasets = [_rebuilt(member, indices, leaves) for member in nest.members]
    joined.cumulative_sizes = nest.firsts[1:].tolist()
    return joined
