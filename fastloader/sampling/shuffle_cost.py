"""What a true shuffle costs when samples share chunks."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch.utils import data

from fastloader.compat.frames import users_stack_level
from fastloader.readers import Reader
from fastloader.storage.sizes import format_size

WASTEFUL = 4  # Bytes decoded for each one delivered.
_SHUFFLES = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class ShuffleCost(NamedTuple):
    """Of one batch, on average, once the cache is full."""

    chunks: float  # That it touches.
    decoded_bytes: float
    amplification: float


def shuffle_cost(
    *, chunks: int, chunk_bytes: int, budget_bytes: int, sample_bytes: int, batch_size: int
) -> ShuffleCost:
    # A batch decodes a chunk once, however many of its samples are in it.
    touched = chunks * (1 - (1 - 1 / chunks) ** batch_size) if chunks < 1 << 30 else batch_size
    miss_rate = max(0, 1 - budget_bytes // max(1, chunk_bytes) / chunks)
    decoded_bytes = touched * miss_rate * chunk_bytes
    amplification = max(1, decoded_bytes / max(1, batch_size * sample_bytes))
    return ShuffleCost(touched, decoded_bytes, amplification)


_judged: weakref.WeakSet[Reader] = weakref.WeakSet()


def warn_if_costly(readers: Iterable[Reader], sampler: object) -> None:
    """Each reader is judged at its first shuffle only."""
    batch_size = 1
    # A subclass need not have BatchSampler's attributes.
    while isinstance(sampler, data.BatchSampler) and hasattr(sampler, "sampler"):
        sampler, batch_size = sampler.sampler, getattr(sampler, "batch_size", None) or 1
    is_sharded_shuffle = type(sampler) is data.DistributedSampler and sampler.shuffle
    if not (isinstance(sampler, _SHUFFLES) or is_sharded_shuffle):
        return
    unjudged = [reader for reader in readers if reader not in _judged]
    _judged.update(unjudged)
    chunkings = [c for reader in unjudged if (c := reader._chunking()) and c.is_decoded]
    if not chunkings:
        return
    # Concatenated datasets may each fit in the cache that they share, and not all together.
    costliest = max(chunkings, key=lambda c: c.chunk_bytes / max(1, c.sample_bytes))
    total_bytes = sum(c.chunk_bytes * (len(c.starts) - 1) for c in chunkings)
    budget_bytes = sum({c.cache: c.budget_bytes for c in chunkings}.values())
    cost = shuffle_cost(
        chunks=max(1, total_bytes // max(1, costliest.chunk_bytes)),
        chunk_bytes=costliest.chunk_bytes,
        budget_bytes=budget_bytes,
        sample_bytes=costliest.sample_bytes,
        batch_size=batch_size,
    )
    if cost.amplification >= WASTEFUL:
        warnings.warn(
            f"This shuffle will read about {cost.amplification:,.0f} times the bytes that it "
            f"delivers: a sample of {format_size(costliest.sample_bytes)} costs "
            f"{format_size(costliest.chunk_bytes)} of chunks, and the data does not fit in the "
            f"cache of {format_size(budget_bytes)}. In place of shuffle=True, pass "
            "sampler=fastloader.ChunkShuffleSampler(dataset), which reads each chunk once. "
            "Or open the data with a larger fastloader.Cache.",
            stacklevel=users_stack_level(),
        )
