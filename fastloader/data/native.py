"""How fastloader's datasets meet the loader: the native lane, and counters."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils import data

from fastloader import _core
from fastloader.data.array import Array
from fastloader.data.chunking import Chunking
from fastloader.data.indexing import in_range
from fastloader.data.shuffle_cost import warn_if_costly
from fastloader.formats.counters import NAMES, SharedCounters
from fastloader.formats.part import Shape

Field = tuple[np.dtype, Shape]
Keys = int | tuple[Any, ...] | None


def as_indices(indices: Any, length: int) -> np.ndarray:
    """A batch's indices as int64, with negative ones counted from the end."""
    values = np.asarray(indices)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        if values.dtype == object and all(isinstance(index, int) for index in indices):
            raise IndexError(f"an index is out of bounds for a dataset of {length} samples")
        raise TypeError(f"A dataset's indices must be integers, but got {indices!r:.80}.")
    return np.ascontiguousarray(in_range(values, length))


class NativePlan:
    """All that the native lane needs to make a dataset's batches.

    `keys` is the form of a sample: None for an array, n for a tuple of n, or the keys of a dict.
    """

    def __init__(
        self,
        source: _core.BatchSource,
        fields: Sequence[Field],
        length: int,
        keys: Keys,
        translate: Callable[[Any], Any] | None = None,
    ) -> None:
        self.source, self.fields, self.length, self.keys = source, list(fields), length, keys
        self.translate = translate  # From the dataset's indices to the source's, if they differ.

    def locate(self, indices: Any) -> np.ndarray:
        return as_indices(self.translate(indices) if self.translate else indices, self.length)

    def assemble(self, tensors: Sequence[Any]) -> Any:
        if self.keys is None:
            return tensors[0]
        if isinstance(self.keys, int):
            return list(tensors)
        return dict(zip(self.keys, tensors, strict=True))


class NativeDataset(data.Dataset[Any]):
    """The base of the datasets that C++ can read."""

    _counters: SharedCounters
    _OWN_STATE: tuple[str, ...]  # Attributes that only follow from the others.

    def _plan(self) -> NativePlan | str:
        """The plan, or in words why there is none."""
        raise NotImplementedError

    def _chunking(self) -> Chunking | None:
        return None

    def _begin_pass(self) -> None:
        """Notice files that have changed."""

    def _announce(self, indices: np.ndarray) -> Any:
        """These samples will be read, in this order. Returns a ticket for `_retire`."""

    def _retire(self, ticket: Any) -> None:
        """The samples of an announcement have been read, or never will be."""

    def _totals(self) -> dict[str, int]:
        return self._counters.totals()

    def _reuse_state(self) -> tuple[object, list[object]]:
        others = {key: value for key, value in vars(self).items() if key not in self._OWN_STATE}
        return [(key, id(value)) for key, value in others.items()], list(others.values())


def _overridden(dataset: object, base: type) -> str | None:
    for name in ("__getitem__", "__getitems__"):
        if getattr(type(dataset), name, None) is not getattr(base, name, None) or name in vars(
            dataset
        ):
            return f"{type(dataset).__name__} overrides {name}"
    return None


def is_plain(dataset: object, base: type) -> bool:
    return isinstance(dataset, base) and not _overridden(dataset, base)


def _plan_own(dataset: NativeDataset) -> NativePlan | str:
    base = next(kind for kind in type(dataset).__mro__ if kind.__module__.startswith("fastloader."))
    plan = _overridden(dataset, base) or dataset._plan()
    for dtype, _ in () if isinstance(plan, str) else plan.fields:
        if dtype.kind not in "biufc" or dtype.char in "gG":
            return f"torch has no tensors of {dtype}"
    return plan


def _plan_subset(subset: data.Subset[Any]) -> NativePlan | str:
    inner = plan_native(subset.dataset)
    if isinstance(inner, str):
        return inner
    chosen: Any = subset.indices

    def translate(indices: Any) -> Any:
        is_array = hasattr(chosen, "dtype")
        picked = np.asarray(chosen)[indices] if is_array else [chosen[index] for index in indices]
        return inner.translate(picked) if inner.translate else picked

    return NativePlan(inner.source, inner.fields, inner.length, inner.keys, translate)


def _plan_concat(concat: data.ConcatDataset[Any]) -> NativePlan | str:
    plans: list[NativePlan] = []
    for member in concat.datasets:
        plan = plan_native(member)
        if isinstance(plan, str):
            return plan
        if plans and (plan.fields, plan.keys) != (plans[0].fields, plans[0].keys):
            return "the samples of the concatenated datasets differ in shape, dtype or fields"
        plans.append(plan)
    ends = list(itertools.accumulate(plan.length for plan in plans))
    dataset_ends = list(concat.cumulative_sizes)

    def translate(indices: Any) -> list[int]:
        located = []
        for index in as_indices(indices, dataset_ends[-1]).tolist():
            member = bisect.bisect_right(dataset_ends, index)
            plan, inner = plans[member], index - (member and dataset_ends[member - 1])
            if plan.translate:
                inner = int(plan.translate([inner])[0])
            located.append(ends[member] - plan.length + in_range(inner, plan.length))
        return located

    is_direct = ends == dataset_ends and not any(plan.translate for plan in plans)
    source = _core.ConcatSource([plan.source for plan in plans], ends)
    return NativePlan(
        source, plans[0].fields, ends[-1], plans[0].keys, None if is_direct else translate
    )


def plan_native(dataset: object) -> NativePlan | str:
    """How C++ threads can make this dataset's batches, or in words why they cannot."""
    if isinstance(dataset, NativeDataset):
        return _plan_own(dataset)
    if isinstance(dataset, data.Subset):
        return _overridden(dataset, data.Subset) or _plan_subset(dataset)
    if isinstance(dataset, data.ConcatDataset):
        return _overridden(dataset, data.ConcatDataset) or _plan_concat(dataset)
    return f"{type(dataset).__name__} is not one of fastloader's datasets"


def readers_in(dataset: object) -> list[NativeDataset | Array]:
    """Our datasets and arrays in a nest of torch's wrappers, or in a user's class's attributes."""
    found: dict[int, NativeDataset | Array] = {}
    seen: set[int] = set()
    pending = [dataset]
    while pending and len(seen) < 100_000:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, NativeDataset | Array):
            found[id(item)] = item
        elif isinstance(item, data.ConcatDataset):
            pending += item.datasets
        elif item is dataset or isinstance(item, data.Dataset):
            for value in getattr(item, "__dict__", {}).values():
                is_few = type(value) in (list, tuple, dict) and len(value) <= 64
                members = (value.values() if type(value) is dict else value) if is_few else [value]
                pending += [m for m in members if issubclass(type(m), data.Dataset | Array)]
    return list(found.values())


def read_counters(dataset: object) -> dict[str, int] | None:
    """Running totals over all workers, or None for a dataset that does not read through us."""
    totals = [
        r._counters.totals() if isinstance(r, Array) else r._totals() for r in readers_in(dataset)
    ]
    return {name: sum(total[name] for total in totals) for name in NAMES} if totals else None


def begin_pass(dataset: object, sampler: object) -> None:
    """Notice files that have changed, and warn once if a plain shuffle will be very slow."""
    readers = readers_in(dataset)
    for reader in readers:
        reader._begin_pass()
    warn_if_costly(readers, sampler)
