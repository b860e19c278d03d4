"""Sees dismissed worker processes out, without making the training loop wait for them."""

import contextlib
import multiprocessing.process
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

# For exit hooks and the sample in hand. After this a worker is killed.
_GRACE_S = 1.0


def disown(process: BaseProcess) -> None:
    """Hide a worker from multiprocessing's exit hook, which would wait while the kernel unmaps its
    memory, and in a forked child would even end it. Workers follow their parent out by themselves.
    """
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


def reap(processes: list[BaseProcess], wait_s: float, then: Callable[[], None]) -> None:
    """Wait up to `wait_s` for the processes to end, and leave the rest to a thread."""
    if _wait(processes, wait_s):
        then()
        return

    def finish() -> None:
        if not _wait(processes, _GRACE_S):
            for process in processes:
                process.kill()
            _wait(processes, 60)
        then()

    # Refused while the interpreter exits. Workers then follow their parent out on their own.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=finish, name="fastloader-reaper", daemon=True).start()


def _wait(processes: list[BaseProcess], timeout_s: float) -> bool:
    """Polls: a worker's sentinel closes before it can be reaped, or never if it has forked."""
    deadline = time.monotonic() + timeout_s
    while True:
        for process in list(processes):
            if process.exitcode is not None:
                processes.remove(process)
                process.close()
        if not processes or time.monotonic() >= deadline:
            return not processes
        time.sleep(0.002)
