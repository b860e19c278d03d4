"""Tells which elements of which stored arrays a view or a stack has, and where."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader import _core
from fastloader.contract.indices import in_range
from fastloader.readers.datasets.indexing import ViewKey
from fastloader.readers.datasets.row_reader import RowReader
from fastloader.readers.formats.part import Shape
from fastloader.readers.sampling.tracks import Runs, Track, expanded

_NO_AXIS = -1


def _at(place: int) -> Runs:
    return np.array([[place, 1, 0, 1]], np.int64)


class Tile(NamedTuple):
    """Places some of a stored array in a view, as in csrc/sources/arrays/tiled_array.h."""

    array: RowReader
    fixed: Shape
    axes: Shape
    runs: tuple[Runs, ...]

    def picked(self, picks: Sequence[tuple[int, Runs]], points: dict[int, int]) -> Tile | None:
        """Gives what is left of it, if anything. `picks` has the old axis for each new one."""
        fixed = list(self.fixed)
        for axis, point in points.items():
            found = _core.compose_runs(_core.runs_of(range(point, point + 1)), self.runs[axis])
            if not len(found):
                return None
            if self.axes[axis] != _NO_AXIS:
                fixed[self.axes[axis]] = int(found[0, 2])
        axes, held = (*self.axes, _NO_AXIS), (*self.runs, _at(0))
        runs = tuple(_core.compose_runs(wanted, held[axis]) for axis, wanted in picks)
        if not all(map(len, runs)):
            return None
        return Tile(self.array, tuple(fixed), tuple(axes[axis] for axis, _ in picks), runs)

    def read_into(self, whole: np.ndarray) -> None:
        places, positions = zip(*map(expanded, self.runs), strict=True) if self.runs else ((), ())
        by_axis = [np.array([point]) for point in self.fixed]
        for axis, some in zip(self.axes, positions, strict=True):
            if axis != _NO_AXIS:
                by_axis[axis] = some
        # Stored axes keep their order, but for a list that NumPy puts first.
        order = [axis for axis in self.axes if axis != _NO_AXIS]
        values = np.moveaxis(self.array._read_outer(by_axis), order, range(len(order)))
        shape = [1 if axis == _NO_AXIS else len(by_axis[axis]) for axis in self.axes]
        key: Any = (*np.ix_(*places), ...)
        whole[key] = values.reshape(shape)


class Tiling(NamedTuple):
    shape: Shape
    tiles: list[Tile]

    @classmethod
    def of(cls, array: RowReader) -> Tiling:
        runs = tuple(_core.runs_of(range(length)) for length in array.shape)
        tile = Tile(array, (0,) * max(1, len(array.shape)), tuple(range(len(array.shape))), runs)
        return cls(array.shape, [tile] if all(array.shape) else [])

    @classmethod
    def stacked(cls, members: Sequence[Tiling], axis: int) -> Tiling:
        def inserted(items: tuple[Any, ...], item: Any) -> tuple[Any, ...]:
            return (*items[:axis], item, *items[axis:])

        tiles = [
            tile._replace(axes=inserted(tile.axes, _NO_AXIS), runs=inserted(tile.runs, _at(place)))
            for place, member in enumerate(members)
            for tile in member.tiles
        ]
        return cls(inserted(members[0].shape, len(members)), tiles)

    @classmethod
    def joined(cls, members: Sequence[Tiling]) -> Tiling:
        *firsts, rows = itertools.accumulate((member.shape[0] for member in members), initial=0)
        tiles = [
            tile._replace(runs=(tile.runs[0] + [first, 0, 0, 0], *tile.runs[1:]))
            for first, member in zip(firsts, members, strict=True)
            for tile in member.tiles
        ]
        return cls((rows, *members[0].shape[1:]), tiles)

    def viewed(self, key: ViewKey) -> Tiling:
        picks: list[tuple[int, Runs]] = []
        points: dict[int, int] = {}
        axis = 0
        for entry in (*key.entries, *[slice(None)] * (len(self.shape) - key.rank)):
            if entry is None:
                picks.append((_NO_AXIS, _at(0)))
                continue
            if isinstance(entry, slice):
                picks.append((axis, _core.runs_of(range(self.shape[axis])[entry])))
            elif isinstance(entry, int):
                points[axis] = in_range(entry, self.shape[axis], axis)
            else:
                positions = np.array(in_range(entry, self.shape[axis], axis), np.int64)
                picks.insert(0 if key.list_first else len(picks), (axis, _core.runs_of(positions)))
            axis += 1
        return self._picked(picks, points)

    def _picked(self, picks: Sequence[tuple[int, Runs]], points: dict[int, int]) -> Tiling:
        shape = tuple(int(runs[:, 1].sum()) for _, runs in picks)
        return Tiling(shape, [t for tile in self.tiles if (t := tile.picked(picks, points))])

    def read_slowly(self, selection: Sequence[Runs], dtype: np.dtype) -> np.ndarray:
        shape, tiles = self._picked(list(enumerate(selection)), {})
        values = np.empty(shape, dtype)
        for tile in tiles:
            tile.read_into(values)
        return values

    def engine(self, dtype: np.dtype, overlap: bool) -> _core.TiledArray:
        tiles = [_core.Tile(tile.array._engine(), *tile[1:]) for tile in self.tiles]
        return _core.TiledArray(self.shape, dtype.itemsize, tiles, overlap)

    def tracks(self, earliest: int, latest: int) -> list[Track]:
        return [Track(tile.array._parts, *tile[1:], earliest, latest) for tile in self.tiles]
