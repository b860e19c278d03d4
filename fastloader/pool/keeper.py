"""A loader's pools: one for each live iterator, kept for the next."""

import atexit
import contextlib
import dataclasses
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from fastloader.pool import exit, idle
from fastloader.pool.base import END_WAIT_S, Pool, Spec, open_pools
from fastloader.pool.job import Job
from fastloader.stats.recorder import Recorder

_MAX_IDLE_POOLS = 3


def _create(spec: Spec, recorder: Recorder) -> Pool:
    # Imported here because together they take a while, and a program needs one.
    if spec.lane == "native":
        from fastloader.pool.native import NativePool

        return NativePool(spec, recorder)
    if spec.lane == "thread":
        from fastloader.pool.threads import ThreadPool

        return ThreadPool(spec, recorder)
    if spec.lane == "fork":
        from fastloader.pool.forked import ForkedPool

        return ForkedPool(spec, recorder)
    from fastloader.pool.spawned import SpawnedPool

    return SpawnedPool(spec, recorder)


class PoolKeeper:
    """Takes no lock, since the collector may return a pool in the middle of any method here."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._pid = os.getpid()
        self._spec: Spec | None = None
        self._idle: list[Pool] = []
        self._leased: dict[Pool, weakref.ref[Any]] = {}  # With the iterator that holds each.
        self._to_keep: set[Pool] = set()
        self._why_none: str | None = None  # Why the last idle pool had to go.
        self.belongings: Any = None  # What else the loader keeps for later, and loses with that.
        self._finalizer = weakref.finalize(self, _close_all, self._idle)
        self._finalizer.atexit = False

    def lease(self, spec: Spec, holder: Any, must_keep: bool) -> Pool:
        exit.end_daemon_thread()
        self._adopt(spec)
        try:
            idle.note_reuse(pool := self._idle.pop())
        except IndexError:
            reason, self._why_none = self._why_none, None
            idle.make_room(self, spec.capacity + 1 if spec.has_own_copies else 1)
            may_forgo = spec.lane == "fork" and spec.keeps and not (must_keep or spec.is_promised)
            if may_forgo and idle.would_keep_in_vain(self):
                spec, self._why_none = dataclasses.replace(spec, keeps=False), idle.IN_VAIN
            pool = _create(spec, self._recorder)
            pool.start_reason = reason or pool.start_reason
        self._leased[pool] = weakref.ref(holder)
        if spec.keeps:
            self._to_keep.add(pool)
        return pool

    def is_fully_booked(self, spec: Spec) -> bool:
        """Tells whether a lease now would start a second pool, beside one that is in use."""
        self._adopt(spec)
        for holder in [] if self._idle else list(self._leased.values()):
            if (iterator := holder()) not in (None, self):
                iterator.release_if_complete()
        return not self._idle and bool(self._to_keep)

    def start(self, spec: Spec, job: Job, size: int, wait: bool) -> None:
        pool = self.lease(spec, self, must_keep=True)
        self._to_keep.add(pool)
        try:
            if pool.guess is None:
                pool.start(job, size, wait)
        finally:
            self._put_away(pool)

    def has_guessed(self, spec: Spec) -> bool:
        """Tells whether the pool that a lease would get has begun a pass on a guess."""
        self._adopt(spec)
        return any(pool.guess for pool in self._idle[-1:])

    def give_back(self, pool: Pool, reusable: bool, then: Callable[[Pool], None]) -> None:
        """End the pool's pass, which has its workers let go of their files.

        Args:
            then: Called if workers are kept, and no other pool is waiting for the next pass.
        """
        # The collector runs our finalizer before the __del__ of an iterator in the same garbage.
        if not (reusable and self._finalizer.alive) or pool.was_interrupted:
            self._to_keep.discard(pool)
        try:
            if pool.closed:
                return
            if pool in self._to_keep:
                pool.end()
                if pool.size and not pool.closed and not any(p.guess for p in self._idle):
                    then(pool)
                pool.prepare_next_pass()
            elif pool.sees_a_copy and not pool.was_interrupted:  # Exit hooks need time.
                pool.end(is_last=True)
        except BaseException:  # Ctrl-C may have left it between one set of workers and the next.
            self._to_keep.discard(pool)
            raise
        finally:
            self._put_away(pool)

    def _put_away(self, pool: Pool) -> None:
        self._leased.pop(pool, None)
        if pool in self._to_keep and not pool.closed and len(self._idle) < _MAX_IDLE_POOLS:
            is_behind_a_guess = any(other.guess for other in self._idle)
            self._idle.insert(0 if is_behind_a_guess else len(self._idle), pool)
            idle.admit(pool, self)
        else:
            pool.close(wait_s=END_WAIT_S)
        self._to_keep.discard(pool)

    def let_go(self, pool: Pool, reason: str) -> None:
        """Close an idle pool, unless it has just been leased."""
        if self._take(pool):
            idle.forget(pool)
            self._why_none, self.belongings = reason, None
            pool.close(wait_s=0)

    @contextlib.contextmanager
    def borrowed(self, pool: Pool) -> Iterator[bool]:
        """Yields whether the pool was still idle. Then nobody can lease it meanwhile."""
        spec, is_taken = self._spec, self._take(pool)
        try:
            yield is_taken
        except BaseException:  # Ctrl-C may have left it between one set of workers and the next.
            spec = None
            raise
        finally:
            if is_taken and spec is not None and spec is self._spec:
                self._idle.append(pool)
            elif is_taken:
                _close_all([pool])

    def _take(self, pool: Pool) -> bool:
        try:
            self._idle.remove(pool)
        except ValueError:
            return False
        return True

    def is_in_use(self) -> bool:
        return bool(self._leased) and self._pid == os.getpid()

    def release(self) -> None:
        """Stop the idle workers now, and the others when their iterators are done."""
        self._to_keep.clear()
        self._spec = self._spec and dataclasses.replace(self._spec)  # For one that is borrowed.
        _close_all(self._idle)

    def close(self) -> None:
        self._idle += list(self._leased)
        self._leased.clear()
        self.release()

    def ring_bytes(self) -> int:
        receivers = {pool.receiver for pool in [*self._idle, *self._leased]}
        return sum(receiver.ring.size_bytes for receiver in receivers)

    def held_bytes(self) -> dict[str, int]:
        held = Counter(ring=self.ring_bytes())
        for pool in [*self._idle, *self._leased]:
            held.update(pool.held_bytes())
        return dict(+held)

    def _adopt(self, spec: Spec) -> None:
        if self._pid != os.getpid():
            _inherited.extend([*self._idle, *self._leased])
            self._pid = os.getpid()
            self._leased.clear()
            self._spec = None
        if spec != self._spec:
            self._spec = spec
            self.release()


# Pools that a fork copied. Dropping them would close descriptors whose numbers may be reused.
_inherited: list[Pool] = []


def _close_all(pools: list[Pool]) -> None:
    while pools:
        idle.forget(pool := pools.pop())
        pool.close()


@atexit.register
def _close_at_exit() -> None:
    exit.has_begun = True
    for pool in list(open_pools):
        pool.close(wait_s=0.04)
    exit.see_threads_out()
