"""Sees dismissed worker processes out, without making the training loop wait for them."""

import contextlib
import multiprocessing.process
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from fastloader.pool.hatchery import Hatched

# For exit hooks and the sample in hand. After this a worker is killed.
_GRACE_S = 1.0


def disown(process: BaseProcess) -> None:
    """Hide a worker from multiprocessing's exit hook, which would wait while the kernel unmaps its
    memory, and in a forked child would even end it. Workers follow their parent out by themselves.
    """
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


def reap(processes: list[BaseProcess | Hatched], wait_s: float, then: Callable[[], None]) -> None:
    """Wait up to `wait_s` for the processes to end, and leave the rest to a thread."""
    if _wait(processes, wait_s):
        then()
        return

    def finish() -> None:
        if not _wait(processes, _GRACE_S):
            _wait(processes, 60, kills=True)
        then()

    # Refused while the interpreter exits. Workers then follow their parent out on their own.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=finish, name="fastloader-reaper", daemon=True).start()


def _wait(processes: list[BaseProcess | Hatched], timeout_s: float, kills: bool = False) -> bool:
    """Polls: a worker's sentinel closes before it can be reaped, or never if it has forked."""
    deadline = time.monotonic() + timeout_s
    while True:
        for process in list(processes):
            if _is_reaped(process):
                processes.remove(process)
            elif kills:  # Each time, since it may not have been forked yet.
                process.kill()
        if not processes or time.monotonic() >= deadline:
            return not processes
        time.sleep(0.002)


def _is_reaped(process: BaseProcess | Hatched) -> bool:
    if process.exitcode is None:
        return False
    if isinstance(process, Hatched):
        return not process.hatchery.is_done() or process.hatchery.exitcode is not None
    process.close()
    return True
