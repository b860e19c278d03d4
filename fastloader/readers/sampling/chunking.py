"""Tells which samples share chunks, for the sampler and the warning about plain shuffles."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fastloader.readers.formats.part import Part
from fastloader.readers.sampling.timeline import Timeline
from fastloader.readers.sampling.tracks import Cut, Track, distinct, shares_met

# In order, one row of chunks is in use, one is kept for slower workers, and two are read ahead.
_CHUNK_ROWS_IN_ORDER = 4
# Samples at the edge of a group need chunks of the next too. Groups grow until that costs this.
_DECODED_PER_STORED = 1.15
# A rough chunking is exact up to this many rows of chunks.
_ROUGH_FROM_SLABS = 1 << 12


class Chunking(NamedTuple):
    # It has the first sample of each run that shares chunks, and then the count of samples.
    starts: np.ndarray
    chunk_bytes: int  # The largest run needs this much of the cache.
    budget_bytes: int
    sample_bytes: int
    is_decoded: bool = True  # If not, a sample costs only its own bytes, in any order.
    caches: frozenset[str] = frozenset()
    is_foreseen: bool = True  # If true, its reader knows which chunks an index will need.
    labels: np.ndarray | None = None  # The group of each run, if they are not one each.
    width: int = 1  # So many neighbouring runs make one group.
    merged_bytes: int = 0  # The largest group needs this, if it has several runs.
    stored_bytes: int = 0  # It counts each chunk once, if groups may share some.
    is_rough: bool = False  # Then `starts` has only its ends, and the sizes are estimates.

    def group_bytes(self, width: int) -> int:
        """Estimates what the largest group needs. A checkpoint may ask for another width."""
        return self.merged_bytes if width == self.width > 1 else self.chunk_bytes * width

    @property
    def total_bytes(self) -> int:
        return self.stored_bytes or self.chunk_bytes * self.group_count

    @property
    def group_count(self) -> int:
        if self.is_rough:
            return max(1, self.stored_bytes // self.chunk_bytes)
        return len(self.starts) - 1 if self.labels is None else int(self.labels.max()) + 1


def chunk_row_bytes(part: Part) -> int:
    return part.chunk_bytes * math.prod(part.grid[1:])


def need_in_order(parts: Sequence[Part]) -> int:
    """Gives the cache that it takes to decode each chunk once when reading in order."""
    sizes = [(chunk_row_bytes(part), part.grid[0]) for part in parts if part.is_cached]
    largest = max((size for size, _ in sizes), default=0)
    total = sum(size * count for size, count in sizes)
    return min(_CHUNK_ROWS_IN_ORDER * largest, total) + (largest and 1 << 16)


def need_in_any_order(parts: Sequence[Part]) -> int:
    """Gives room for all of an array in very few chunks, such as an .npz member."""
    chunks = sum(math.prod(part.grid) for part in parts if part.is_cached)
    return need_in_order(parts) if chunks <= _CHUNK_ROWS_IN_ORDER else 0


def _by_array(tracks: Sequence[Track]) -> list[list[Track]]:
    by_array: dict[Hashable, list[Track]] = defaultdict(list)
    for track in tracks:
        stored = (part.stored for part in track.parts)
        names = tuple((part.label, part.version) if part.store else id(part) for part in stored)
        by_array[names, track.axes[0]].append(track)
    return list(by_array.values())


def _rough_sizes(tracks: Sequence[Track]) -> tuple[int, int]:
    """Estimates the bytes that a run of samples needs, and all, without a look at any chunk."""
    run_bytes = stored_bytes = 0.0
    rows = max(track.rows.stop for track in tracks)
    for some in _by_array(tracks):
        axis, reach = some[0].axes[0], max(t.latest for t in some) - min(t.earliest for t in some)
        sizes = []
        for part, share in shares_met(some):
            stored_bytes += (met_bytes := part.chunk_bytes * math.prod(part.grid) * share)
            slabs = min(1 - -reach // part.chunk_shape[axis], part.grid[axis])
            sizes.append(met_bytes / part.grid[axis] * slabs)
        # Arrays that are joined end to end are not all needed at once.
        run_bytes += max(sizes) * min(1, sum(len(track.rows) for track in some) / rows)
    return max(1, int(run_bytes)), int(stored_bytes)


def _leading_edges(cuts: Sequence[Cut]) -> np.ndarray:
    """Gives each stretch of rows the chunk edges of the largest array that is read there."""
    taken: list[range] = []
    edges = []
    for cut in cuts:
        for track in cut.tracks:
            rows = track.rows
            if all(rows.stop <= other.start or other.stop <= rows.start for other in taken):
                taken.append(rows)
                edges.append(cut.edges(track))
    return distinct(*edges)


class _Groups:
    def __init__(self, timeline: Timeline, earliest: int) -> None:
        self._timeline, self._earliest = timeline, earliest

    def starts(self, edges: np.ndarray) -> np.ndarray:
        found = self._timeline.first_samples(edges - self._earliest)
        return distinct(found, [0, self._timeline.count])

    def sizes(self, starts: np.ndarray, cuts: Sequence[Cut]) -> np.ndarray:
        times = self._timeline.times(starts[:-1]), self._timeline.times(starts[1:] - 1)
        return np.asarray(sum(cut.bytes_between(*times) for cut in cuts))

    def merging(
        self, starts: np.ndarray, cuts: Sequence[Cut], budget_bytes: int
    ) -> tuple[int, int]:
        """Merges runs as far as two groups fit in the cache. Gives their count and bytes."""
        total_bytes = self.sizes(starts[[0, -1]], cuts)[0]
        best, sizes, width = (1, 0), self.sizes(starts, cuts), 1
        while total_bytes > budget_bytes and sizes.sum() > _DECODED_PER_STORED * total_bytes:
            width += 1 + width // 8
            sizes = self.sizes(np.append(starts[:-1:width], starts[-1]), cuts)
            if sizes.max() > budget_bytes / 2:
                break
            best = width, int(sizes.max())
        return best


def chunking_of(
    tracks: Sequence[Track],
    timeline: Timeline,
    *,
    samples_per_time: int = 1,
    budget_bytes: int,
    sample_bytes: int,
    caches: frozenset[str],
    is_rough: bool,
    is_foreseen: bool,
) -> Chunking | None:
    """Gives None if no two samples share a chunk. A rough one is quick for any number."""
    tracks = [track for track in tracks if track.axes and track.axes[0] >= 0]
    cached = [track for track in tracks if any(part.is_cached for part in track.parts)]
    tracks = cached or [track for track in tracks if any(part.chunks for part in track.parts)]
    if not tracks or not timeline.count:
        return None
    earliest = min(track.earliest for track in tracks)
    are_apart = max(track.latest for track in tracks) - earliest < timeline.stride
    if len({tuple(track.runs[0][0]) for track in tracks}) > 1:
        are_apart = False  # a.view[:-6] and a.view[6:] overlap, for example.
    along = [(part, track.axes[0]) for track in tracks for part in track.parts]
    is_rough = is_rough and sum(part.grid[axis] for part, axis in along) > _ROUGH_FROM_SLABS
    most_rows = timeline.stride if is_rough else 1
    are_short = all(part.chunk_shape[axis] <= most_rows for part, axis in along)
    if are_short and samples_per_time == 1 and are_apart:
        return None  # The test below would say so too, after a look at each chunk.
    ends = np.array([0, timeline.count * samples_per_time])
    plain = Chunking(ends, 0, budget_bytes, sample_bytes, bool(cached), caches, is_foreseen)
    if is_rough and all(part.stored.has_even_slabs for part, _ in along):
        run_bytes, stored_bytes = _rough_sizes(tracks)
        return plain._replace(chunk_bytes=run_bytes, stored_bytes=stored_bytes, is_rough=True)
    groups = _Groups(timeline, earliest)
    lead, *others = sorted(map(Cut, _by_array(tracks)), key=lambda cut: -cut.total_bytes)
    edges, cuts = _leading_edges([lead, *others]), [lead]
    for other in others:
        track = other.tracks[0]
        common = edges
        if track.rows == range(edges[0], edges[-1]):
            common = np.intersect1d(edges, other.edges(track), assume_unique=True)
        if len(common) < len(edges) and other.total_bytes <= budget_bytes / 8:
            budget_bytes -= int(other.total_bytes)  # Labels in a few long chunks simply stay.
            continue
        cuts.append(other)
        # Where the arrays are cut differently, larger groups keep each chunk in one group.
        if len(common) < len(edges) and (
            groups.sizes(groups.starts(common), cuts).max() <= budget_bytes / 2
        ):
            edges = common

    starts = groups.starts(edges)
    if len(starts) > timeline.count * samples_per_time and are_apart and lead.tracks[0].is_in_order:
        return None
    chunking = plain._replace(
        starts=starts * samples_per_time,
        chunk_bytes=int(groups.sizes(starts, cuts).max()),
        budget_bytes=budget_bytes,
        stored_bytes=int(sum(cut.total_bytes for cut in cuts)),
    )
    if not all(track.is_in_order for cut in cuts for track in cut.tracks):
        times = timeline.times(starts[:-1])
        labels = np.unique(lead.slabs_at(lead.tracks[0], times), return_inverse=True)[1]
        chunk_bytes = int(np.max(sum(cut.bytes_between(times, times) for cut in cuts)))
        return chunking._replace(labels=labels, chunk_bytes=chunk_bytes)
    width, merged_bytes = groups.merging(starts, cuts, budget_bytes) if cached else (1, 0)
    return chunking._replace(width=width, merged_bytes=merged_bytes)
