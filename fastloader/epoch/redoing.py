"""Checks that a stream gives the same batches again, when new workers redo its pass."""

import pickle
from collections.abc import Callable
from typing import Any

from fastloader import _core
from fastloader.pool.base import Pool, StalePass
from fastloader.resume import marks
from fastloader.transport.unpack import Slots


class FirstAnswers:
    """Keeps the digests of some of the batches that a pass got from its first workers."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._by_position: dict[int, marks.Digests] = {}

    def note(self, position: int, build: Callable[[Slots], Any], slots: Slots) -> Any:
        """Builds a batch, and returns it."""
        batch = build(slots)
        if marks.is_marked(position // self._workers + 1):
            self._by_position[position] = marks.digests_of(batch)
        return batch

    def check(self, pool: Pool, message: _core.Message) -> None:
        """Checks the answer to a task that has had one already."""
        if pool.may_redo() or (first := self._by_position.pop(message.position, None)) is None:
            return
        if message.kind is _core.Kind.BATCH:
            batch = pool.unpack(pickle.loads(message.body)[0], None, Slots(message.take_slots()))
            if marks.digests_of(batch) == first:
                return
        raise StalePass(pool.pass_start.why, "the stream gives other batches the second time")
