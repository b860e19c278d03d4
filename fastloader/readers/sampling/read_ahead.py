"""Tells the cache which samples a sampler will give next."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fastloader.contract.indices import as_indices
from fastloader.contract.reader import Reader
from fastloader.readers.sampling.held_arrays import chunkings_of, keep_shared_chunks
from fastloader.survey.wrappers import Nest, unwrap

Tickets = list[tuple[Reader, Any, int]]  # Each has a reader, its source and a number.
# A pass leaves these when it ends, since its last batches are still being read.
_left_over: weakref.WeakKeyDictionary[Reader, list[tuple[Any, int]]] = weakref.WeakKeyDictionary()
# A sample's turn is the number of its pass in the bits above these, and then its place in that.
_TURN_BITS = 40
_pass_numbers = itertools.count()


def _announce(
    nest: Nest, readers: dict[int, list[Reader]], indices: np.ndarray, first_turn: int
) -> Tickets:
    turns = np.arange(len(indices), dtype=np.int64) + first_turn
    tickets = []
    # It is for the reader of a bad index or file to raise the error, at its turn.
    with suppress(OSError, LookupError, TypeError, ValueError):
        for leaf, rows, own_turns in nest.split(indices, turns):
            assert own_turns is not None
            for reader in readers[id(leaf)]:
                user = reader._chunk_user()
                number = user.announce(as_indices(rows, len(leaf)), own_turns)
                tickets.append((reader, user, number))
    return tickets


def _retire(tickets: Iterable[tuple[Any, ...]]) -> None:
    for *_, user, number in tickets:
        user.retire(number)


def _slices(blocks: Iterable[np.ndarray], first_size: int, most: int) -> Iterator[np.ndarray]:
    given = 0
    for block in blocks:
        while len(block):
            size = min(max(first_size, given // 8), most)
            given += min(size, len(block))
            yield block[:size]
            block = block[size:]


def _foreseen_chunkings(leaf: Any) -> dict[Reader, Any]:
    found = chunkings_of(leaf, with_libraries=False, is_rough=True) or {}
    return {reader: it for reader, it in found.items() if it.is_decoded and it.is_foreseen}


def read_ahead(dataset: object, blocks: Iterable[np.ndarray]) -> Iterator[int]:
    """Yields the indices in `blocks`, and tells the cache of them about one budget before.

    The cache then decodes chunks as room frees up, and keeps each until its last use.
    """
    nest = unwrap(dataset)
    keep_shared_chunks(leaves := nest.leaves())
    found = {id(leaf): _foreseen_chunkings(leaf) for leaf in leaves}
    readers = {leaf: list(some) for leaf, some in found.items()}
    chunkings = [chunking for some in found.values() for chunking in some.values()]
    for reader in itertools.chain(*readers.values()):
        _retire(_left_over.pop(reader, []))
    if not chunkings:
        for block in _slices(blocks, 1 << 12, 1 << 16):
            yield from block.tolist()
        return

    held_groups = max(c.budget_bytes // max(1, c.group_bytes(c.width)) + 1 for c in chunkings)
    group_samples = max(int(c.starts[-1]) * c.width // max(1, c.group_count) + 1 for c in chunkings)
    horizon = min(held_groups * group_samples, 1 << 22)
    # Large enough that a chunk is announced for many samples at a time, and small enough that
    # chunks of different datasets are announced nearly in the order of need.
    step = min(max(16 * held_groups, 256 if len(readers) > 1 else 4096), 1 << 16)
    # A chunk is kept until its last announced use. Told too early of a window that reaches into it
    # from elsewhere, the cache would fill up with such chunks, and readers would wait for room.
    step = min(step, max(horizon // 4, 1))
    in_flight = 1 << 16  # More samples than workers are behind the sampler.

    first_step = min(step, 4096)
    upcoming = _slices(blocks, first_step, step)
    ahead: deque[np.ndarray] = deque()
    announced: deque[tuple[int, Tickets]] = deque()
    yielded_count = announced_count = 0
    first_turn = (next(_pass_numbers) % (1 << 22) << _TURN_BITS) + 1
    try:
        while True:
            # The distance grows over the first steps, so that the first batch need not wait.
            distance = min(horizon + step, 9 * first_step + 8 * yielded_count)
            while announced_count < yielded_count + distance:
                if (indices := next(upcoming, None)) is None:
                    break
                tickets = _announce(nest, readers, indices, first_turn + announced_count)
                announced_count += len(indices)
                announced.append((announced_count, tickets))
                ahead.append(indices)
            if not ahead:
                break
            yielded_count += len(ahead[0])
            yield from ahead.popleft().tolist()
            while announced and announced[0][0] < yielded_count - in_flight:
                _retire(announced.popleft()[1])
        while announced:
            for reader, user, number in announced.popleft()[1]:
                _left_over.setdefault(reader, []).append((user, number))
    finally:
        for _, tickets in announced:
            _retire(tickets)
