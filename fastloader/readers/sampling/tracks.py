"""Tells which chunks of a stored array a stretch of samples needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader.readers.formats.part import Part, Shape

# Each row is a place, a count, a position and a step, as in csrc/sources/arrays/runs.h.
Runs = np.ndarray


def distinct(*some: Any) -> np.ndarray:
    """Replaces `np.unique`, which hashes, and takes seconds for a million sorted numbers."""
    values = np.sort(np.concatenate(some), kind="stable")
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


def expanded(runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    to, count, first, step = np.repeat(runs, runs[:, 1], axis=0).T
    within = np.arange(len(count)) - np.repeat(np.cumsum(runs[:, 1]) - runs[:, 1], runs[:, 1])
    return to + within, first + within * step


class Track(NamedTuple):
    """Tells how the rows of one field run through one stored array. See `datasets.tiling.Tile`."""

    parts: Sequence[Part]
    fixed: Shape
    axes: Shape
    runs: tuple[Runs, ...]
    earliest: int  # A sample takes the rows from here to `latest` after its time.
    latest: int

    @classmethod
    def through_all(cls, parts: Sequence[Part], latest: int) -> Track:
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        runs = tuple(np.array([[0, length, 0, 1]]) for length in shape)
        return cls(parts, (0,) * len(shape), tuple(range(len(shape))), runs, 0, latest)

    @property
    def rows(self) -> range:
        return range(self.runs[0][0, 0], self.runs[0][-1, :2].sum())

    @property
    def is_in_order(self) -> bool:
        _, count, first, step = self.runs[0].T
        moves = np.diff(np.stack([first, first + (count - 1) * step], 1).ravel())
        return bool((moves >= 0).all() or (moves <= 0).all())

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Tells where the nearest rows that it has are stored."""
        runs = self.runs[0]
        nearest = np.maximum(np.searchsorted(runs[:, 0], rows, "right") - 1, 0)
        to, count, first, step = runs[nearest].T
        return first + np.clip(rows - to, 0, count - 1) * step

    def chunks_across(self, part: Part) -> tuple[Shape, ...]:
        """Gives the first and last chunk met, and their count, on each axis but the rows'."""
        found = []
        for axis, extent in enumerate(part.chunk_shape):
            if axis == self.axes[0]:
                continue
            met: Sequence[int] = [self.fixed[axis] // extent]
            if axis in self.axes:
                runs = self.runs[self.axes.index(axis)]
                _, count, first, step = runs[0].tolist()
                if len(runs) == 1 and abs(step) <= extent:
                    low, high = sorted((first, first + (count - 1) * step))
                    met = range(low // extent, high // extent + 1)
                else:
                    met = np.unique(expanded(runs)[1] // extent).tolist()
            found.append((met[0], met[-1], len(met)))
        return tuple(found)


def shares_met(tracks: Sequence[Track]) -> Iterator[tuple[Part, float]]:
    """Yields each part along one array's tracks, and the share of a slab that they meet."""
    axis = tracks[0].axes[0]
    shares: dict[tuple[Shape, Shape], float] = {}
    for number, part in enumerate(tracks[0].parts[:1] if axis else tracks[0].parts):
        form = part.chunk_shape, part.grid[1:]
        if form not in shares:
            met = {track.chunks_across(track.parts[number]) for track in tracks}
            across = math.prod(part.grid) // part.grid[axis]
            shares[form] = min(1, sum(math.prod(n for *_, n in m) for m in met) / across)
        yield part, shares[form]


class Cut:
    """Cuts one stored array into slabs of chunks, along the axis that its tracks follow."""

    def __init__(self, tracks: Sequence[Track]) -> None:
        axis = tracks[0].axes[0]
        bounds, before, through = [], [], []
        first_row, total = 0, 0.0
        for part, share in shares_met(tracks):
            slabs = part.slabs(axis)
            bounds.append(slabs.starts + first_row)
            before.append(slabs.before * share + total)
            through.append(slabs.through * share + total)
            first_row, total = first_row + part.shape[axis], through[-1][-1]
        self._bounds, self._before, self._through = map(np.concatenate, (bounds, before, through))
        self.total_bytes = total
        ways = {(t.runs[0].tobytes(), t.earliest, t.latest): t for t in tracks}
        self.tracks = list(ways.values())

    def slabs_at(self, track: Track, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._bounds, track.positions(rows), "right") - 1

    def edges(self, track: Track) -> np.ndarray:
        to, count, first, step = track.runs[0][0]
        if len(track.runs[0]) > 1:
            rows = expanded(track.runs[0])[0]
            inner = rows[np.diff(self.slabs_at(track, rows), prepend=-1) != 0]
        else:
            distances = self._bounds - first if step > 0 else first + 1 - self._bounds
            places = -(-distances // max(1, abs(step)))
            inner = to + places[(places > 0) & (places < count) & (step != 0)]
        return distinct(inner, [track.rows.start, track.rows.stop])

    def bytes_between(self, first_times: np.ndarray, last_times: np.ndarray) -> np.ndarray:
        apart, high = np.zeros((2, len(first_times)))
        low = np.full(len(first_times), np.inf)
        for track in self.tracks:
            first, last = first_times + track.earliest, last_times + track.latest
            is_met = (last >= track.rows.start) & (first < track.rows.stop)
            ends = self.slabs_at(track, first), self.slabs_at(track, last)
            before = np.where(is_met, self._before[np.minimum(*ends)], np.inf)
            through = np.where(is_met, self._through[np.maximum(*ends)], 0)
            apart += np.maximum(through - before, 0)
            low, high = np.minimum(low, before), np.maximum(high, through)
        return np.minimum(apart, np.maximum(high - low, 0))
