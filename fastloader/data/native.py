"""How fastloader's datasets meet the loader: the native lane, counters and read-ahead."""

from __future__ import annotations

import bisect
import itertools
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils import data

from fastloader import _core
from fastloader.data.array import Array
from fastloader.data.chunking import Chunking
from fastloader.data.indexing import in_range
from fastloader.data.sizes import format_size
from fastloader.formats.counters import NAMES, SharedCounters
from fastloader.formats.part import Shape

Field = tuple[np.dtype, Shape]
Keys = int | tuple[Any, ...] | None

AMPLIFICATION_TO_WARN = 4
_SHUFFLES = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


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

    def begin(self, sampler: object) -> None:
        """Nothing to do: the engine notices reading in order, and samplers announce theirs."""


class NativeDataset(data.Dataset[Any]):
    """The base of the datasets that C++ can read."""

    _counters: SharedCounters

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


def _overridden(dataset: object, base: type) -> str | None:
    for name in ("__getitem__", "__getitems__"):
        if getattr(type(dataset), name, None) is not getattr(base, name, None) or name in vars(
            dataset
        ):
            return f"{type(dataset).__name__} overrides {name}"
    return None


def _is_plain(dataset: object, base: type) -> bool:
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


def _readers(dataset: object) -> list[NativeDataset | Array]:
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
        r._counters.totals() if isinstance(r, Array) else r._totals() for r in _readers(dataset)
    ]
    return {name: sum(total[name] for total in totals) for name in NAMES} if totals else None


def shuffle_amplification(chunking: Chunking | None) -> float:
    """The bytes that a true shuffle decodes for each byte that it delivers."""
    if chunking is None or not chunking.is_decoded:
        return 1
    total_bytes = chunking.chunk_bytes * (len(chunking.starts) - 1)
    cached_bytes = chunking.budget_bytes // max(1, chunking.chunk_bytes) * chunking.chunk_bytes
    miss_rate = 1 - cached_bytes / max(1, total_bytes)
    return max(1, miss_rate * chunking.chunk_bytes / max(1, chunking.sample_bytes))


def _users_stack_level() -> int:
    """For warnings.warn in the caller: the nearest frame outside fastloader and torch."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("fastloader", "torch")):
        frame, level = frame.f_back, level + 1
    return level


_checked: weakref.WeakSet[NativeDataset | Array] = weakref.WeakSet()


def check_amplification(dataset: object, sampler: object) -> None:
    """Begin a pass: notice changed files, and warn once if a plain shuffle will be very slow."""
    while isinstance(sampler, data.BatchSampler):
        sampler = sampler.sampler
    is_shuffle = isinstance(sampler, _SHUFFLES) or (
        type(sampler) is data.DistributedSampler and sampler.shuffle
    )
    has_warned = False
    for reader in _readers(dataset):
        reader._begin_pass()
        if not is_shuffle or reader in _checked:
            continue
        _checked.add(reader)
        chunking = None if has_warned else reader._chunking()
        amplification = shuffle_amplification(chunking)
        if chunking is not None and amplification >= AMPLIFICATION_TO_WARN:
            has_warned = True
            warnings.warn(
                f"This shuffle will read about {amplification:,.0f} times the bytes that it "
                f"delivers: a sample of {format_size(chunking.sample_bytes)} costs "
                f"{format_size(chunking.chunk_bytes)} of chunks, and the data does not fit in the "
                f"cache of {format_size(chunking.budget_bytes)}. In place of shuffle=True, pass "
                "sampler=fastloader.ChunkShuffleSampler(dataset), which reads each chunk once. "
                "Or open the data with a larger fastloader.Cache.",
                stacklevel=_users_stack_level(),
            )


def _split(dataset: object, indices: np.ndarray) -> Iterator[tuple[NativeDataset, np.ndarray]]:
    """The same samples, by the dataset of ours that has them."""
    if isinstance(dataset, NativeDataset):
        yield dataset, indices
    elif isinstance(dataset, data.Subset) and _is_plain(dataset, data.Subset):
        chosen: Any = dataset.indices
        if hasattr(chosen, "dtype"):
            yield from _split(dataset.dataset, np.asarray(chosen)[indices].astype(np.int64))
        else:
            yield from _split(dataset.dataset, np.array([chosen[i] for i in indices.tolist()]))
    elif isinstance(dataset, data.ConcatDataset) and _is_plain(dataset, data.ConcatDataset):
        firsts = np.array([0, *dataset.cumulative_sizes])
        members = np.searchsorted(firsts, indices, "right") - 1
        numbers, first_uses = np.unique(members, return_index=True)
        for member in numbers[np.argsort(first_uses)].tolist():
            yield from _split(dataset.datasets[member], indices[members == member] - firsts[member])


Tickets = list[tuple[NativeDataset, Any]]
# Tickets of passes that ended. Their last batches were still being read then.
_left_over: weakref.WeakKeyDictionary[NativeDataset, list[Any]] = weakref.WeakKeyDictionary()


def _announce(dataset: object, indices: np.ndarray) -> Tickets:
    tickets = []
    # It is for the reader of a bad index or file to raise the error, at its turn.
    with suppress(OSError, LookupError, TypeError, ValueError):
        for owner, own_indices in _split(dataset, indices):
            tickets.append((owner, owner._announce(own_indices)))
    return tickets


def _retire(tickets: Tickets) -> None:
    for owner, ticket in tickets:
        owner._retire(ticket)


def _slices(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    for block in blocks:
        yield from (block[first : first + size] for first in range(0, len(block), size))


def read_ahead(dataset: object, blocks: Iterable[np.ndarray]) -> Iterator[int]:
    """Yield the indices in `blocks`, and tell the cache of them about one budget before.

    The cache then decodes chunks as room frees up, and keeps each until its last use.
    """
    owners = [reader for reader in _readers(dataset) if isinstance(reader, NativeDataset)]
    chunkings = [c for c in (owner._chunking() for owner in owners) if c and c.is_decoded]
    for owner in owners:
        _retire([(owner, ticket) for ticket in _left_over.pop(owner, [])])
    if not chunkings:
        for block in _slices(blocks, 1 << 16):
            yield from block.tolist()
        return

    held_groups = max(c.budget_bytes // max(1, c.chunk_bytes) + 1 for c in chunkings)
    group_samples = max(int(c.starts[-1]) // max(1, len(c.starts) - 1) + 1 for c in chunkings)
    horizon = min(held_groups * group_samples, 1 << 22)
    # Large enough that a chunk is announced for many samples at a time, and small enough that
    # chunks of different datasets are announced nearly in the order of need.
    step = min(max(16 * held_groups, 256 if len(owners) > 1 else 4096), 1 << 16)
    in_flight = 1 << 16  # More samples than workers are behind the sampler.

    upcoming = _slices(blocks, step)
    ahead: deque[np.ndarray] = deque()
    announced: deque[tuple[int, Tickets]] = deque()
    yielded_count = announced_count = 0
    try:
        while True:
            # The distance grows over the first steps, so that the first batch need not wait.
            distance = min(horizon, 8 * (step + yielded_count)) + step
            while announced_count < yielded_count + distance:
                if (indices := next(upcoming, None)) is None:
                    break
                announced_count += len(indices)
                announced.append((announced_count, _announce(dataset, indices)))
                ahead.append(indices)
            if not ahead:
                break
            yielded_count += len(ahead[0])
            yield from ahead.popleft().tolist()
            while announced and announced[0][0] < yielded_count - in_flight:
                _retire(announced.popleft()[1])
        while announced:
            for owner, ticket in announced.popleft()[1]:
                _left_over.setdefault(owner, []).append(ticket)
    finally:
        for _, tickets in announced:
            _retire(tickets)
