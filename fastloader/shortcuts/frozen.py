"""Gives the native lane a dataset as a worker that was forked at `iter()` would see it."""

import array
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from fastloader import _core
from fastloader.readers import ImagePlanner, NativeDataset, NativePlan, Unfreezable
from fastloader.shortcuts import frozen_arrays
from fastloader.wrappers import Nest, as_rows

# A fork shares memory that a copy would double, so larger arrays are left to worker processes.
MOST_COPIED_BYTES = 256 << 20
_INDEX_DTYPES = (torch.int32, torch.int64)


class Freezer:
    """Makes one loader's frozen datasets, and keeps their large copies from pass to pass."""

    def __init__(self) -> None:
        self._copies: list[frozen_arrays.Copy] = []
        self._sharing: dict[tuple[int, int], tuple[object, bool]] = {}
        self.begin(would_fork=True, is_promised=False)

    def begin(self, would_fork: bool, is_promised: bool) -> None:
        """Called at each `iter()`. `end` follows."""
        self._would_fork, self._is_promised = would_fork, is_promised
        self._last_copies, self._copies = self._copies, []
        self._last_sharing, self._sharing = self._sharing, {}

    def end(self) -> None:
        self._last_copies, self._last_sharing = [], {}

    def freeze(
        self, nest: Nest, plans: list[NativePlan], images: ImagePlanner | str
    ) -> tuple[Any, list[NativePlan]]:
        """See `readers.Freezer`."""
        held = {id(each): each for plan in plans for each in _arrays_in(plan.dataset)}.values()
        private = (np.asarray(each) for each in held if not self._is_shared(each))
        size_bytes = sum(frozen_arrays.without_repeats(values).nbytes for values in private)
        self._is_too_much = size_bytes > MOST_COPIED_BYTES and self._would_fork
        if self._is_too_much and not self._is_promised:
            raise Unfreezable(
                f"it has {size_bytes >> 20:,} MiB of arrays in memory, which threads would need a "
                'copy of. A file, shared memory or reuse_workers="always" needs none'
            )
        indices = [self._indices(each.chosen) for each in nest.all() if _is_subset(each)]
        plans = [self._leaf(plan, images) for plan in plans]
        return _rebuilt(nest, iter(indices), (plan.dataset for plan in plans)), plans

    def _is_shared(self, original: Any) -> bool:
        """Asking the system takes milliseconds, so the answer is kept with its array."""
        values = np.asarray(original)
        key = id(original), values.ctypes.data
        known = self._sharing.get(key) or self._last_sharing.get(key)
        self._sharing[key] = known = known or (original, frozen_arrays.is_shared(values))
        return known[1]

    def _array(self, original: Any) -> Any:
        """An array or tensor. It is the original itself if no copy is needed."""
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
        raise Unfreezable(f"a Subset's indices are a {kind.__name__}, which only Python can read")

    def _leaf(self, plan: NativePlan, images: ImagePlanner | str) -> NativePlan:
        twin, again = plan.dataset, None
        if not isinstance(twin, NativeDataset):
            assert not isinstance(images, str)
            if _arrays_in(twin):
                vars(twin).update(data=self._array(twin.data), targets=self._array(twin.targets))
                again = images.plan(twin)
        elif _arrays_in(twin):
            arrays: tuple[Any, ...] = vars(twin)["arrays"]
            vars(twin)["arrays"] = tuple(
                each._with_parts(self._part) if _held_by(each) else each for each in arrays
            )
            again = twin._plan()
        if isinstance(again, str):
            raise Unfreezable(again)
        return plan if again is None else dataclasses.replace(plan, source=again.source)

    def _part(self, part: Any) -> Any:
        """A `formats.part.Part` that reads a copy. One that converts another has that in it."""
        held = {id(each) for each in part.held() if isinstance(each, np.ndarray)}
        if not held:
            return part
        twin = copy.copy(part)
        for name, value in vars(part).items():
            if id(value) in held:
                setattr(twin, name, self._array(value))
            elif hasattr(value, "held"):
                setattr(twin, name, self._part(value))
        return twin


def _numbers_in(chosen: Any) -> list[int]:
    try:
        return list(as_rows(chosen).tolist())
    except (TypeError, IndexError, OverflowError):
        raise Unfreezable("a Subset's indices are not plain integers") from None


def _has_numpy_view(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and tensor.dtype in _INDEX_DTYPES


def _held_by(reader: Any) -> list[np.ndarray]:
    parts = (part for stored in reader._stored_arrays() for part in stored._parts)
    return [held for part in parts for held in part.held() if isinstance(held, np.ndarray)]


def _arrays_in(leaf: Any) -> list[Any]:
    """The arrays and tensors in memory that a native plan for it reads."""
    members = vars(leaf)
    if isinstance(leaf, NativeDataset):
        is_of_arrays = "_sampling" in members
        return (
            [held for each in members["arrays"] for held in _held_by(each)] if is_of_arrays else []
        )
    return [] if "samples" in members else [leaf.data, leaf.targets]


def _is_subset(nest: Nest) -> bool:
    return bool(nest.members) and nest.firsts is None


def _rebuilt(nest: Nest, indices: Iterator[Any], leaves: Iterator[Any]) -> Any:
    """New wrappers around those leaves. Both are in the order of `nest.all()`."""
    if not nest.members:
        return next(leaves)
    if nest.firsts is None:
        chosen = next(indices)
        return Subset(_rebuilt(nest.members[0], indices, leaves), chosen)
    joined = object.__new__(ConcatDataset)  # Its constructor would ask for the lengths anew.
    joined.datasets = [_rebuilt(member, indices, leaves) for member in nest.members]
    joined.cumulative_sizes = nest.firsts[1:].tolist()
    return joined
