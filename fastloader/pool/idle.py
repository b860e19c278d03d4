"""The one budget for all the pools that wait in this process, whichever loader each belongs to.

torch holds nothing between passes. So idle pools are limited in processes, descriptors and memory,
and the longest unused goes first. While another loader runs, they also give their heaps back.

Like a keeper this takes no lock. Whoever takes a pool out of its keeper's list has it alone.
"""

import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from fastloader import system
from fastloader.pool.base import Pool, open_pools
from fastloader.reuse import stale_memory
from fastloader.system import resources

TOO_MANY = "other loaders had been used since, and idle workers are limited"
IN_VAIN = "the workers of the loaders before it had been kept in vain"
TOO_LARGE = "idle workers held too much memory"
MEMORY_IS_SHORT = "memory was short"

_MOST_PROCESSES, _LATEST_LOADERS = 16, 3
_DESCRIPTORS_PER_PROCESS, _SHARE_OF_DESCRIPTORS = 4, 1 / 4
_SHARE_OF_MEMORY = 1 / 8
_ANSWER_WAIT_S = 5.0
_LOSSES_IN_VAIN, _RECENT_LOADERS = 2, 8


class Keeper(Protocol):
    def let_go(self, pool: Pool, reason: str) -> None: ...

    def borrowed(self, pool: Pool) -> AbstractContextManager[bool]: ...


_keepers: dict[Pool, weakref.ref[Keeper]] = {}  # The longest unused comes first.
resting: dict[Pool, float] = {}  # Those yet to say what they hold, with the time by which to.
_reused: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_recent: deque[weakref.ref[Keeper]] = deque(maxlen=_RECENT_LOADERS)  # Those that forked last.
_losses = 0  # Pools that had to go without a second pass, since one last had another.
system.after_fork(_keepers.clear)
system.after_fork(resting.clear)


def admit(pool: Pool, keeper: Keeper) -> None:
    _keepers[pool] = weakref.ref(keeper)
    if resources.is_memory_short():
        for each, its_keeper in _latest_first():
            its_keeper.let_go(each, MEMORY_IS_SHORT)
    make_room()


def forget(pool: Pool) -> None:
    """It is leased or closed."""
    _keepers.pop(pool, None)
    resting.pop(pool, None)


def note_reuse(pool: Pool) -> None:
    global _losses
    _losses = 0
    _reused.add(pool)
    forget(pool)


def would_keep_in_vain(keeper: Keeper) -> bool:
    """As in a sweep, or with many clients. Workers cost less if they need not be fit to keep."""
    global _losses
    if not _keepers or weakref.ref(keeper) in _recent:
        _losses = 0
    _recent.append(weakref.ref(keeper))
    return _losses >= _LOSSES_IN_VAIN


def _latest_first() -> Iterator[tuple[Pool, Keeper]]:
    for pool, reference in reversed(_keepers.copy().items()):
        if (keeper := reference()) is not None:
            yield pool, keeper


def make_room(for_keeper: Keeper | None = None, coming: int = 0) -> None:
    """`for_keeper` counts as the latest, and is about to start up to `coming` processes."""
    global _losses
    if len(_keepers) < (1 if for_keeper else 2):
        return
    loaders, processes, size_bytes = {for_keeper} - {None}, 0, 0
    most_descriptors = _SHARE_OF_DESCRIPTORS * system.descriptor_limit()
    for pool, keeper in _latest_first():
        loaders.add(keeper)
        processes += pool.processes()
        size_bytes += sum(pool.held_bytes().values())
        is_too_many = processes + coming > _MOST_PROCESSES and len(loaders) > _LATEST_LOADERS
        if len(loaders) == 1:
            continue
        if is_too_many or processes * _DESCRIPTORS_PER_PROCESS > most_descriptors:
            keeper.let_go(pool, TOO_MANY)
            _losses += pool not in _reused
        elif size_bytes > _SHARE_OF_MEMORY * resources.memory_share_bytes():
            keeper.let_go(pool, TOO_LARGE)


def before_fork() -> None:
    """Pages that the parent has rewritten since the last fork are about to be held once more."""
    forks = {
        pool: pool.old_pages for pool in _keepers.copy() if pool.old_pages and pool.processes()
    }
    if forks:
        stale_memory.count_anew(forks.values())
    for pool, keeper in _latest_first():
        if pool in forks and forks[pool].are_too_many():
            keeper.let_go(pool, stale_memory.REASON)


def ask_others_to_rest(running: Pool) -> None:
    """Also persistent workers, which are never in a keeper's list."""
    for pool in list(open_pools):
        if pool is not running and pool.is_ours() and pool.ask_to_rest() and pool in _keepers:
            resting[pool] = time.monotonic() + _ANSWER_WAIT_S


def hear_the_resting() -> None:
    for pool, keeper in _latest_first():
        if pool in resting:
            with keeper.borrowed(pool) as is_ours:
                has_answered = is_ours and pool.hear_of_rest()
            if has_answered or time.monotonic() > resting.get(pool, 0):
                resting.pop(pool, None)
                make_room()
