"""A forked worker's side of its pool, and what the fork helper keeps for the spares."""

import gc
import mmap
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastloader import system
from fastloader.compat import cpython, thread_pools
from fastloader.contract.declined import Declined
from fastloader.handles import hdf5
from fastloader.pool.job import Job, Tell
from fastloader.pool.watched_host import WatchedHost, flush_streams
from fastloader.reuse import comparison, descriptors, settings, stale_memory
from fastloader.reuse.comparison import Original
from fastloader.reuse.snapshot import Scope
from fastloader.reuse.walk import take_snapshot
from fastloader.reuse.watch import Name, Watch
from fastloader.system import resources

# An exit takes as much CPU time as a fork, which the next pass's first batch needs more.
_LINGER_S = 0.3


@dataclass
class Inheritance:
    """What the parent has at hand as it forks."""

    job: Job
    objects: Original | Declined  # That says why the workers must exit after their pass.
    table: descriptors.Table
    offsets: dict[int, int]
    memory: stale_memory.StaleMemory
    writable_hdf5: list[Any]
    collects: bool  # Whether the collector is to be on.
    parked: descriptors.Inherited | None = None  # Once the fork helper has let go of the files.

    def settle(self) -> None:
        self.parked = descriptors.Inherited(self.table, self.offsets)
        self.parked.park()

    def answer(self, question: list[Name]) -> list[int]:
        return comparison.digests_of(question)


class Role(NamedTuple):
    """What differs between the workers of one inheritance."""

    doubt: str | None
    starts_idle: bool
    minds_memory: bool


class Extras(NamedTuple):
    """What comes with a pass."""

    numbers: list[int]  # Of the descriptors that are sent back.
    known: Collection[int]  # Functions that the worker need not report.


class ForkedHost(WatchedHost):
    # After this long a fork costs nothing by comparison, and the program may have moved on.
    idle_limit_s = 3600.0

    def __init__(self, inheritance: Inheritance, role: Role, link: system.WorkersEnd) -> None:
        gc.freeze()
        if inheritance.collects:
            gc.enable()
        self._runs_exit_hooks = cpython.adopt_exit_hooks()
        self._job, self._link, objects = inheritance.job, link, inheritance.objects
        self._memory, self._minds_memory = inheritance.memory, role.minds_memory
        hdf5.shield(inheritance.writable_hdf5)
        thread_pools.revive_after_fork()
        self._inherited = inheritance.parked or descriptors.Inherited(
            inheritance.table, inheritance.offsets
        )
        self._problem = self._inherited.park() if role.starts_idle else None
        self._handlers: dict[int, Any] = {}
        self._lingers = False
        if isinstance(objects, Declined):
            self._watch = Watch(take_snapshot({}, Scope(1.0)), str(objects))
            self._may_read_on = bool(inheritance.offsets)
        else:
            self._ignore_signals(settings.handled_signals() - objects.signals)
            self._watch, self._lingers = Watch(objects.graph, role.doubt), True
            self._may_read_on = not objects.graph.scope.is_lenient
            self._watch.accept_the_fork()
            self._handlers = {number: signal.getsignal(number) for number in objects.signals}
            self._ignore_signals(self._handlers)  # Between passes torch has no worker to run them.
        if self._may_read_on:
            self._watch.start(reports=isinstance(objects, Original))

    def _ignore_signals(self, numbers: Collection[int]) -> None:
        """Not with SIG_IGN, which programs that the dataset runs would inherit."""
        for number in numbers:
            signal.signal(number, _do_nothing)

    def enter(self, extras: Extras, tell: Tell) -> tuple[Job, Sequence[Any]]:
        self.resume(extras.numbers)
        self._watch.known = extras.known
        self._watch.begin_pass()
        return self._job, ()

    def pause(self) -> None:
        flush_streams()
        self._ignore_signals(self._handlers)
        self._problem = self._problem or self._inherited.park(spares_readers=True)

    def resume(self, extras: list[int]) -> None:
        self._inherited.take_back(self._link, extras)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def objection(self, tell: Tell, has_failed: bool) -> str | None:
        if self._may_read_on and not self._watch.has_sought and (moved := self._inherited.moved()):
            tell(descriptors.ReadOn(moved))
        if self._minds_memory and not self._watch.doubt and self._memory.was_replaced():
            self._watch.give_up(stale_memory.REASON)
        return super().objection(tell, has_failed) or self._problem

    def leave(self, close_pass: Callable[[], str | None]) -> str | None:
        for number, handler in self._handlers.items():  # The snapshot has them, if it was paused.
            signal.signal(number, handler)
        problem = super().leave(close_pass) or self._inherited.park()
        self._ignore_signals(self._handlers)
        gc.freeze()  # What the pass imported, so that the next collection need not walk it.
        return problem

    def audit(self) -> str | None:
        return self._watch.audit()

    def linger(self) -> None:
        touched_bytes = resources.page_faults(os.getpid()) * mmap.PAGESIZE
        if self._lingers and not self._memory.is_much(touched_bytes):
            time.sleep(_LINGER_S)

    def is_outdated(self) -> bool:
        return self._memory.was_freed()


def _do_nothing(*_: object) -> None:
    pass
