"""Stands for a worker in an iterator's `_workers`, where torch has a process."""

import math
import time
import weakref
from typing import Protocol

from fastloader.pool.base import Pool

_POLL_S = 0.005


class Holder(Protocol):
    def has_workers(self) -> bool: ...

    def leased_pool(self) -> Pool | None: ...

    def shut_down(self, at_once: bool = False) -> None: ...


class WorkerHandle:
    """It lives as long as torch's worker would. After that, ours may serve another pass."""

    daemon = True

    def __init__(self, holder: Holder, number: int) -> None:
        self._holder, self._number = weakref.ref(holder), number
        self.name = f"fastloader-worker-{number}"
        pool = self._pool()
        self.pid = pool.pid_of(number) if pool else None

    def _pool(self) -> Pool | None:
        pool = holder.leased_pool() if (holder := self._holder()) is not None else None
        return pool if pool and self._number < pool.size else None

    @property
    def exitcode(self) -> int | None:
        if (holder := self._holder()) is None or not holder.has_workers():
            return 0
        return pool.exit_code_of(self._number) if (pool := self._pool()) else None

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def terminate(self) -> None:
        """Ends all workers of the pass, which could not go on without this one."""
        if (holder := self._holder()) is not None and holder.has_workers():
            holder.shut_down(at_once=True)

    kill = terminate
