"""Which samples of a dataset share a chunk, also through Subset and ConcatDataset."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.sampling.chunking import chunkings_of
from fastloader.wrappers import Nest, unwrap

# Data without chunks is cut into this many runs at most, to bound the sampler's memory.
_MAX_PLAIN_RUNS = 1 << 18


@dataclass(frozen=True)
class ChunkGroups:
    """A dataset's samples by chunk: chunk c has `order[edges[c] : edges[c + 1]]`."""

    edges: np.ndarray
    order: np.ndarray | None  # None: the samples are grouped as they stand.
    chunks_in_budget: int | None  # None: no limit.

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(
            b"" if self.order is None else self.order.data, zlib.crc32(self.edges.data)
        )

    def samples(self, chunks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        positions = self.edges[chunks] + offsets
        return positions if self.order is None else self.order[positions]


def group_by_chunk(dataset: Any) -> ChunkGroups:
    numbering = _Numbering()
    starts, chunks = numbering.runs(unwrap(dataset))
    size = len(dataset)
    held = min(numbering.chunks_in_budget, default=None)
    edges = np.append(starts, size)
    if len(np.unique(chunks)) == len(chunks):
        return ChunkGroups(edges, None, held)
    chunk_of_sample = np.repeat(chunks, np.diff(edges))
    order = np.argsort(chunk_of_sample, kind="stable")
    return ChunkGroups(np.append(_run_starts(chunk_of_sample[order]), size), order, held)


def _run_starts(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(labels, prepend=-1))


class _Numbering:
    """Numbers the chunks of all the datasets in a nest, each dataset once."""

    def __init__(self) -> None:
        self.chunks_in_budget: list[int] = []
        self._leaves: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._chunk_count = 0

    def runs(self, nest: Nest) -> tuple[np.ndarray, np.ndarray]:
        """The first sample and the chunk of each run of neighbours in one chunk."""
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
        size, chunkings = len(dataset), chunkings_of(dataset).values()
        if chunkings:
            largest = max(chunkings, key=lambda chunking: chunking.chunk_bytes)
            if group_bytes := sum(c.chunk_bytes for c in chunkings if c.is_decoded):
                self.chunks_in_budget.append(largest.budget_bytes // group_bytes)
            starts = np.asarray(largest.starts, np.int64)
            starts = np.unique(starts[starts < size])
        else:
            starts = np.arange(0, size, math.ceil(size / _MAX_PLAIN_RUNS))
        chunks = np.arange(len(starts)) + self._chunk_count
        self._chunk_count += len(starts)
        return starts, chunks
