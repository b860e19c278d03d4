"""Reads rows of stored arrays, and opens their files anew when those change."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fastloader import _core
from fastloader.contract.indices import in_range
from fastloader.contract.reader import Reader
from fastloader.readers.datasets.agreement import check_agreement, members_of
from fastloader.readers.datasets.indexing import Selection, select
from fastloader.readers.datasets.reopening import reopening_on_change
from fastloader.readers.formats.converted import reopened
from fastloader.readers.formats.meaning import Meaning
from fastloader.readers.formats.part import Part, Shape, native_order
from fastloader.readers.sampling.chunking import need_in_any_order, need_in_order
from fastloader.readers.storage.cache import Cache, default_bytes, default_cache, the_default
from fastloader.readers.storage.counters import SharedCounters

Result = TypeVar("Result")
_SLAB_BYTES = 64 << 20  # A strided read takes at most this much at once.


def check_joinable(parts: Sequence[Part]) -> None:
    first, dtype = parts[0], native_order(parts[0].dtype)
    for part in parts[1:]:
        if not part.shape or not first.shape:
            raise ValueError(f"Cannot join {first.label} and {part.label}: one has no axis.")
        if part.shape[1:] != first.shape[1:] or native_order(part.dtype) != dtype:
            raise ValueError(
                f"Cannot join along axis 0: {first.label} is {first.dtype.name} {first.shape}, "
                f"but {part.label} is {part.dtype.name} {part.shape}."
            )


class RowReader(Reader):
    """Reads parts that are joined along axis 0. `Array` gives it NumPy's interface."""

    _checks_join = False  # Again, when one of its files has changed.
    _keeps_all = False  # A sampler sets it when reads overlap, to cache even used-up chunks.

    def __init__(self, parts: Sequence[Part], cache: Cache | None) -> None:
        self._cache, self._has_own_cache = cache, cache is not None
        self._counters = SharedCounters()
        self._adopt(list(parts))

    def _adopt(self, parts: list[Part]) -> None:
        # An empty file among others has nothing to agree on.
        filled = [part for part in parts if part.shape[:1] != (0,)] or parts[:1]
        check_joinable(filled)
        for part in filled:
            part.check_limits()
            part.prepare()
        first = filled[0]
        rows = sum(part.shape[0] for part in filled) if first.shape else None
        self._shape = () if rows is None else (rows, *first.shape[1:])
        self._dtype = native_order(first.dtype)
        self._all_parts, self._parts = parts, filled
        self._is_direct = any(part.is_direct for part in filled)
        # The engine checks the others itself, at each read.
        self._unwatched = [
            part
            for part in filled
            if part.obstacle or part.format == "memory" or self._is_direct or not part.is_settled
        ]
        if not self._has_own_cache and any(part.format != "memory" for part in filled):
            self._hold_default_cache()
        self._awaiting_index = [part for part in filled if not part.is_indexed]
        self._joined: _core.JoinedArray | None = None
        self._rows: _core.ArraySource | None = None
        self._singles: dict[int, RowReader] = {}

    def _caches_chunks(self) -> bool:
        return any(part.is_cached for part in self._parts)

    def _hold_default_cache(self) -> None:
        if self._caches_chunks():
            self._cache = default_cache(self, need_in_any_order(self._parts))
        else:  # It may keep the index of a shard there, which is no reason to keep all else.
            self._cache = the_default()

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """It is in this machine's byte order, whatever the file's."""
        return self._dtype

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def _label(self) -> str:
        more = len(self._parts) - 1
        return self._parts[0].label + (f" and {more} more" if more else "")

    def _read_row(self, row: int) -> Any:
        """Keeps its source, since a user's own dataset calls it for each sample."""
        if self._is_direct or not self.shape:  # Its file has just changed.
            return self._index(select(row, self.shape))
        values = np.empty(self.shape[1:], self.dtype)
        (self._rows or self._chunk_user()).read_one(in_range(row, self.shape[0]), [values])
        return values if values.ndim else values[()]

    def _source(self, box: Shape, origin: Shape) -> _core.ArraySource:
        """Its sample i is the box that starts at row i and, on the other axes, at `origin`."""
        copy = _core.Chain(math.prod(box) * self.dtype.itemsize, [])
        field = _core.ArrayField(self._engine(), box, copy, False)
        length = self.shape[0] if self.shape else 1
        start = (0, *origin) if origin else ()
        return _core.ArraySource([field], [length], [1], start, self._counters.core)

    def _index(self, selection: Selection) -> Any:
        rows, origin, shape, rest = selection
        if not self.shape:
            return self._read_rows(rows, (), ()).reshape(())[rest]
        steps = [entry.step for entry in rest if isinstance(entry, slice)]
        is_thinned = len(steps) == len(rest) and any(step not in (None, 1) for step in steps)
        if not is_thinned:
            return self._read_rows(rows, origin, shape)[rest]
        kept = (len(range(n)[entry]) for n, entry in zip(shape, rest[1:], strict=True))
        values = np.empty((len(rows), *kept), self.dtype)
        count = max(1, _SLAB_BYTES // max(1, math.prod(shape) * self.dtype.itemsize))
        for first in range(0, len(rows), count):
            slab = slice(first, first + count)
            values[slab] = self._read_rows(rows[slab], origin, shape)[rest]
        return values

    def _read_rows(self, rows: range | np.ndarray, origin: Shape, shape: Shape) -> np.ndarray:
        values = np.empty((len(rows), *shape), self.dtype)
        if values.size == 0:
            return values
        if isinstance(rows, range) and (rows.step == 1 or len(rows) == 1):
            starts, box = np.array([rows[0]]), (len(rows), *shape)
        else:
            starts, box = np.ascontiguousarray(rows, np.int64), (1, *shape)
        if self._is_direct:
            for start, into in zip(starts.tolist(), values.reshape(-1, *box), strict=True):
                self._read_box((start, *origin), into)
            return values
        self._source(box, origin).read(starts, [values])
        return values

    def _read_outer(self, positions: Sequence[np.ndarray]) -> np.ndarray:
        """Reads each combination of the positions on each axis."""
        rows: range | np.ndarray = positions[0]
        if (np.diff(positions[0]) == 1).all():
            rows = range(rows[0], rows[-1] + 1)
        origin = tuple(int(some.min()) for some in positions[1:])
        inner = [some - first for some, first in zip(positions[1:], origin, strict=True)]
        values = self._read_rows(rows, origin, tuple(int(some.max()) + 1 for some in inner))
        for axis, some in enumerate(inner, 1):
            values = values.take(some, axis)
        return values

    def _read_box(self, start: Shape, into: np.ndarray) -> None:
        """Reads part by part, for arrays that C++ cannot serve whole."""
        inner = tuple(slice(a, a + n) for a, n in zip(start[1:], into.shape[1:], strict=True))
        if not self.shape:
            into[...] = self._parts[0].read_box(())
            return
        ends = itertools.accumulate(part.shape[0] for part in self._parts)
        for number, (part, end) in enumerate(zip(self._parts, ends, strict=True)):
            base = end - part.shape[0]
            low, high = max(base, start[0]), min(end, start[0] + len(into))
            if low >= high:
                continue
            box = (slice(low - base, high - base), *inner)
            if not part.is_direct and number not in self._singles:
                single = RowReader([part], self._cache if self._has_own_cache else None)
                single._counters, self._singles[number] = self._counters, single
            values = (
                part.read_box(box)
                if part.is_direct
                else self._singles[number]._index(select(box, part.shape))
            )
            into[low - start[0] : high - start[0]] = values
            if part.is_direct:  # What its library reads beyond that cannot be seen.
                self._counters.core.add_uncached(values.nbytes, values.nbytes)

    def _stored_arrays(self) -> Sequence[RowReader]:
        """Lists the arrays that have the files. Views and stacks have none of their own."""
        return (self,)

    def _stored_parts(self) -> list[Part]:
        return [part for array in self._stored_arrays() for part in array._parts]

    def _meaning(self) -> Meaning:
        """Asks the first file. The others were compared with it when they were joined."""
        return self._parts[0].meaning()

    def _engine(self) -> _core.JoinedArray:
        """Gives a new object whenever the parts have changed."""
        joined = self._joined
        if joined is None:
            maps = [part.chunk_map() for part in self._parts]
            cache = None if self._cache is None else self._cache._core
            keeps_all = self._has_own_cache or self._keeps_all
            joined = self._joined = _core.JoinedArray(maps, cache, keeps_all)
        return joined

    def _chunk_user(self) -> Any:
        source = self._rows
        if source is None:
            source = self._rows = self._source((1, *self.shape[1:]), ())
        return source

    def _reopen_changed(self) -> None:
        parts = [part if part.is_current() else reopened(part) for part in self._all_parts]
        if any(new is not old for new, old in zip(parts, self._all_parts, strict=True)):
            if self._checks_join:
                check_agreement(member._replace(glob=None) for member in members_of(parts))
            self._adopt(parts)

    def _refresh(self) -> None:
        for store in {part.store for part in self._all_parts if part.store}:
            store.refresh()
        self._reopen_changed()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_joined": None, "_rows": None, "_singles": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._cache is not None and not self._has_own_cache and not self._counters.is_received:
            self._hold_default_cache()


def retrying(read: Callable[[], Result], readers: Sequence[RowReader]) -> Result:
    """Runs `read`. If a file turns out to have changed, it opens that anew and reads again."""
    arrays = [stored for array in readers for stored in array._stored_arrays()]
    for array in arrays:
        if array._unwatched and not all(part.is_current() for part in array._unwatched):
            array._reopen_changed()

    def reopen() -> None:
        for array in arrays:
            array._refresh()

    result = reopening_on_change(read, reopen)
    for array in arrays:
        for part in array._awaiting_index:
            part.after_read()
    return result


def budget_of(arrays: Sequence[RowReader]) -> int:
    """Gives the budget that they can count on, whatever else the process has opened."""
    cached = [array for array in arrays if array._caches_chunks()] or arrays
    budgets = [a._cache.memory for a in cached if a._cache is not None and a._has_own_cache]
    sharing = [array for array in cached if not array._has_own_cache]
    if sharing:
        wanted = default_bytes(sum(need_in_order(array._parts) for array in sharing))
        limits = (a._cache._core.capacity_bytes for a in sharing if a._cache is not None)
        budgets.append(min([wanted, *limits]))
    return min(budgets)


def cache_names(arrays: Sequence[RowReader]) -> frozenset[str]:
    cached = (array for array in arrays if array._caches_chunks())
    return frozenset(array._cache._name for array in cached if array._cache is not None)
