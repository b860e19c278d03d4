"""Sees dismissed worker processes out, without making the training loop wait for them."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from fastloader.pool.fork_helper import ForkedWorker

# For exit hooks and the sample in hand. After this a worker is killed.
_GRACE_S = 1.0
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.002, 0.02


class Child:
    """A started process. If Ctrl-C keeps it from `reap`, it goes there when it is dropped."""

    def __init__(self, process: BaseProcess | ForkedWorker) -> None:
        self.process = process
        self._parent = os.getpid()
        self.is_reaped = False

    def __del__(self) -> None:
        if not self.is_reaped and self._parent == os.getpid():
            self.is_reaped = True
            _leave_to_thread([self.process], lambda: None)


def reap(children: list[Child], wait_s: float, then: Callable[[], None]) -> None:
    """Wait up to `wait_s` for the processes to end, and leave the rest to a thread."""
    processes = [child.process for child in children]
    if _wait(processes, wait_s):
        then()
    else:
        _leave_to_thread(processes, then)
    for child in children:
        child.is_reaped = True


def _leave_to_thread(processes: list[BaseProcess | ForkedWorker], then: Callable[[], None]) -> None:
    def finish() -> None:
        if not _wait(processes, _GRACE_S):
            _wait(processes, 60, kills=True)
        then()

    # Refused while the interpreter exits. Workers then follow their parent out on their own.
    with contextlib.suppress(RuntimeError):
        if not sys.is_finalizing():
            threading.Thread(target=finish, name="fastloader-reaper", daemon=True).start()


def _wait(
    processes: list[BaseProcess | ForkedWorker], timeout_s: float, kills: bool = False
) -> bool:
    """Polls: a worker's sentinel closes before it can be reaped, or never if it has forked."""
    began_at = time.monotonic()
    deadline = began_at + timeout_s
    while True:
        for process in list(processes):
            if _is_reaped(process):
                processes.remove(process)
            elif kills:  # Each time, since it may not have been forked yet.
                process.kill()
        if not processes or time.monotonic() >= deadline:
            return not processes
        time.sleep(min(_SHORTEST_NAP_S + (time.monotonic() - began_at) / 16, _LONGEST_NAP_S))


def _is_reaped(process: BaseProcess | ForkedWorker) -> bool:
    if isinstance(process, ForkedWorker):
        fork_helper = process.fork_helper
        has_ended = process.exitcode is not None
        return has_ended and (not fork_helper.is_done() or fork_helper.exitcode is not None)
    try:
        if process.exitcode is None:
            return False
        process.close()
    except ValueError:  # An interrupted `reap` has closed it.
        pass
    return True
