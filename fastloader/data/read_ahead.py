"""Tells the cache which samples a sampler will give next."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils import data

from fastloader.data.native import NativeDataset, is_plain, readers_in


def _split(dataset: object, indices: np.ndarray) -> Iterator[tuple[NativeDataset, np.ndarray]]:
    """The same samples, by the dataset of ours that has them."""
    if isinstance(dataset, NativeDataset):
        yield dataset, indices
    elif isinstance(dataset, data.Subset) and is_plain(dataset, data.Subset):
        chosen: Any = dataset.indices
        if hasattr(chosen, "dtype"):
            yield from _split(dataset.dataset, np.asarray(chosen)[indices].astype(np.int64))
        else:
            yield from _split(dataset.dataset, np.array([chosen[i] for i in indices.tolist()]))
    elif isinstance(dataset, data.ConcatDataset) and is_plain(dataset, data.ConcatDataset):
        firsts = np.array([0, *dataset.cumulative_sizes])
        members = np.searchsorted(firsts, indices, "right") - 1
        numbers, first_uses = np.unique(members, return_index=True)
        for member in numbers[np.argsort(first_uses)].tolist():
            yield from _split(dataset.datasets[member], indices[members == member] - firsts[member])


Tickets = list[tuple[NativeDataset, Any]]
# Tickets of passes that ended. Their last batches were still being read then.
_left_over: weakref.WeakKeyDictionary[NativeDataset, list[Any]] = weakref.WeakKeyDictionary()


def _announce(dataset: object, indices: np.ndarray) -> Tickets:
    tickets = []
    # It is for the reader of a bad index or file to raise the error, at its turn.
    with suppress(OSError, LookupError, TypeError, ValueError):
        for owner, own_indices in _split(dataset, indices):
            tickets.append((owner, owner._announce(own_indices)))
    return tickets


def _retire(tickets: Tickets) -> None:
    for owner, ticket in tickets:
        owner._retire(ticket)


def _slices(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    for block in blocks:
        yield from (block[first : first + size] for first in range(0, len(block), size))


def read_ahead(dataset: object, blocks: Iterable[np.ndarray]) -> Iterator[int]:
    """Yield the indices in `blocks`, and tell the cache of them about one budget before.

    The cache then decodes chunks as room frees up, and keeps each until its last use.
    """
    owners = [reader for reader in readers_in(dataset) if isinstance(reader, NativeDataset)]
    chunkings = [c for c in (owner._chunking() for owner in owners) if c and c.is_decoded]
    for owner in owners:
        _retire([(owner, ticket) for ticket in _left_over.pop(owner, [])])
    if not chunkings:
        for block in _slices(blocks, 1 << 16):
            yield from block.tolist()
        return

    held_groups = max(c.budget_bytes // max(1, c.chunk_bytes) + 1 for c in chunkings)
    group_samples = max(int(c.starts[-1]) // max(1, len(c.starts) - 1) + 1 for c in chunkings)
    horizon = min(held_groups * group_samples, 1 << 22)
    # Large enough that a chunk is announced for many samples at a time, and small enough that
    # chunks of different datasets are announced nearly in the order of need.
    step = min(max(16 * held_groups, 256 if len(owners) > 1 else 4096), 1 << 16)
    in_flight = 1 << 16  # More samples than workers are behind the sampler.

    upcoming = _slices(blocks, step)
    ahead: deque[np.ndarray] = deque()
    announced: deque[tuple[int, Tickets]] = deque()
    yielded_count = announced_count = 0
    try:
        while True:
            # The distance grows over the first steps, so that the first batch need not wait.
            distance = min(horizon, 8 * (step + yielded_count)) + step
            while announced_count < yielded_count + distance:
                if (indices := next(upcoming, None)) is None:
                    break
                announced_count += len(indices)
                announced.append((announced_count, _announce(dataset, indices)))
                ahead.append(indices)
            if not ahead:
                break
            yielded_count += len(ahead[0])
            yield from ahead.popleft().tolist()
            while announced and announced[0][0] < yielded_count - in_flight:
                _retire(announced.popleft()[1])
        while announced:
            for owner, ticket in announced.popleft()[1]:
                _left_over.setdefault(owner, []).append(ticket)
    finally:
        for _, tickets in announced:
            _retire(tickets)
