"""Groups a dataset's samples by chunk, also through Subset and ConcatDataset."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastloader.compat.once import once
from fastloader.contract.pickles import storable
from fastloader.contract.reader import Reader
from fastloader.readers.sampling.chunking import Chunking
from fastloader.readers.sampling.held_arrays import chunkings_of
from fastloader.readers.sampling.sharing import Room
from fastloader.readers.sampling.tracks import distinct
from fastloader.survey.wrappers import Nest, unwrap

# Data without chunks is cut into this many runs at most, to bound the sampler's memory.
_MAX_PLAIN_RUNS = 1 << 18


@storable
@dataclass(frozen=True)
class ChunkGroups:
    """Chunk c has the samples `order[edges[c] : edges[c + 1]]`."""

    edges: np.ndarray
    order: np.ndarray | None  # It is None if the samples are grouped as they stand.
    chunks_in_budget: int | None
    unknown: tuple[str, ...] = ()  # The classes in it of whose storage nothing is known.
    widths: tuple[int, ...] = ()  # In each dataset, so many rows of chunks count as one.
    room: Room = Room()  # noqa: RUF009 - it is a tuple

    @once
    def checksum(self) -> int:
        of_edges = zlib.crc32(self.edges.data)
        return of_edges if self.order is None else zlib.crc32(self.order.data, of_edges)

    def samples(self, chunks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        positions = self.edges[chunks] + offsets
        return positions if self.order is None else self.order[positions]


FindChunkings = Callable[[Any], dict[Reader, Chunking] | None]


def group_by_chunk(
    dataset: Any, find: FindChunkings = chunkings_of, widths: Iterable[int] = ()
) -> ChunkGroups:
    """`widths` take the place of those that suit the cache."""
    numbering = _Numbering(find, iter(widths))
    starts, chunks = numbering.runs(unwrap(dataset))
    size = len(dataset)
    held = min(numbering.chunks_in_budget, default=None)
    edges = np.append(starts, size)
    rest = held, tuple(sorted(numbering.unknown)), tuple(numbering.widths), numbering.room
    if len(distinct(chunks)) == len(chunks):
        return ChunkGroups(edges, None, *rest)
    chunk_of_sample = np.repeat(chunks, np.diff(edges))
    order = np.argsort(chunk_of_sample, kind="stable")
    return ChunkGroups(np.append(_run_starts(chunk_of_sample[order]), size), order, *rest)


def _run_starts(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(labels, prepend=-1))


def _room_for(chunkings: list[Chunking], group_bytes: int) -> Room:
    decoded = [chunking for chunking in chunkings if chunking.is_decoded]
    stored_bytes = sum(c.total_bytes for c in decoded)
    # Each of several arrays that a user's class holds has planned as if it were alone.
    together_bytes = min(2 * sum(c.chunk_bytes for c in decoded), stored_bytes)
    budget_bytes = max(together_bytes, *(c.budget_bytes for c in decoded))
    caches = frozenset[str]().union(*(c.caches for c in decoded))
    is_foreseen = all(c.is_foreseen for c in decoded)
    return Room(caches, budget_bytes, group_bytes, stored_bytes, is_foreseen)


class _Numbering:
    """Numbers the chunks of all the datasets in a nest, each dataset once."""

    def __init__(self, find: FindChunkings, given_widths: Iterator[int]) -> None:
        self._find, self._given_widths = find, given_widths
        self.widths: list[int] = []
        self.unknown: set[str] = set()
        self.chunks_in_budget: list[int] = []
        self.room = Room()
        self._leaves: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._chunk_count = 0

    def runs(self, nest: Nest) -> tuple[np.ndarray, np.ndarray]:
        """Gives the first sample and the chunk of each run of neighbours in one chunk."""
        if len(nest.dataset) == 0:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        if nest.firsts is not None:
            starts, chunks = zip(*map(self.runs, nest.members), strict=True)
            return np.concatenate(list(map(np.add, starts, nest.firsts))), np.concatenate(chunks)
        if nest.members:
            return self._subset_runs(nest.members[0], nest.chosen)
        if id(nest.dataset) not in self._leaves:
            self._leaves[id(nest.dataset)] = self._leaf_runs(nest.dataset)
        return self._leaves[id(nest.dataset)]

    def _subset_runs(self, inner: Nest, wanted: Any) -> tuple[np.ndarray, np.ndarray]:
        (starts, chunks), size = self.runs(inner), len(inner.dataset)
        if isinstance(wanted, range) and wanted.step > 0 and wanted[0] >= 0 and wanted[-1] < size:
            firsts = np.clip(-((wanted.start - starts) // wanted.step), 0, len(wanted))
            used = np.diff(firsts, append=len(wanted)) > 0
            return firsts[used], chunks[used]
        indices = np.asarray(wanted, dtype=np.int64)
        outside = indices[(indices < -size) | (indices >= size)]
        if len(outside):
            raise IndexError(f"A Subset holds index {outside[0]} of a dataset of {size:,} samples.")
        labels = chunks[np.searchsorted(starts, indices % size, side="right") - 1]
        firsts = _run_starts(labels)
        return firsts, labels[firsts]

    def _leaf_runs(self, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
        size, found, labels = len(dataset), self._find(dataset), None
        if found is None and size > 1:
            self.unknown.add(type(dataset).__name__)
        if chunkings := list((found or {}).values()):
            largest = max(chunkings, key=lambda chunking: chunking.chunk_bytes)
            self.widths.append(width := next(self._given_widths, largest.width))
            starts, labels = np.asarray(largest.starts, np.int64), largest.labels
            starts = distinct(starts[starts < size])[:: width if labels is None else 1]
            # Each array's runs are of its own length, so the others have widths of their own.
            sizes = [
                c.group_bytes(width if c is largest else c.width) for c in chunkings if c.is_decoded
            ]
            if sum(sizes):
                self.chunks_in_budget.append(largest.budget_bytes // sum(sizes))
                self.room = self.room.plus(_room_for(chunkings, sum(sizes)))
        else:
            starts = np.arange(0, size, math.ceil(size / _MAX_PLAIN_RUNS))
        chunks = (np.arange(len(starts)) if labels is None else labels) + self._chunk_count
        self._chunk_count += len(starts)
        return starts, chunks
