"""Which samples share chunks, for the chunk-aware sampler and the warning about plain shuffles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader.formats.part import Part
from fastloader.readers import Reader


class Chunking(NamedTuple):
    # The first sample of each group of samples that share chunks, and then the number of samples.
    starts: np.ndarray
    chunk_bytes: int  # What the largest group needs in the cache.
    budget_bytes: int
    sample_bytes: int
    is_decoded: bool = True  # If not, a sample costs only its own bytes, in any order.
    cache: object = None  # Equal for all that draw on one budget.


def chunkings_of(dataset: Any) -> dict[Reader, Chunking]:
    """A user's own class is taken to read row i of the arrays of its length for sample i."""
    readers: list[Any] = [dataset]
    if not isinstance(dataset, Reader):
        held = getattr(dataset, "__dict__", {}).values()
        readers = [value for value in held if issubclass(type(value), Reader)]
    found = ((reader, reader._chunking()) for reader in readers)
    return {reader: c for reader, c in found if c is not None and len(reader) == len(dataset)}


def chunk_row_bytes(part: Part) -> int:
    """The decoded size of the chunks that hold one row."""
    return part.chunk_bytes * math.prod(part.grid[1:])


class _Rows(NamedTuple):
    """How one array is cut along axis 0."""

    bounds: np.ndarray
    sizes: np.ndarray  # The bytes before each bound.

    @classmethod
    def of(cls, parts: Sequence[Part]) -> _Rows:
        bounds, sizes, first_row = [], [np.zeros(1)], 0
        for part in parts:
            bounds.append(np.arange(first_row, first_row + part.shape[0], part.chunk_shape[0]))
            sizes.append(np.full(len(bounds[-1]), float(chunk_row_bytes(part))))
            first_row += part.shape[0]
        return cls(np.concatenate([*bounds, [first_row]]), np.concatenate(sizes).cumsum())

    def bytes_between(self, first_rows: np.ndarray, end_rows: np.ndarray) -> np.ndarray:
        first = np.searchsorted(self.bounds, first_rows, "right") - 1
        return self.sizes[np.searchsorted(self.bounds, end_rows)] - self.sizes[first]


def chunking_of(
    arrays: Sequence[Sequence[Part]],
    *,
    window: int,
    stride: int,
    samples_per_step: int,
    budget_bytes: int,
    sample_bytes: int,
    cache: object,
) -> Chunking | None:
    """For samples of `window` rows, one every `stride`, of arrays that are given by their parts."""
    cached = [parts for parts in arrays if any(part.is_cached for part in parts)]
    chunked = cached or [parts for parts in arrays if any(part.chunks for part in parts)]
    length = sum(part.shape[0] for part in arrays[0])
    if not chunked or length < window:
        return None
    is_by_row = all(part.chunk_shape[0] == 1 for parts in chunked for part in parts)
    if is_by_row and samples_per_step == 1 and window <= stride:
        return None  # As below, without a look at each of perhaps millions of chunks.
    lead, *others = sorted(map(_Rows.of, chunked), key=lambda rows: -rows.sizes[-1])
    steps = (length - window) // stride + 1

    def groups(bounds: np.ndarray, cuts: list[_Rows]) -> tuple[np.ndarray, int]:
        starts = np.minimum(-(-bounds // stride), steps)
        starts = starts[np.diff(starts, prepend=-1) > 0]
        first_rows, end_rows = starts[:-1] * stride, (starts[1:] - 1) * stride + window
        return starts, int(np.max(sum(cut.bytes_between(first_rows, end_rows) for cut in cuts)))

    bounds, cuts = lead.bounds, [lead]
    for other in others:
        common = np.intersect1d(bounds, other.bounds, assume_unique=True)
        if len(common) < len(bounds) and other.sizes[-1] <= budget_bytes / 8:
            budget_bytes -= int(other.sizes[-1])  # Labels in a few long chunks simply stay.
            continue
        cuts.append(other)
        # Where the arrays are cut differently, larger groups keep each chunk in one group.
        if groups(common, cuts)[1] <= budget_bytes / 2:
            bounds = common
    starts, chunk_bytes = groups(bounds, cuts)
    if len(starts) > steps * samples_per_step and window <= stride:
        return None  # No two samples share a chunk.
    return Chunking(
        starts * samples_per_step, chunk_bytes, budget_bytes, sample_bytes, bool(cached), cache
    )
