"""Arrays that are made of others, with nothing read: `Array.view`, `stack`, and joins of those."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.contract.indices import in_range
from fastloader.contract.pickles import storable
from fastloader.readers.datasets.array import Array
from fastloader.readers.datasets.indexing import view_key
from fastloader.readers.datasets.tiling import Tiling
from fastloader.readers.formats import converted
from fastloader.readers.formats.meaning import Axis, Meaning
from fastloader.readers.formats.part import MAX_AXES, Part, Shape
from fastloader.readers.sampling.tracks import expanded
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.counters import SharedCounters


@storable
class ViewMaker:
    """`array.view`: index it to get an Array."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, str):
            return self._array._with_parts(functools.partial(converted.field_of, name=key))
        return _View([self._array], view_key(key, self._array.shape))


class Derived(Array):
    """It follows its members when their files change."""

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

    def _stored_arrays(self) -> Sequence[Array]:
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
            if stored := tile.array.chunks:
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
        from fastloader.readers.datasets.array_dataset import ArrayDataset

        self._tiling()
        if self._rows_source is None:
            rows = ArrayDataset(self)
            rows._counters, rows._sampling = self._counters, None
            self._rows_source = rows._chunk_user()
        return self._rows_source

    def _totals(self) -> dict[str, int]:
        return self._counters.plus(a._counters for a in self._arrays if self._is_direct)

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


class _Stack(Derived):
    def _arrange(self, members: list[Tiling]) -> Tiling:
        _check_shapes("stack", self._members, first_axis=0)
        return Tiling.stacked(members, self._how)

    @property
    def _label(self) -> str:
        return f"a stack of {self._members[0]._label} and {len(self._members) - 1} more"

    @property
    def ends(self) -> np.ndarray:
        return self._members[0].ends if self._how else np.array([len(self)])


class _Join(Derived):
    def _arrange(self, members: list[Tiling]) -> Tiling:
        _check_shapes("join along axis 0", self._members, first_axis=1)
        return Tiling.joined(members)

    @property
    def _label(self) -> str:
        return f"{self._members[0]._label} and {len(self._members) - 1} more"

    @property
    def ends(self) -> np.ndarray:
        return np.concatenate([np.diff(m.ends, prepend=0) for m in self._members]).cumsum()


def _check_shapes(action: str, members: Sequence[Array], first_axis: int) -> None:
    first = members[0]
    for other in members:
        if other.shape[first_axis:] != first.shape[first_axis:] or other.ndim < first_axis:
            raise ValueError(
                f"Cannot {action}: {first._label} has shape {first.shape}, but {other._label} "
                f"has {other.shape}."
            )


def _differing(action: str, members: Sequence[Array]) -> str:
    other = next(member for member in members if member.dtype != members[0].dtype)
    return (
        f"Cannot {action}: {members[0]._label} is {members[0].dtype}, but {other._label} is "
        f"{other.dtype}."
    )


def join(members: Sequence[Array]) -> Array:
    if len({member.dtype for member in members}) > 1:
        raise ValueError(_differing("join along axis 0", members))
    return _Join(members)


def stacked(arrays: Iterable[Array], axis: int) -> Array:
    members = list(arrays)
    if not members:
        raise ValueError("stack needs at least one array.")
    rank = members[0].ndim + 1
    if not -rank <= operator.index(axis) < rank:
        raise np.exceptions.AxisError(axis, rank)
    if len(dtypes := {member.dtype for member in members}) > 1:
        if any(dtype.kind not in "biuf" or dtype.itemsize > 8 for dtype in dtypes):
            raise TypeError(f"{_differing('stack', members)} Only real numbers are promoted.")
        common = np.result_type(*dtypes)
        promote = functools.partial(converted.cast, dtype=common)
        members = [m if m.dtype == common else m._with_parts(promote) for m in members]
    return _Stack(members, operator.index(axis) % rank)
