"""Sees worker threads out before the interpreter goes.

Python ends a daemon thread wherever it next wants the GIL. Inside one of torch's operations that
kills the process, and so does unloading torch under a thread that still computes.
"""

import threading
import time
import weakref

from fastloader.compat import cpython

_GLANCE_S, _LONGEST_S = 0.25, 60.0

worker_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
has_begun = False  # The program is exiting, and the pools are being closed.


def end_daemon_thread() -> None:
    """Once the program is exiting, one that would use a pool ends with no traceback."""
    if has_begun and threading.current_thread().daemon:
        raise SystemExit


def see_threads_out() -> None:
    """Their pools are closed. Waits for those that compute, and not for one that is stuck."""
    threads = [thread for thread in worker_threads if thread.is_alive()]
    for thread in threads:
        cpython.raise_in(thread, SystemExit)
    deadline = time.monotonic() + _LONGEST_S
    while threads and time.monotonic() < deadline:
        before_s = time.process_time()
        threads[0].join(_GLANCE_S)
        if threads[0].is_alive() and time.process_time() - before_s < _GLANCE_S / 100:
            return
        threads = [thread for thread in threads if thread.is_alive()]
