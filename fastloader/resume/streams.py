"""Keeps the state of an iterable dataset, for a checkpoint that may never be asked for.

A small state is taken after every batch. A costly one is taken rarely, and a resumed pass replays
the batches since. For that the stream must repeat itself, so the global generators go with it.
"""

import pickle
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastloader import system
from fastloader.randomness.generators import capture_globals

_SMALL_BYTES, _QUICK_S = 64 << 10, 0.002
# Between two costly states lies at least this much loading, in seconds and in their own cost.
_LEAST_WORK_S, _WORK_PER_COST = 30.0, 50

GENERATORS = "generators"


class Saved(NamedTuple):
    state: bytes | None  # Pickled. None stands for the dataset as the pass found it.
    batches: int  # The stream had given so many by then.


@dataclass(frozen=True)
class StreamPosition:
    """Says how far one worker's copy of an iterable dataset has got."""

    batches: int = 0
    ended: bool = False
    saved: Saved | None = None  # It has one if the dataset or its iterator has a state_dict.


def is_stateful(candidate: object) -> bool:
    kind = type(candidate)  # The instance's own __getattr__ may answer anything.
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


class _TooLarge(Exception):
    pass


class _SmallPickler(pickle.Pickler):
    """Gives up at the limit, without having copied what lies beyond it."""

    class _Sink:
        def __init__(self) -> None:
            self.content = bytearray()

        def write(self, part: Any) -> None:
            if len(self.content) + memoryview(part).nbytes > _SMALL_BYTES:
                raise _TooLarge
            self.content += pickle.PickleBuffer(part).raw()

    def __init__(self) -> None:
        self.sink = self._Sink()
        super().__init__(self.sink, 5)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and obj.untyped_storage().nbytes() > _SMALL_BYTES:
            raise _TooLarge
        return NotImplemented


class StateKeeper:
    def __init__(
        self, holders: dict[str, Any], anchor: Saved | None, owns_generators: bool
    ) -> None:
        """
        Args:
            anchor: From where a replay can start. If None, the first state is taken at any cost.
            owns_generators: Whether nothing but the stream draws from the global generators.
        """
        self._holders, self._anchor, self._owns_generators = holders, anchor, owns_generators
        self._is_costly = self._was_slow = False
        self._work_s, self._interval_s = 0.0, _LEAST_WORK_S

    def add_work(self, seconds: float) -> None:
        self._work_s += seconds

    def latest(self, batches: int, exact: bool) -> Saved | None:
        """Gives the state, or None on an error. torch never asks, so that must not stop a pass."""
        try:
            if exact:
                return Saved(pickle.dumps(self._states(), 5), batches)
            if self._anchor is None or (self._is_costly and self._work_s >= self._interval_s):
                self._move_anchor(batches)
            return self._anchor if self._is_costly else self._small(batches) or self._anchor
        except Exception:
            return None

    def _states(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self._holders.items()}

    def _small(self, batches: int) -> Saved | None:
        started, pickler = system.fine_thread_clock(), _SmallPickler()
        try:
            pickler.dump(self._states())
        except _TooLarge:
            self._is_costly = True
            return None
        is_slow = system.fine_thread_clock() - started > _QUICK_S
        self._is_costly, self._was_slow = is_slow and self._was_slow, is_slow  # Once may be chance.
        return Saved(bytes(pickler.sink.content), batches)

    def _move_anchor(self, batches: int) -> None:
        started, states = time.perf_counter(), self._states()
        if self._owns_generators:
            states[GENERATORS] = capture_globals()
        self._anchor, self._work_s = Saved(pickle.dumps(states, 5), batches), 0.0
        self._interval_s = max(_LEAST_WORK_S, _WORK_PER_COST * (time.perf_counter() - started))
