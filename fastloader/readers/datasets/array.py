"""Defines the arrays that `fastloader.open` gives, and their views."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.compat.frames import users_stack_level
from fastloader.contract.indices import in_range
from fastloader.contract.pickles import storable
from fastloader.readers.datasets.indexing import Selection, select, view_key
from fastloader.readers.datasets.row_reader import RowReader, budget_of, cache_names, retrying
from fastloader.readers.datasets.tiling import Tiling
from fastloader.readers.formats import converted
from fastloader.readers.formats.meaning import Axis, Meaning
from fastloader.readers.formats.part import MAX_AXES, Part, Shape
from fastloader.readers.sampling.chunking import Chunking, chunking_of
from fastloader.readers.sampling.held_arrays import rows_read_by
from fastloader.readers.sampling.timeline import Timeline
from fastloader.readers.sampling.tracks import expanded
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.counters import SharedCounters
from fastloader.readers.storage.sizes import format_size


class Array(RowReader):
    """Reads a stored array when you index it as you would a NumPy array. `open` makes one.

    It pickles, and any number of threads and workers may read it. If its file is replaced or
    rewritten, the next read gives the new contents.
    """

    _has_warned = False

    @property
    def chunks(self) -> Shape | None:
        """Gives the first file's chunk shape, or None if it is stored in one piece."""
        return self._parts[0].chunks

    @property
    def native(self) -> bool:
        """Is true if C++ reads it. If not, the format's own library gives the same values."""
        return self._obstacle() is None

    @property
    def view(self) -> ViewMaker:
        """`array.view[key]` is `array[key]` as an Array, with nothing read.

        It takes integers, slices, None, `...`, a list on any one axis, or the name of a field.
        """
        return ViewMaker(self)

    @property
    def attrs(self) -> dict[str, Any]:
        """Copies the attributes that its file gives it, or the first of several files."""
        return self._all_parts[0].attributes()

    @property
    def ends(self) -> np.ndarray:
        """Tells where each of the joined arrays ends on axis 0."""
        if not self.shape:
            raise TypeError("An array with no axes has no ends.")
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
        return np.asarray(retrying(lambda: self._index(select(..., self.shape)), [self]), dtype)

    def __repr__(self) -> str:
        return (
            f"<fastloader.Array {self.dtype} {self.shape}, chunks={self.chunks}, "
            f"native={self.native}: {self._label}>"
        )

    def __getitem__(self, key: Any) -> Any:
        if (type(key) is int or isinstance(key, np.integer)) and self.shape and not self._is_direct:
            return retrying(lambda: self._read_row(int(key)), [self])
        return retrying(lambda: self._index(self._select(key)), [self])

    def _select(self, key: Any) -> Selection:
        """Parses an index, and warns once of a read that was probably meant to be a view."""
        selection = select(key, self.shape)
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

    def _tiling(self) -> Tiling:
        return Tiling.of(self)

    def _with_parts(self, change: Callable[[Part], Part], cache: Cache | None = None) -> Array:
        cache = cache or (self._cache if self._has_own_cache else None)
        return Array([*map(change, self._all_parts)], cache)

    def _begin_pass(self) -> None:
        for array in self._stored_arrays():
            for part in array._parts:
                part.begin_pass()
            # The first read of a bad file raises the error, in the place where the user expects it.
            with suppress(OSError, KeyError, ValueError):
                array._refresh()

    def _obstacle(self) -> str | None:
        parts = self._stored_parts()
        return next((f"{part.label}: {part.obstacle}" for part in parts if part.obstacle), None)

    def _chunking(self, is_rough: bool = False) -> Chunking | None:
        return self._chunking_under(len(self), is_rough) if self.shape and len(self) else None

    def _reach(self, length: int) -> int:
        rows, budget_bytes = len(self) if self.shape else 0, budget_of(self._stored_arrays())
        return rows_read_by(length, rows, self._row_bytes, budget_bytes)

    def _chunking_under(self, length: int, is_rough: bool = False) -> Chunking | None:
        stored, reach = self._stored_arrays(), self._reach(length)
        return chunking_of(
            self._tiling().tracks(0, reach),
            Timeline.of_rows(length),
            budget_bytes=budget_of(stored),
            caches=cache_names(stored),
            is_rough=is_rough,
            sample_bytes=self._row_bytes,
            is_foreseen=not reach,
        )

    def _keep_shared_chunks(self, length: int) -> None:
        for array in self._stored_arrays() if self._reach(length) else ():
            if not array._keeps_all:
                array._keeps_all = True
                array._adopt(array._all_parts)

    def _reuse_state(self) -> tuple[object, list[object]]:
        self._begin_pass()
        signature = [(id(part), part.version, part.shape) for part in self._parts]
        return signature, [held for part in self._parts for held in part.held()]


@storable
class ViewMaker:
    """Gives a view when it is indexed. This is what `array.view` is."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, str):
            return self._array._with_parts(functools.partial(converted.field_of, name=key))
        return _View([self._array], view_key(key, self._array.shape))


class Derived(Array):
    """Arranges other arrays without reading them, and follows them when their files change."""

    def __init__(self, members: Sequence[Array], how: Any = None) -> None:
        self._members, self._how = tuple(members), how
        self._arrays = tuple({id(a): a for m in members for a in m._stored_arrays()}.values())
        self._counters = SharedCounters()
        self._arranged: tuple[list[list[Part]], Tiling] | None = None
        self._tiled: _core.TiledArray | None = None
        self._rows_source: _core.BatchSource | None = None
        if len(self.shape) > MAX_AXES:
            raise ValueError(f"This would have {self.ndim} axes, over the limit of {MAX_AXES}.")

    def _arrange(self, members: list[Tiling]) -> Tiling:
        raise NotImplementedError

    def _tiling(self) -> Tiling:
        parts, arranged = [array._parts for array in self._arrays], self._arranged
        if arranged is None or not all(map(operator.is_, parts, arranged[0])):
            if any(member.dtype != self.dtype for member in self._members):
                raise OSError(f"Cannot read {self._label}: the dtype of one of its files changed.")
            arranged = parts, self._arrange([member._tiling() for member in self._members])
            self._arranged, self._tiled, self._rows_source = arranged, None, None
        return arranged[1]

    def _stored_arrays(self) -> Sequence[RowReader]:
        return self._arrays

    def _meaning(self) -> Meaning:
        if not (tiles := self._tiling().tiles):
            return Meaning()
        tile = tiles[0]
        whole, axes = tile.array._meaning(), dict[int, Axis]()
        for number, (stored, runs) in enumerate(zip(tile.axes, tile.runs, strict=True)):
            if (axis := whole.axes.get(stored)) is not None:
                values = axis.values if number and stored else None
                fits = values is not None and len(values) == tile.array.shape[stored]
                axes[number] = axis._replace(values=values[expanded(runs)[1]] if fits else None)  # type: ignore[index]
        return Meaning(whole.facts, axes)

    def _with_parts(self, change: Callable[[Part], Part], cache: Cache | None = None) -> Array:
        return type(self)([m._with_parts(change, cache) for m in self._members], self._how)

    @property
    def shape(self) -> Shape:
        return self._tiling().shape

    @property
    def dtype(self) -> np.dtype:
        return self._members[0].dtype

    @property
    def chunks(self) -> Shape | None:
        for tile in self._tiling().tiles[:1]:
            if stored := tile.array._parts[0].chunks:
                return tuple((*stored, 1)[axis] for axis in tile.axes)
        return None

    @property
    def attrs(self) -> dict[str, Any]:
        return self._members[0].attrs

    @property
    def _is_direct(self) -> bool:  # type: ignore[override]
        return any(array._is_direct for array in self._arrays)

    def _read_row(self, row: int) -> Any:
        row = in_range(row, len(self))
        return self._read_rows(range(row, row + 1), (0,) * (self.ndim - 1), self.shape[1:])[0]

    def _read_rows(self, rows: range | np.ndarray, origin: Shape, shape: Shape) -> np.ndarray:
        tiling = self._tiling()
        picks = [rows if isinstance(rows, range) else np.ascontiguousarray(rows, np.int64)]
        picks += [range(first, first + count) for first, count in zip(origin, shape, strict=True)]
        if self._is_direct:
            selection = [*map(_core.runs_of, picks[: self.ndim])]
            return tiling.read_slowly(selection, self.dtype).reshape(len(rows), *shape)
        tiled = self._tiled = self._tiled or tiling.engine(self.dtype, len(tiling.tiles) > 1)
        values = np.empty((len(rows), *shape), self.dtype)
        tiled.read(picks, values, self._counters.core)
        return values

    def _chunk_user(self) -> Any:
        tiling, counters = self._tiling(), self._counters.core
        if self._is_direct:  # Nothing is cached, so no field needs to hear of its rows.
            return _core.ArraySource([], [len(self)], [1], [], counters)
        if self._rows_source is None:
            engine = tiling.engine(self.dtype, len(tiling.tiles) > len(self._arrays))
            field = _core.SelectionField(engine, 0, _core.Chain(self._row_bytes, []))
            runs = [_core.runs_of(range(extent)) for extent in (1, *self.shape[1:])]
            times = Timeline.of_rows(len(self)).episodes
            places = _core.SamplePlaces(times, (), (1,), [runs], [False], ())
            self._rows_source = _core.SelectionSource([field], places, counters)
        return self._rows_source

    def _totals(self) -> dict[str, int]:
        return self._counters.totals(a._counters for a in self._arrays if self._is_direct)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_arranged": None, "_tiled": None, "_rows_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _reuse_state(self) -> tuple[object, list[object]]:
        return id(self._how), [*self._arrays]


class _View(Derived):
    def _arrange(self, members: list[Tiling]) -> Tiling:
        return members[0].viewed(self._how)

    @property
    def _label(self) -> str:
        return f"a view of {self._members[0]._label.removeprefix('a view of ')}"

    @property
    def ends(self) -> np.ndarray:
        member, rows = self._members[0], (*self._how.entries, slice(None))[0]
        if not isinstance(rows, slice) or self._how.list_first or not member.ndim:
            return np.array([len(self)])
        picked = range(len(member))[rows]
        if picked.step > 0:
            return np.clip(-((picked.start - member.ends) // picked.step), 0, len(picked))
        firsts = np.append(0, member.ends[:-1])[::-1]
        return np.clip((picked.start - firsts) // -picked.step + 1, 0, len(picked))
