"""A copy of the parent that runs no code of the user's, and forks workers off the training thread.

A fork takes about 10 ms for each GiB that the process holds. So the parent forks only the fork
helper, which forks the workers, the first batch's first. With many CPUs it forks assistants that do
the same beside it. It stays to reap them, and writes how each ended where the parent can read it.
With a `Resident` it also forks spares when asked, and answers questions about the parent as it was.
"""

import contextlib
import mmap
import os
import pickle
import select
import signal
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import connection, reduction
from typing import Any, NamedTuple, NoReturn, Protocol

from fastloader import _core, system
from fastloader.compat import cpython
from fastloader.pool import passing
from fastloader.system import resources

# In the place of an exit code. The second has the error's number added.
_RUNNING, _UNFORKED = 1 << 20, 1 << 10
_FAILED = 1
# A fork helper forks this many before an assistant is worth its own fork.
_WORKERS_PER_FORKER = 4
_MOST_WORKERS = 1 << 16  # Over a helper's life. Rows that are not used take no memory.
# With no worker left for this long it exits, so it holds the parent's memory no longer than they.
_ALONE_S = 5.0
_ANSWER_WAIT_S = 10.0

# Stands for the helper's Resident among the arguments of a spare.
RESIDENT: Any = passing.Arrived("resident", 0)


class Resident(Protocol):
    """Lives on in the helper."""

    def settle(self) -> None:
        """Called once the first workers are forked."""

    def answer(self, question: Any) -> Any: ...


class WorkerToFork(NamedTuple):
    process: Any  # Made by the parent, so that its name and `parent_process()` are as in torch.
    close_parents_ends: Callable[[], object]
    close_workers_ends: Callable[[], None]


class ForkHelper:
    """The parent's handle. Make it with every signal blocked, as the helper is to have them."""

    def __init__(self, workers: Sequence[WorkerToFork], resident: Resident | None) -> None:
        # For each worker its pid, or 0 while it has none, and its exit code.
        self._table = memoryview(mmap.mmap(-1, 16 * _MOST_WORKERS)).cast("q")
        self._rows = 0
        self._status: int | None = None
        self._add_rows(len(workers))
        self._channel: Any
        self._channel, theirs = connection.Pipe() if resident else (None, None)
        sentinel, self._lifeline = _core.make_pipe()  # Behind `parent_process().is_alive()`.
        self.pid = os.fork()
        if self.pid == 0:
            try:
                del self._lifeline, self._channel  # Which closes them.
                for planned in workers:
                    planned.close_parents_ends()
                _Forker(self._table, sentinel.fileno(), theirs, resident).run(
                    dict(enumerate(workers))
                )
            finally:
                os._exit(_FAILED)

    def _add_rows(self, count: int) -> range:
        places, self._rows = range(self._rows, self._rows + count), self._rows + count
        for place in places:
            self._table[2 * place + 1] = _RUNNING
        return places

    def workers(self, places: range) -> list["ForkedWorker"]:
        return [ForkedWorker(self, self._table[2 * place : 2 * place + 2]) for place in places]

    def can_fork(self, count: int) -> bool:
        return bool(self._channel) and self.exitcode is None and self._rows + count <= _MOST_WORKERS

    def fork(self, processes: Sequence[Any]) -> list["ForkedWorker"]:
        """Returns at once. If the helper has just gone, they show as dead."""
        pickles, handles = [], []
        for process in processes:
            with passing.collecting(numbers := list[int]()):
                pickles.append((bytes(reduction.ForkingPickler.dumps(process)), len(numbers)))
            handles += numbers
        places = self._add_rows(len(processes))
        self._send(("fork", (places[0], pickles)), handles)
        return self.workers(places)

    def ask(self, question: Any) -> Any:
        """The resident's answer, or None if there is none to be had."""
        answer = None
        try:
            self._send(("ask", question))
            if self._channel and self._channel.poll(_ANSWER_WAIT_S):
                answer = self._channel.recv()
        except (EOFError, OSError):
            pass
        finally:
            if answer is None:  # A late one would be taken for the next question's.
                self.retire()
        return answer

    def _send(self, request: Any, handles: Sequence[int] = ()) -> None:
        channel, self._channel = self._channel, None  # Half a request leaves it of no use.
        if channel:
            with contextlib.suppress(OSError):
                channel.send(request)
                for handle in handles:
                    reduction.send_handle(channel, handle, self.pid)
                self._channel = channel

    def retire(self) -> None:
        """It exits with the last of its workers."""
        self._send(("retire", None))  # Closing would not tell it, if a fork has our end too.
        self._channel = None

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
        """Tells whether it is retired and all its workers have ended, so that it is about to."""
        return not self._channel and _RUNNING not in self._table[1 : 2 * self._rows : 2]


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


def _close_all(numbers: list[int]) -> None:
    while numbers:
        os.close(numbers.pop())


class _Forker:
    """In the helper or an assistant. Every signal is blocked, and a worker sets its own mask."""

    def __init__(
        self, table: memoryview, sentinel: int, channel: Any, resident: Resident | None
    ) -> None:
        self._table, self._sentinel = table, sentinel
        self._channel, self._resident = channel, resident
        self._children: dict[int, Sequence[int]] = {}  # The places that depend on each.
        self._own: list[int] = []  # Descriptors that no child is to have.

    def run(self, workers: dict[int, WorkerToFork], may_delegate: bool = True) -> NoReturn:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        parent = os.getppid()
        self._fork_all(workers, _forkers(len(workers)) if may_delegate else 1)
        if self._resident:
            self._resident.settle()
            system.let_go_of_files([self._channel.fileno()])
            with contextlib.suppress(EOFError, OSError):  # The parent has gone.
                self._serve(self._resident, parent)
            self._channel.close()
        else:
            system.let_go_of_files()
        while self._children:
            self._note_end(*os.wait())
        os._exit(0)

    def _serve(self, resident: Resident, parent: int) -> None:
        self._own = woken, wake = list(os.pipe())
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        poller = select.poll()
        for number in (woken, self._channel.fileno()):
            poller.register(number, select.POLLIN)
        while os.getppid() == parent:
            while self._children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._note_end(*ended)
            ready = dict(poller.poll(None if self._children else _ALONE_S * 1000))
            if woken in ready:
                os.read(woken, 1 << 12)
                continue
            request: Any = self._channel.recv() if ready else ("retire", None)
            kind, content = request
            if kind == "retire":
                return
            if kind == "ask":
                self._channel.send(resident.answer(content))
            else:
                spares = self._receive_spares(*content)
                self._fork_all(spares, _forkers(len(spares)))

    def _receive_spares(self, first: int, pickles: list[Any]) -> dict[int, WorkerToFork]:
        spares = {}
        for place, (pickled, count) in enumerate(pickles, first):
            numbers = [reduction.recv_handle(self._channel) for _ in range(count)]
            for number in numbers:
                os.set_inheritable(number, False)
            with passing.arriving(descriptors=numbers, resident=[self._resident]):
                spares[place] = WorkerToFork(
                    pickle.loads(pickled), int, partial(_close_all, numbers)
                )
        return spares

    def _fork_all(self, workers: dict[int, WorkerToFork], forkers: int) -> None:
        first, *rest = workers
        shares = [[first], *(rest[at::forkers] for at in range(1, forkers))]
        shares += [[place] for place in rest[::forkers]]
        for share in shares:
            try:
                pid = os.fork()
            except OSError as error:
                self._mark_ended(share, 0, _UNFORKED + (error.errno or 0))
            else:
                if pid == 0:
                    self._take_over(workers, share)
                self._children[pid] = share
                if len(share) == 1:
                    self._table[2 * share[0]] = pid
            for place in share:
                workers[place].close_workers_ends()

    def _take_over(self, workers: dict[int, WorkerToFork], places: Sequence[int]) -> NoReturn:
        """In a new child: become the worker of one place, or the assistant for several."""
        try:
            signal.set_wakeup_fd(-1)
            _close_all(self._own)
            if self._channel:
                self._channel.close()
            for place in workers.keys() - places:
                workers[place].close_workers_ends()
            if len(places) > 1:
                assistant = _Forker(self._table, self._sentinel, None, None)
                assistant.run({place: workers[place] for place in places}, may_delegate=False)
            self._table[2 * places[0]] = os.getpid()  # Before its first message, whoever is first.
            os._exit(cpython.become(workers[places[0]].process, self._sentinel))
        finally:
            os._exit(_FAILED)

    def _note_end(self, pid: int, status: int) -> None:
        self._mark_ended(self._children.pop(pid, ()), pid, os.waitstatus_to_exitcode(status))

    def _mark_ended(self, places: Sequence[int], pid: int, exitcode: int) -> None:
        """`pid` was the worker itself, or an assistant, which may have left some unforked."""
        for place in places:
            if self._table[2 * place] in (0, pid) and self._table[2 * place + 1] == _RUNNING:
                self._table[2 * place + 1] = exitcode
