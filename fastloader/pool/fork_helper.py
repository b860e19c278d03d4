"""Forks several workers for the price of one fork on the training thread.

A fork takes about 10 ms for each GiB that the process holds. So the parent forks only the fork
helper, which forks the workers, the first batch's first. With many CPUs it forks assistants that do
the same beside it. It then stays to reap them, and writes how each ended where the parent can read
it.
"""

import contextlib
import mmap
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from fastloader import _core, resources, system
from fastloader.compat import cpython

# In the place of an exit code. The second has the error's number added.
_RUNNING, _UNFORKED = 1 << 20, 1 << 10
_FAILED = 1
# A fork helper forks this many before an assistant is worth its own fork.
_WORKERS_PER_FORKER = 4


class WorkerToFork(NamedTuple):
    process: Any  # Made by the parent, so that its name and `parent_process()` are as in torch.
    close_parents_ends: Callable[[], None]
    close_workers_ends: Callable[[], None]


class ForkHelper:
    """The parent's handle. Make it with every signal blocked, as the helper is to have them."""

    def __init__(self, workers: Sequence[WorkerToFork]) -> None:
        # For each worker its pid, or 0 while it has none, and its exit code.
        self._table = memoryview(mmap.mmap(-1, 16 * len(workers))).cast("q")
        for place in range(len(workers)):
            self._table[2 * place + 1] = _RUNNING
        self._status: int | None = None
        sentinel, self._lifeline = _core.make_pipe()  # Behind `parent_process().is_alive()`.
        self.pid = os.fork()
        if self.pid == 0:
            try:
                del self._lifeline
                for planned in workers:
                    planned.close_parents_ends()
                forker = _Forker(workers, self._table, sentinel.fileno())
                forker.run(range(len(workers)), _forkers(len(workers)))
            finally:
                os._exit(_FAILED)

    def worker(self, place: int) -> "ForkedWorker":
        return ForkedWorker(self, self._table[2 * place : 2 * place + 2])

    @property
    def exitcode(self) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # Another thread has reaped it, or the program has.
                pid, status = self.pid, 0
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
        return self._status

    def is_done(self) -> bool:
        """Whether all its workers have ended, so that it is about to."""
        return _RUNNING not in self._table[1::2]


class ForkedWorker:
    """A worker, with what the pool needs of a `multiprocessing.Process`."""

    def __init__(self, fork_helper: ForkHelper, row: memoryview) -> None:
        self.fork_helper, self._row = fork_helper, row

    @property
    def pid(self) -> int | None:
        return int(self._row[0]) or None

    @property
    def exitcode(self) -> int | None:
        status = self.fork_helper.exitcode  # First: before it ends, it writes all that it knows.
        is_orphan = status is not None and self._row[1] == _RUNNING
        if is_orphan and not (self.pid and _core.process_alive(self.pid)):
            self._row[1] = status or _FAILED  # Whatever ended the fork helper is the best guess.
        return None if self._row[1] == _RUNNING else int(self._row[1])

    def fork_error(self) -> str | None:
        number = self._row[1] - _UNFORKED
        return os.strerror(number) if 0 <= number < _UNFORKED else None

    def kill(self) -> None:
        if self.pid and self.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _forkers(workers: int) -> int:
    """Half of the CPUs are left to the workers that are already loading."""
    return max(1, min(resources.usual_cpus() // 2, workers // _WORKERS_PER_FORKER))


class _Forker:
    """In the helper or an assistant. Every signal is blocked, and a worker sets its own mask."""

    def __init__(self, workers: Sequence[WorkerToFork], table: memoryview, sentinel: int) -> None:
        self._workers, self._table, self._sentinel = workers, table, sentinel

    def run(self, places: Sequence[int], forkers: int = 1) -> NoReturn:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        children = self._fork_all(places, forkers)
        system.let_go_of_files()
        while children:
            pid, status = os.wait()
            self._note_end(children.pop(pid, ()), pid, os.waitstatus_to_exitcode(status))
        os._exit(0)

    def _fork_all(self, places: Sequence[int], forkers: int) -> dict[int, Sequence[int]]:
        """Returns the places that depend on each child."""
        first, rest = places[:1], places[1:]
        shares = [first, *(rest[at::forkers] for at in range(1, forkers))]
        shares += [[place] for place in rest[::forkers]]
        children = {}
        for share in shares:
            try:
                pid = os.fork()
            except OSError as error:
                self._note_end(share, 0, _UNFORKED + (error.errno or 0))
            else:
                if pid == 0:
                    self._take_over(share)
                children[pid] = share
                if len(share) == 1:
                    self._table[2 * share[0]] = pid
            for place in share:
                self._workers[place].close_workers_ends()
        return children

    def _take_over(self, places: Sequence[int]) -> NoReturn:
        """In a new child: become the worker of one place, or the assistant for several."""
        for place, planned in enumerate(self._workers):
            if place not in places:
                planned.close_workers_ends()
        if len(places) > 1:
            self.run(places)
        self._table[2 * places[0]] = os.getpid()  # Before its first message, whoever runs first.
        os._exit(cpython.become(self._workers[places[0]].process, self._sentinel))

    def _note_end(self, places: Sequence[int], pid: int, exitcode: int) -> None:
        """`pid` was the worker itself, or an assistant, which may have left some unforked."""
        for place in places:
            if self._table[2 * place] in (0, pid) and self._table[2 * place + 1] == _RUNNING:
                self._table[2 * place + 1] = exitcode
