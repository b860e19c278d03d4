"""The arrays that `fastloader.open` gives."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fastloader import _core
from fastloader.compat.frames import users_stack_level
from fastloader.contract.indices import in_range
from fastloader.contract.reader import Reader
from fastloader.readers.datasets.agreement import check_agreement, members_of
from fastloader.readers.datasets.budgets import budget_of, cache_names
from fastloader.readers.datasets.indexing import Selection, select
from fastloader.readers.datasets.reopening import reopening_on_change
from fastloader.readers.datasets.tiling import Tiling
from fastloader.readers.formats.converted import reopened
from fastloader.readers.formats.meaning import Meaning
from fastloader.readers.formats.part import Part, Shape, native_order
from fastloader.readers.sampling.chunking import Chunking, chunking_of, need_in_any_order
from fastloader.readers.sampling.held_arrays import rows_read_by
from fastloader.readers.sampling.timeline import Timeline
from fastloader.readers.sampling.tracks import Runs
from fastloader.readers.storage.cache import Cache, default_cache, the_default
from fastloader.readers.storage.counters import SharedCounters
from fastloader.readers.storage.sizes import format_size

if TYPE_CHECKING:
    from fastloader.readers.datasets.views import ViewMaker

Result = TypeVar("Result")

_SLAB_BYTES = 64 << 20  # The most that is read at once only to be thinned out.


def check_joinable(parts: Sequence[Part]) -> None:
    first = parts[0]
    for part in parts[1:]:
        if not part.shape or not first.shape:
            raise ValueError(f"Cannot join {first.label} and {part.label}: one has no axis.")
        if (part.shape[1:], native_order(part.dtype)) != (
            first.shape[1:],
            native_order(first.dtype),
        ):
            raise ValueError(
                f"Cannot join along axis 0: {first.label} is {first.dtype.name} {first.shape}, "
                f"but {part.label} is {part.dtype.name} {part.shape}."
            )


class Array(Reader):
    """A read-only array in storage. Index it as you would a NumPy array. Made by `open`.

    It pickles, and any number of threads and workers may read it. If its file is replaced or
    rewritten, the next read gives the new contents.
    """

    _has_warned = False
    _checks_join = False  # Again, when one of its files has changed.
    _keeps_all = False  # Even chunks that one read uses up: a sampler has found that reads overlap.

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
        self._singles: dict[int, Array] = {}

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
        """In this machine's byte order, whatever the file's."""
        return self._dtype

    @property
    def chunks(self) -> Shape | None:
        """The shape of a chunk (of the first file), or None if the array is stored in one piece."""
        return self._parts[0].chunks

    @property
    def native(self) -> bool:
        """Whether C++ reads it. If not, the format's own library does, with the same values."""
        for array in self._stored_arrays():
            for part in array._awaiting_index:
                part.is_current()  # Notices an index that failed.
        return self._obstacle() is None

    @property
    def view(self) -> ViewMaker:
        """`array.view[key]` is `array[key]` as an Array, with nothing read.

        It takes integers, slices, None, `...`, a list on any one axis, or the name of a field.
        """
        from fastloader.readers.datasets.views import ViewMaker

        return ViewMaker(self)

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes that its file gives it. Of the first, if several are joined."""
        return self._all_parts[0].attributes()

    @property
    def ends(self) -> np.ndarray:
        """Where each of the joined arrays ends on axis 0."""
        len(self)  # Refuses an array with no axes.
        parts = self._all_parts
        is_last = [not part.stored.continues_last for part in parts[1:]] + [True]
        return np.cumsum([part.shape[0] for part in parts])[is_last]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("An Array is in storage, so it cannot be used without a copy.")
        return np.asarray(
            self._retrying(lambda: self._index(select(..., self.shape)), [self]), dtype
        )

    def __repr__(self) -> str:
        return (
            f"<fastloader.Array {self.dtype} {self.shape}, chunks={self.chunks}, "
            f"native={self.native}: {self._label}>"
        )

    @property
    def _label(self) -> str:
        more = len(self._parts) - 1
        return self._parts[0].label + (f" and {more} more" if more else "")

    def __getitem__(self, key: Any) -> Any:
        if (type(key) is int or isinstance(key, np.integer)) and self.shape and not self._is_direct:
            return self._retrying(lambda: self._read_row(int(key)), [self])
        return self._retrying(lambda: self._index(self._watched(select(key, self.shape))), [self])

    def _watched(self, selection: Selection) -> Selection:
        """Warns once of a read that was probably meant to be a view."""
        if self._has_warned or len(selection.rows) < 2:
            return selection
        size_bytes = len(selection.rows) * math.prod(selection.shape) * self.dtype.itemsize
        budgets = [budget_of([array]) for array in self._stored_arrays() if array._cache]
        if budgets and size_bytes > max(budgets):
            self._has_warned = True
            warnings.warn(
                f"This index reads {format_size(size_bytes)} of {self._label} into memory, which "
                f"is more than its cache of {format_size(max(budgets))}. array.view[...] takes the "
                "same index and reads nothing yet. To read it all, use np.asarray on that.",
                stacklevel=users_stack_level(),
            )
        return selection

    def _read_row(self, row: int) -> Any:
        """What a user's own dataset asks for each sample, so it keeps its reader."""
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

    def _read_runs(self, selection: Sequence[Runs]) -> np.ndarray:
        """For arrays with a part that the engine cannot serve."""
        return self._tiling().read_slowly(selection, self.dtype)

    def _read_outer(self, positions: Sequence[np.ndarray]) -> np.ndarray:
        """Each combination of the positions on each axis."""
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
        """For arrays with a part that the engine cannot serve."""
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
                single = Array([part], self._cache if self._has_own_cache else None)
                single._counters, self._singles[number] = self._counters, single
            values = (
                part.read_box(box)
                if part.is_direct
                else self._singles[number]._index(select(box, part.shape))
            )
            into[low - start[0] : high - start[0]] = values
            if part.is_direct:  # What its library reads beyond that cannot be seen.
                self._counters.core.add_uncached(values.nbytes, values.nbytes)

    def _stored_arrays(self) -> Sequence[Array]:
        """Those that have the files. Views and stacks have none of their own."""
        return (self,)

    def _meaning(self) -> Meaning:
        """Of its first file. The others were compared with that when they were joined."""
        return self._parts[0].meaning()

    def _tiling(self) -> Tiling:
        return Tiling.of(self)

    def _with_parts(self, change: Callable[[Part], Part], cache: Cache | None = None) -> Array:
        cache = cache or (self._cache if self._has_own_cache else None)
        return Array([*map(change, self._all_parts)], cache)

    def _engine(self) -> _core.JoinedArray:
        """A new object whenever the parts have changed."""
        joined = self._joined
        if joined is None:
            maps = [part.chunk_map() for part in self._parts]
            cache = None if self._cache is None else self._cache._core
            joined = self._joined = _core.JoinedArray(
                maps, cache, self._has_own_cache or self._keeps_all
            )
        return joined

    @staticmethod
    def _retrying(read: Callable[[], Result], arrays: Sequence[Array]) -> Result:
        """Run `read`, again if a file turns out to have changed, after opening that anew."""
        arrays = [stored for array in arrays for stored in array._stored_arrays()]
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

    def _begin_pass(self) -> None:
        for array in self._stored_arrays():
            for part in array._parts:
                part.begin_pass()
            # The first read of a bad file raises the error, in the place where the user expects it.
            with suppress(OSError, KeyError, ValueError):
                array._refresh()

    def _obstacle(self) -> str | None:
        parts = (part for array in self._stored_arrays() for part in array._parts)
        return next((f"{part.label}: {part.obstacle}" for part in parts if part.obstacle), None)

    def _chunking(self, is_rough: bool = False) -> Chunking | None:
        found = bool(self.shape) and self._chunking_under(len(self), is_rough)
        return found if isinstance(found, Chunking) else None

    def _chunking_under(self, length: int, is_rough: bool = False) -> Chunking | bool:
        stored, row_bytes = self._stored_arrays(), math.prod(self.shape[1:]) * self.dtype.itemsize
        budget_bytes = budget_of(stored)
        reach = rows_read_by(length, len(self), row_bytes, budget_bytes) if self.shape else None
        if reach is None:
            return False
        for array in stored:
            if reach and not array._keeps_all:
                array._keeps_all = True
                array._adopt(array._all_parts)
        chunking = chunking_of(
            self._tiling().tracks(0, reach),
            Timeline.within(np.array([length]), 0, 0),
            budget_bytes=budget_bytes,
            caches=cache_names(stored),
            is_rough=is_rough,
            sample_bytes=row_bytes,
        )
        return chunking._replace(is_foreseen=not reach) if chunking else True

    def _chunk_user(self) -> Any:
        source = self._rows
        if source is None:
            source = self._rows = self._source((1, *self.shape[1:]), ())
        return source

    def _totals(self) -> dict[str, int]:
        return self._counters.totals()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_joined": None, "_rows": None, "_singles": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._cache is not None and not self._has_own_cache and not self._counters.is_received:
            self._hold_default_cache()

    def _reuse_state(self) -> tuple[object, list[object]]:
        self._begin_pass()
        signature = [(id(part), part.version, part.shape) for part in self._parts]
        return signature, [held for part in self._parts for held in part.held()]
