"""The tasks of one pass, drawn from the sampler, and which of them the user has received."""

import copy
import zlib
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from fastloader.epoch.chance import Chance, Dice, sampler_chain
from fastloader.pool.fetch import StreamFetcher, is_stateful
from fastloader.pool.job import StreamPosition


@dataclass
class Progress:
    """All that a checkpoint needs. It holds no iterator, so the loader can keep it."""

    base_seed: int = 0
    pass_seed: int = 0
    workers: int = 0
    finished: bool = False
    received: int = 0  # Tasks 0 to received - 1,
    also_received: set[int] = field(default_factory=set)  # and these, when order is free.
    drawn: int | None = None  # How many tasks the pass has, once the sampler has run out.

    # To draw the same order again: the dice before iter(sampler) and before its first index.
    before_iter: Chance = field(default_factory=dict)
    before_first: Chance | None = None
    last_indices: Any = None  # Those of task received - 1, to check that order against.
    sampler_state: Any = None  # A stateful sampler's, after that task.

    streams: dict[int, StreamPosition] = field(default_factory=dict)
    next_worker: int = 0
    # Without workers nothing reads ahead, so the stream is asked only when a state is wanted.
    live_stream: StreamFetcher | None = None

    def has_received_all(self) -> bool:
        return self.finished or self.received == self.drawn


def checksum(indices: Any) -> int | None:
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError):
        return None
    return zlib.crc32(array.astype("<i8").tobytes()) if array.dtype.kind in "iu" else None


def self_resuming_sampler(loader: DataLoader) -> Any:
    """A sampler that turns a count of samples into its own position, like ChunkShuffleSampler."""
    is_direct = loader.batch_size is not None or loader.batch_sampler is None
    return loader.sampler if is_direct and hasattr(loader.sampler, "_resume_state") else None


def stateful_sampler(loader: DataLoader) -> Any:
    if self_resuming_sampler(loader) is not None:
        return None
    return next(filter(is_stateful, sampler_chain(loader)), None)


def frozen(state: Any) -> Any:
    """A deep copy that is quick on long lists of numbers, since it is taken for every batch."""
    if type(state) is dict:
        return {key: frozen(value) for key, value in state.items()}
    if type(state) is list and state and type(state[0]) in (int, float, str):
        return list(state)
    return copy.deepcopy(state)


class Order:
    """Draws `(position, indices)` from the sampler, and records what the user receives."""

    def __init__(self, loader: DataLoader, progress: Progress, dice: Dice, iterator: Any) -> None:
        self.progress = progress
        self._dice = dice
        self._iterator = iterator
        self._stateful = stateful_sampler(loader)
        self._position = progress.received
        self._waiting: deque[tuple[int, Any]] = deque()
        self._unconfirmed: dict[int, tuple[Any, Any]] = {}

    def take(self) -> tuple[int, Any] | None:
        return self._waiting.popleft() if self._waiting else self._draw()

    def draw_ahead(self, lookahead: int) -> None:
        """Keep the sampler a fixed distance ahead of the user, however many tasks are out."""
        goal = self.progress.received + len(self.progress.also_received) + lookahead
        while self._position < goal and (drawn := self._draw()):
            self._waiting.append(drawn)

    def is_exhausted(self) -> bool:
        return self.progress.drawn == self._position and not self._waiting

    def _draw(self) -> tuple[int, Any] | None:
        progress = self.progress
        if progress.before_first is None:
            progress.before_first = before = self._dice.capture()
            drawn = self._draw()
            progress.before_first = self._dice.in_play(before)
            return drawn
        while True:
            try:
                indices = next(self._iterator)
            except StopIteration:
                progress.drawn = self._position
                return None
            position = self._position
            self._position += 1
            state = frozen(self._stateful.state_dict()) if self._stateful is not None else None
            self._unconfirmed[position] = indices, state
            if position not in progress.also_received:
                return position, indices

    def confirm(self, position: int) -> None:
        """The user has received this task's batch, or its exception."""
        progress = self.progress
        if position != progress.received:
            progress.also_received.add(position)
            return
        while True:
            progress.last_indices, progress.sampler_state = self._unconfirmed.pop(progress.received)
            progress.received += 1
            if not (
                progress.received in progress.also_received
                and progress.received in self._unconfirmed
            ):
                return
            progress.also_received.remove(progress.received)
