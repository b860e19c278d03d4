"""A fork copies a ThreadPoolExecutor but none of its threads, so work given to it waits for ever.

That is why a dask-backed xarray object hangs a forked worker once the parent has computed on it.
"""

import functools
import queue
import sys
import threading
from typing import Any


def revive_after_fork() -> None:
    """In a forked worker: have each inherited executor start over when it is first given work."""
    module = sys.modules.get("concurrent.futures.thread")
    if module is None:
        return
    submit = module.ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_after_fork(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            not self._shutdown
            and self._threads
            and not any(t.is_alive() for t in list(self._threads))
        ):
            self._threads = set()
            self._work_queue = queue.SimpleQueue()
            self._idle_semaphore = threading.Semaphore(0)
            self._shutdown_lock = threading.Lock()
        return submit(self, *args, **kwargs)

    module.ThreadPoolExecutor.submit = submit_after_fork
