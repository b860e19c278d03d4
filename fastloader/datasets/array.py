"""`fastloader.open`, and the arrays that it gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from fastloader import _core
from fastloader.datasets.indexing import Selection, select
from fastloader.datasets.reopening import reopening_on_change
from fastloader.formats.part import Part, Shape, native_order
from fastloader.indices import in_range
from fastloader.readers import Reader
from fastloader.sampling.chunking import Chunking, chunk_row_bytes, chunking_of
from fastloader.storage.cache import DEFAULT_BYTES, Cache, check_cache, default_cache
from fastloader.storage.counters import SharedCounters

Result = TypeVar("Result")

# In order, one row of chunks is in use, one is kept for slower workers, and two are read ahead.
_CHUNK_ROWS_IN_ORDER = 4
_SLAB_BYTES = 64 << 20  # The most that is read at once only to be thinned out.


def open(source: Any, key: str | None = None, *, cache: Cache | None = None) -> Array:
    """Open an array for reading. Nothing but its metadata is read yet.

    Args:
        source: A path or URL of an HDF5, NetCDF-4, MATLAB 7.3, .npy or .npz file or a Zarr store;
            an h5py, zarr, xarray or NumPy array; or a glob or list of these, joined along axis 0.
        key: Which array of the file. It may be left out if there is only one.
        cache: Where decoded chunks are kept. By default, a modest one that the process shares.

    Raises:
        OSError: The file is missing, damaged, or of no known format.
        KeyError: It has no array of that name.
        ValueError: It has several and no key was given, or the files of a list do not agree.
    """
    from fastloader.formats.detect import open_parts

    check_cache(cache)
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string, but got {key!r}.")
    if isinstance(source, Array) and key is None:
        return source if cache is None else Array(source._parts, cache)
    if isinstance(source, list | tuple) and any(isinstance(item, Array) for item in source):
        given = (item._cache for item in source if isinstance(item, Array) and item._has_own_cache)
        cache = cache or next(given, None)
        parts: list[Part] = []
        for item in source:
            parts += item._parts if isinstance(item, Array) else open_parts(item, key, cache)
        return Array(parts, cache)
    return Array(open_parts(source, key, cache), cache)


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


def need_in_order(parts: Sequence[Part]) -> int:
    """The cache that it takes to decode each chunk once when reading in order."""
    sizes = [(chunk_row_bytes(part), part.grid[0]) for part in parts if part.is_cached]
    largest = max((size for size, _ in sizes), default=0)
    total = sum(size * count for size, count in sizes)
    return min(_CHUNK_ROWS_IN_ORDER * largest, total) + (largest and 1 << 16)


class Array(Reader):
    """A read-only array in storage. Index it as you would a NumPy array. Made by `open`.

    It pickles, and any number of threads and workers may read it. If its file is replaced or
    rewritten, the next read gives the new contents.
    """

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
            p for p in filled if p.obstacle or p.format == "memory" or self._is_direct
        ]
        if not self._has_own_cache and any(part.format != "memory" for part in filled):
            self._cache = default_cache(self, need_in_order(self._parts))
        self._awaiting_index = [part for part in filled if not part.is_indexed]
        self._joined: _core.JoinedArray | None = None
        self._rows: _core.ArraySource | None = None
        self._singles: dict[int, Array] = {}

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
        for part in self._awaiting_index:
            part.is_current()  # Notices an index that failed.
        return self._obstacle() is None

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
        return np.asarray(self[...], dtype)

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
        return self._retrying(lambda: self._index(select(key, self.shape)), [self])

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
            values = part.read_box(box) if part.is_direct else self._singles[number][box]
            into[low - start[0] : high - start[0]] = values
            if part.is_direct:  # What its library reads beyond that cannot be seen.
                self._counters.core.add_uncached(values.nbytes, values.nbytes)

    def _engine(self) -> _core.JoinedArray:
        """A new object whenever the parts have changed."""
        joined = self._joined
        if joined is None:
            maps = [part.chunk_map() for part in self._parts]
            cache = None if self._cache is None else self._cache._core
            joined = self._joined = _core.JoinedArray(maps, cache, self._has_own_cache)
        return joined

    @staticmethod
    def _retrying(read: Callable[[], Result], arrays: Sequence[Array]) -> Result:
        """Run `read`, again if a file turns out to have changed, after opening that anew."""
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
        parts = [part if part.is_current() else part.reopen() for part in self._all_parts]
        if any(new is not old for new, old in zip(parts, self._all_parts, strict=True)):
            self._adopt(parts)

    def _refresh(self) -> None:
        for store in {part.store for part in self._all_parts if part.store}:
            store.refresh()
        self._reopen_changed()

    def _begin_pass(self) -> None:
        for part in self._parts:
            part.begin_pass()
        # The first read of a bad file raises the error, in the place where the user expects it.
        with suppress(OSError, KeyError, ValueError):
            self._refresh()

    def _obstacle(self) -> str | None:
        return next((f"{p.label}: {p.obstacle}" for p in self._parts if p.obstacle), None)

    def _chunking(self) -> Chunking | None:
        if not self.shape:
            return None
        return chunking_of(
            [self._parts],
            window=1,
            stride=1,
            samples_per_step=1,
            budget_bytes=budget_of([self]),
            cache=self._cache,
            sample_bytes=math.prod(self.shape[1:]) * self.dtype.itemsize,
        )

    def _chunk_user(self) -> _core.ArraySource:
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
            self._cache = default_cache(self, need_in_order(self._parts))

    def _reuse_state(self) -> tuple[object, list[object]]:
        self._begin_pass()
        signature = [(id(part), part.version, part.shape) for part in self._parts]
        return signature, [held for part in self._parts for held in part.held()]


def budget_of(arrays: Sequence[Array]) -> int:
    """The budget that these arrays can count on, whatever else the process has opened."""
    cached = [a for a in arrays if any(part.is_cached for part in a._parts)] or arrays
    budgets = [a._cache.memory for a in cached if a._cache is not None and a._has_own_cache]
    sharing = [array for array in cached if not array._has_own_cache]
    if sharing:
        wanted = max(DEFAULT_BYTES, sum(need_in_order(array._parts) for array in sharing))
        budgets.append(min([wanted, *(a._cache.memory for a in sharing if a._cache is not None)]))
    return min(budgets)
