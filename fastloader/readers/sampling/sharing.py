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
    caches: frozenset[str] = frozenset()  # They are names, since a sampler pickles.
    budget_bytes: int = 0  # Its order was planned for this, to which the default cache grows.
    group_bytes: int = 0
    stored_bytes: int = 0
    is_foreseen: bool = True  # If true, the cache is told which chunks are still needed.

    def plus(self, other: Room) -> Room:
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
        self.joined_by: set[int] = set()
        self.ticks = itertools.repeat(True, sys.maxsize)  # One goes with each index.

    @property
    def progress(self) -> tuple[int, int]:
        return id(self), operator.length_hint(self.ticks)


_passes: dict[int, _Pass] = {}
# These samplers' passes stood still during the key's last one. A loader with persistent
# workers keeps a pass that was left, such as a validation of a few batches.
_dormant: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
_joiner_counts: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def _passes_on(caches: Set[str]) -> dict[int, _Pass]:
    passes = _passes.copy().items()  # A dropped pass may end in any thread.
    return {key: each for key, each in passes if not each.room.caches.isdisjoint(caches)}


def _other_passes(sampler: object, caches: Set[str], ranks: int) -> dict[int, _Pass]:
    ignored = {id(sampler), *_dormant.get(sampler, ())}
    return {
        key: each
        for key, each in _passes_on(caches).items()
        # One rank's checkpoint serves all, so a pass that a rank may make alone does not count.
        if key not in ignored and (ranks == 1 or each.ranks > 1)
    }


def chunks_left(sampler: object, room: Room, ranks: int) -> int | None:
    """Counts those that fit beside what other samplers mix, or gives None if there is none."""
    left_bytes = []
    for name, cache in room.live_caches():
        size_bytes, others = cache._core.capacity_bytes, _other_passes(sampler, {name}, ranks)
        if others:
            left_bytes.append(size_bytes - sum(each.mixed_bytes for each in others.values()))
        # Such chunks leave oldest first, so the others' arrivals push them out in mid-use.
        if not room.is_foreseen and (count := max(len(others), _joiner_counts.get(sampler, 0))):
            left_bytes.append(size_bytes // (1 + count))
    return max(0, min(left_bytes)) // room.group_bytes if left_bytes else None


def claiming(
    sampler: object, room: Room, chunks: int, ranks: int, indices: Iterator[int]
) -> Iterator[int]:
    """Yields the indices of a pass, and meanwhile holds room for the chunks that it mixes."""
    others = _other_passes(sampler, room.caches, ranks)
    before = {key: each.progress for key, each in _passes_on(room.caches).items()}
    own = _passes[id(sampler)] = _Pass(room, chunks, ranks, set(others))
    try:
        for each in others.values():
            if each.ranks == 1 or ranks > 1:
                each.joined_by.add(id(sampler))
        taken_bytes = sum(each.mixed_bytes for each in others.values())
        for _, cache in room.live_caches():
            cache._core.grow_budget(min(taken_bytes + room.budget_bytes, 1 << 62))
        _mark_crowded(room)
        yield from itertools.compress(indices, own.ticks)
        after = _passes_on(room.caches).items()
        _dormant[sampler] = {key for key, each in after if before.get(key) == each.progress}
    finally:
        _joiner_counts[sampler] = len(own.joined_by)
        if _passes.get(id(sampler)) is own:  # Otherwise a later pass has taken its place.
            del _passes[id(sampler)]
        _mark_crowded(room)


def _mark_crowded(room: Room) -> None:
    for name, cache in room.live_caches():
        passes = _passes_on({name})
        is_shared = any(not each.beside.isdisjoint(passes) for each in passes.values())
        stored_bytes = sum(each.room.stored_bytes for each in passes.values())
        cache._core.set_crowded(is_shared and stored_bytes > cache.memory)
