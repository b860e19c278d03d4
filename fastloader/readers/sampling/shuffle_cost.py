"""Estimates what a true shuffle costs when samples share chunks."""

import warnings
import weakref
from collections.abc import Iterable, Sized
from typing import Any, NamedTuple

from torch.utils import data

from fastloader.compat.frames import users_stack_level
from fastloader.contract.reader import Reader
from fastloader.readers.sampling.chunking import Chunking
from fastloader.readers.sampling.held_arrays import (
    held_readers,
    library_arrays,
    with_largest_sample,
)
from fastloader.readers.storage.cache import DEFAULT_NAME, cache_named, default_bytes
from fastloader.readers.storage.sizes import format_size
from fastloader.stats.recorder import Recorder
from fastloader.survey.holdings import Survey

WASTEFUL = 4  # It counts the bytes decoded for each one delivered.
_SHUFFLES = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_CHECKED_DATASETS = 64
_LARGER_CACHE = "Or open the data with a larger fastloader.Cache."
_LARGER_DEFAULT = "Or enlarge the cache, as with FASTLOADER_CACHE=8GiB in the environment."


class ShuffleCost(NamedTuple):
    """These are the averages for one batch, once the cache is full."""

    chunks: float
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


class CostlyReads(NamedTuple):
    """A worker sends this to say what a shortcut's reads have cost since the cache was full."""

    amplification: float
    budget_bytes: int
    stored_bytes: int

    def deliver(self, recorder: Recorder) -> None:
        recorder.costly_reads = self
        if recorder.may_warn_of_shuffle and self.amplification >= WASTEFUL:
            recorder.may_warn_of_shuffle = False
            _warn(self.amplification, "", self.budget_bytes, _LARGER_DEFAULT)


def shuffled_batch_size(sampler: object) -> int | None:
    batch_size = 1
    # A subclass need not have BatchSampler's attributes.
    while isinstance(sampler, data.BatchSampler) and hasattr(sampler, "sampler"):
        sampler, batch_size = sampler.sampler, getattr(sampler, "batch_size", None) or 1
    is_sharded_shuffle = type(sampler) is data.DistributedSampler and sampler.shuffle
    return batch_size if isinstance(sampler, _SHUFFLES) or is_sharded_shuffle else None


_checked: weakref.WeakSet[Reader] = weakref.WeakSet()


def warn_if_costly(survey: Survey, sampler: object) -> None:
    """Checks each reader at its first shuffle only."""
    if batch_size := shuffled_batch_size(sampler):
        if not (unchecked := [reader for reader in survey.readers if reader not in _checked]):
            return
        _checked.update(unchecked)
        sized = (leaf for leaf in survey.leaves if isinstance(leaf, Sized))
        lengths = {id(held): len(leaf) for leaf in sized for held in held_readers(leaf)}
        chunkings = [_as_sampled(reader, lengths.get(id(reader))) for reader in unchecked]
        _warn_if_wasteful(chunkings, batch_size, _LARGER_CACHE)


def _as_sampled(reader: Any, length: int | None) -> Chunking | None:
    """`length` is that of the user's class that holds it, whose samples may be several rows."""
    chunking = reader._chunking(is_rough=True)
    return with_largest_sample(chunking, length, len(reader)) if chunking and length else chunking


def watch_library_arrays(survey: Survey, sampler: object, recorder: Recorder) -> None:
    """Judges those that it holds by themselves. Workers report what any others turn out to cost."""
    if batch_size := shuffled_batch_size(sampler):
        chunkings = [
            array.as_sampled(len(leaf))
            for leaf in survey.leaves[:_CHECKED_DATASETS]
            for array in library_arrays(leaf, depth=0)
        ]
        recorder.may_warn_of_shuffle = not _warn_if_wasteful(chunkings, batch_size, _LARGER_DEFAULT)


def stored_and_budget(found: Iterable[Chunking | None]) -> tuple[int, int]:
    """Adds up the bytes of their decoded chunks, and of their caches.

    Concatenated datasets may each fit in the cache that they share, and not all together.
    """
    chunkings = [c for c in found if c and c.is_decoded]
    budgets = {c.caches: c.budget_bytes for c in chunkings}
    if (only_default := frozenset({DEFAULT_NAME})) in budgets:  # A shuffle does not make it grow.
        cache = cache_named(DEFAULT_NAME)
        present_bytes = default_bytes() if cache is None else cache.memory
        budgets[only_default] = min(budgets[only_default], present_bytes)
    return sum(c.total_bytes for c in chunkings), sum(budgets.values())


def _warn_if_wasteful(found: Iterable[Chunking | None], batch_size: int, remedy: str) -> bool:
    chunkings = [c for c in found if c and c.is_decoded]
    if not chunkings:
        return False
    costliest = max(chunkings, key=lambda c: c.chunk_bytes / max(1, c.sample_bytes))
    total_bytes, budget_bytes = stored_and_budget(chunkings)
    cost = shuffle_cost(
        chunks=max(1, total_bytes // max(1, costliest.chunk_bytes)),
        chunk_bytes=costliest.chunk_bytes,
        budget_bytes=budget_bytes,
        sample_bytes=costliest.sample_bytes,
        batch_size=batch_size,
    )
    if cost.amplification < WASTEFUL:
        return False
    sample, chunks = format_size(costliest.sample_bytes), format_size(costliest.chunk_bytes)
    cause = f"a sample of {sample} costs {chunks} of chunks, and "
    _warn(cost.amplification, cause, budget_bytes, remedy)
    return True


def _warn(amplification: float, cause: str, budget_bytes: int, remedy: str) -> None:
    warnings.warn(
        f"This shuffle will read about {amplification:,.0f} times the bytes that it delivers: "
        f"{cause}the data does not fit in the cache of {format_size(budget_bytes)}. In place of "
        "shuffle=True, pass sampler=fastloader.ChunkShuffleSampler(dataset), which reads each "
        f"chunk once. {remedy}",
        stacklevel=users_stack_level(),
    )
