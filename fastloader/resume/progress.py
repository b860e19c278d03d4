"""Draws the tasks of one pass from the sampler, and records which the user has received."""

import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import DataLoader

from fastloader import system
from fastloader.compat import torch_internals
from fastloader.randomness.shuffle import iterate_indices
from fastloader.resume.marks import Marks
from fastloader.resume.order_state import (
    OrderSources,
    OrderState,
    in_step_sampler,
    is_only_counts,
    pass_counting_sampler,
    state_of,
)
from fastloader.resume.streams import StreamPosition

# A sampler's state that takes longer than this, twice in a row, is no longer taken for each batch.
_QUICK_S = 0.0001


@dataclass
class Backlog:
    """Holds the indices that were drawn ahead of the user. With the sampler's state as it is when
    a checkpoint asks, that gives the same position as its state after the user's last batch."""

    sampler: Any
    first: int  # The indices of this task come first.
    indices: deque[Any]
    is_complete: bool = False  # The sampler has run out.
    last_state: Any = None  # Taken when the pass was abandoned, which may reset the sampler.

    @property
    def end(self) -> int:
        return self.first + len(self.indices)

    def since(self, position: int) -> list[Any]:
        return list(self.indices)[position - self.first :]

    def drop_before(self, position: int) -> None:
        while self.first < position:
            self.first += 1
            self.indices.popleft()

    def state(self) -> Any:
        return state_of(self.sampler) if self.last_state is None else self.last_state


@dataclass
class Progress:
    """Holds all that a checkpoint needs. It holds no iterator, so the loader can keep it."""

    base_seed: int = 0
    pass_seed: int = 0
    workers: int = 0
    finished: bool = False
    is_resumed: bool = False
    received: int = 0  # Tasks 0 to received - 1,
    also_received: set[int] = field(default_factory=set)  # and these, when order is free.
    drawn: int | None = None  # How many tasks the pass has, once the sampler has run out.
    origin: int = 0  # The task from which a sampler that resumed itself is counting,
    running: Any = None  # and its own record of this pass, which another pass may have replaced.

    # To draw the same order again: the generators before iter(sampler) and before its first index.
    before_iter: OrderState = field(default_factory=dict)
    before_first: OrderState | None = None
    # The loader's generators as the program has seeded them, while a saved pass is finished.
    set_aside: OrderState = field(default_factory=dict)
    last_indices: Any = None  # That order is checked against these, of task received - 1.
    sampler_state: Any = None  # A stateful sampler's, after that task.
    backlog: Backlog | None = None  # In its place, if that is too costly to take each time.

    streams: dict[int, StreamPosition] = field(default_factory=dict)
    marks: dict[int, Marks] = field(default_factory=dict)  # By worker. It is replaced, not edited.
    next_worker: int = 0
    # Without workers nothing reads ahead, so the stream is asked only when a state is wanted.
    live_stream: Callable[[bool], StreamPosition] | None = None
    # It has each worker's latest costly state, pickled and as a checkpoint holds it.
    converted: dict[int, tuple[bytes, Any]] = field(default_factory=dict)

    # Copies from before each of the latest batches, for a framework that holds some unused.
    trail: "deque[Progress] | None" = None

    def batches_received(self) -> int:
        """A stream's tasks also count those that found it at its end."""
        of_streams = sum(stream.batches for stream in self.streams.values())
        return of_streams or self.received + len(self.also_received)

    def latest_of_stream(self) -> tuple[int, int]:
        """Tells whose stream the latest batch came from, and how many that has now given."""
        if self.live_stream or not self.streams:
            return 0, self.received
        return self.next_worker - 1, self.streams[self.next_worker - 1].batches

    def copy(self, exact: bool) -> "Progress":
        """Unless `exact`, a stream's costly state may be an earlier one, from which to replay."""
        streams = {0: self.live_stream(exact)} if self.live_stream else dict(self.streams)
        also_received = set(self.also_received)
        return replace(
            self, also_received=also_received, streams=streams, live_stream=None, trail=None
        )


class Order:
    """Draws `(position, indices)` from the sampler, and records what the user receives."""

    def __init__(
        self, loader: DataLoader, progress: Progress, sources: OrderSources, iterator: Any
    ) -> None:
        self.progress = progress
        self._sources = sources
        self.iterator = iterator
        self._stateful = in_step_sampler(loader)
        self._position = progress.received
        self._waiting: deque[tuple[int, Any]] = deque()
        self._unconfirmed: dict[int, tuple[Any, Any]] = {}
        self._was_slow = False
        self._counting = pass_counting_sampler(loader)
        self._is_counted = True

    def __del__(self) -> None:
        if (backlog := self.progress.backlog) and not backlog.is_complete:
            backlog.last_state = backlog.state()

    def take(self) -> tuple[int, Any] | None:
        return self._waiting.popleft() if self._waiting else self._draw()

    def draw_ahead(self, lookahead: int) -> None:
        """Keeps the sampler a fixed distance ahead of the user, however many tasks are out."""
        goal = self.progress.received + len(self.progress.also_received) + lookahead
        while self._position < goal and (drawn := self._draw()):
            self._waiting.append(drawn)

    def draw_first(self) -> None:
        """Has the sampler shuffle now, with the generators and the epoch as they are."""
        if drawn := self._draw():
            self._waiting.append(drawn)

    def is_exhausted(self) -> bool:
        return self.progress.drawn == self._position and not self._waiting

    def _draw(self) -> tuple[int, Any] | None:
        progress = self.progress
        if progress.before_first is None:
            progress.before_first = before = self._sources.capture()
            drawn = self._draw()
            progress.before_first = self._sources.in_play(before)
            if self._counting is not None:
                progress.running = self._counting._running
                self._count_pass(False)
            return drawn
        while True:
            try:
                indices = next(self.iterator)
            except StopIteration:
                progress.drawn = self._position
                self._count_pass(self._is_counted or progress.received == progress.drawn)
                if progress.backlog:
                    progress.backlog.is_complete = True
                return None
            position = self._position
            self._position += 1
            self._unconfirmed[position] = indices, self._state_after(position, indices)
            if position not in progress.also_received:
                return position, indices
            self._catch_up()  # It was received before the checkpoint.

    def _state_after(self, position: int, indices: Any) -> Any:
        if backlog := self.progress.backlog:
            if position == backlog.end:  # A resumed pass has its first ones there already.
                backlog.indices.append(indices)
            return None
        if self._stateful is None:
            return None
        started, state = system.fine_thread_clock(), state_of(self._stateful)
        is_slow = system.fine_thread_clock() - started > _QUICK_S and not is_only_counts(state)
        if is_slow and self._was_slow:
            ahead = deque([*(each for each, _ in self._unconfirmed.values()), indices])
            self.progress.backlog = Backlog(self._stateful, position + 1 - len(ahead), ahead)
        self._was_slow = is_slow
        return state

    def confirm(self, position: int) -> None:
        """The user has received this task's batch, or its exception."""
        self.progress.also_received.add(position)
        self._catch_up()
        if not self._is_counted:
            progress = self.progress
            received = progress.received + len(progress.also_received)
            self._count_pass(received > 1 or received == progress.drawn)

    def _count_pass(self, counts: bool) -> None:
        if counts != self._is_counted:
            self._is_counted = counts
            self._counting._count_pass(counts)

    def _catch_up(self) -> None:
        progress = self.progress
        while (first := progress.received) in progress.also_received and first in self._unconfirmed:
            progress.last_indices, progress.sampler_state = self._unconfirmed.pop(first)
            progress.received += 1
            progress.also_received.remove(first)
        if progress.backlog:
            progress.backlog.drop_before((progress.trail or [progress])[0].received)


def state_before_iter(loader: DataLoader, sources: OrderSources) -> OrderState:
    """Captures nothing if `iter(sampler)` does nothing until its first index is asked for."""
    start = getattr(torch_internals.index_sampler(loader), "__iter__", None)
    return {} if inspect.isgeneratorfunction(start) else sources.capture()


def new_order(loader: DataLoader, progress: Progress) -> Order:
    sources = OrderSources(loader)
    before = state_before_iter(loader, sources)
    iterator = iterate_indices(loader)
    progress.before_iter = before and sources.in_play(before)
    return Order(loader, progress, sources, iterator)
