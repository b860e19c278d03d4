"""Divides a cache's room among the passes of ChunkShuffleSamplers that are under way at once."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Iterator, Set
from typing import NamedTuple

from fastloader.contract.pickles import storable
from fastloader.readers.storage.cache import Cache, cache_named


@storable
class Room(NamedTuple):
    """What a sampler's dataset needs of its caches."""

    caches: frozenset[str] = frozenset()  # By their names, since a sampler pickles.
    budget_bytes: int = 0  # What its order was planned for. The default cache grows to that.
    group_bytes: int = 0  # For each chunk that it mixes.
    stored_bytes: int = 0
    is_foreseen: bool = True  # Whether the cache is told which chunks are still needed.

    def plus(self, other: Room) -> Room:
        """For a ConcatDataset of the two."""
        return Room(
            self.caches | other.caches,
            max(self.budget_bytes, other.budget_bytes),
            max(self.group_bytes, other.group_bytes),
            self.stored_bytes + other.stored_bytes,
            self.is_foreseen and other.is_foreseen,
        )

    def live_caches(self) -> Iterator[tuple[str, Cache]]:
        return ((name, cache) for name in self.caches if (cache := cache_named(name)) is not None)


class _Pass:
    def __init__(self, room: Room, chunks: int, ranks: int, beside: set[int]) -> None:
        self.room, self.ranks = room, ranks
        self.mixed_bytes = min(chunks * room.group_bytes, room.stored_bytes)
        self.beside = beside  # The samplers for which it has left room.
        self.joined_by: set[int] = set()  # Those that have left room for it.
        self.ticks = itertools.repeat(True, sys.maxsize)  # One goes with each index.

    @property
    def progress(self) -> tuple[int, int]:
        return id(self), operator.length_hint(self.ticks)


_passes: dict[int, _Pass] = {}  # Those under way, by the id of their sampler.
# For each sampler, those whose pass stood still throughout its last one. A loader with persistent
# workers keeps a pass that was left, such as a validation of a few batches.
_dormant: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
_company: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # In its last pass.


def _passes_on(caches: Set[str]) -> dict[int, _Pass]:
    passes = _passes.copy().items()  # A dropped pass may end in any thread.
    return {key: each for key, each in passes if not each.room.caches.isdisjoint(caches)}


def _rivals(sampler: object, caches: Set[str], ranks: int) -> dict[int, _Pass]:
    ignored = {id(sampler), *_dormant.get(sampler, ())}
    return {
        key: each
        for key, each in _passes_on(caches).items()
        # One rank's checkpoint serves all, so a pass that a rank may make alone does not count.
        if key not in ignored and (ranks == 1 or each.ranks > 1)
    }


def chunks_left(sampler: object, room: Room, ranks: int) -> int | None:
    """How many fit beside those that other samplers are mixing. None if there is no other."""
    left_bytes = []
    for name, cache in room.live_caches():
        size_bytes, rivals = cache._core.capacity_bytes, _rivals(sampler, {name}, ranks)
        if rivals:
            left_bytes.append(size_bytes - sum(each.mixed_bytes for each in rivals.values()))
        # Such chunks leave oldest first, so the others' arrivals push them out in mid-use.
        if not room.is_foreseen and (others := max(len(rivals), _company.get(sampler, 0))):
            left_bytes.append(size_bytes // (1 + others))
    return max(0, min(left_bytes)) // room.group_bytes if left_bytes else None


def claiming(
    sampler: object, room: Room, chunks: int, ranks: int, indices: Iterator[int]
) -> Iterator[int]:
    """Yields the indices of a pass, and meanwhile holds room for the chunks that it mixes."""
    rivals = _rivals(sampler, room.caches, ranks)
    before = {key: each.progress for key, each in _passes_on(room.caches).items()}
    own = _passes[id(sampler)] = _Pass(room, chunks, ranks, set(rivals))
    try:
        for each in rivals.values():
            if each.ranks == 1 or ranks > 1:
                each.joined_by.add(id(sampler))
        taken_bytes = sum(each.mixed_bytes for each in rivals.values())
        for _, cache in room.live_caches():
            cache._core.grow_budget(min(taken_bytes + room.budget_bytes, 1 << 62))
        _note_crowds(room)
        yield from itertools.compress(indices, own.ticks)
        after = _passes_on(room.caches).items()
        _dormant[sampler] = {key for key, each in after if before.get(key) == each.progress}
    finally:
        _company[sampler] = len(own.joined_by)
        if _passes.get(id(sampler)) is own:  # Otherwise a later pass has taken its place.
            del _passes[id(sampler)]
        _note_crowds(room)


def _note_crowds(room: Room) -> None:
    for name, cache in room.live_caches():
        passes = _passes_on({name})
        is_shared = any(not each.beside.isdisjoint(passes) for each in passes.values())
        stored_bytes = sum(each.room.stored_bytes for each in passes.values())
        cache._core.set_crowded(is_shared and stored_bytes > cache.memory)
