"""A fork copies a ThreadPoolExecutor but none of its threads, so work given to it waits for ever.

That is why a dask-backed xarray object hangs a forked worker once the parent has computed on it.
"""

import functools
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from fastloader.compat.checks import require, self_check

_MODULE = "concurrent.futures.thread"
_PARTS: dict[str, Callable[[], object]] = {
    "_threads": set,
    "_work_queue": queue.SimpleQueue,
    "_idle_semaphore": lambda: threading.Semaphore(0),
    "_shutdown_lock": threading.Lock,
}


@self_check("Python", "a thread pool that a forked worker inherits will hang, as in torch")
def obstacle() -> None:
    members = vars(sys.modules[_MODULE].ThreadPoolExecutor(1))
    require(**{name: members.get(name) for name in (*_PARTS, "_shutdown")})


def warn_if_unknown() -> None:
    """Before the fork, so that not every worker does."""
    if _MODULE in sys.modules:
        obstacle()


def revive_after_fork() -> None:
    """In a forked worker: have each inherited executor start over when it is first given work."""
    if _MODULE not in sys.modules or obstacle():
        return
    executor = sys.modules[_MODULE].ThreadPoolExecutor
    submit = executor.submit

    @functools.wraps(submit)
    def submit_after_fork(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        threads = list(self._threads)
        if threads and not (self._shutdown or any(thread.is_alive() for thread in threads)):
            vars(self).update({name: make() for name, make in _PARTS.items()})
        return submit(self, *args, **kwargs)

    executor.submit = submit_after_fork
