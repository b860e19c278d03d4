"""Worker processes, whatever their start method."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import DupFd
from typing import Any

from fastloader import _core, resources
from fastloader._core import Kind
from fastloader.compat import cpython
from fastloader.pool.base import Listener, Pool
from fastloader.pool.fork_helper import ForkedWorker
from fastloader.pool.reaper import Child, reap
from fastloader.pool.worker import Host, serve
from fastloader.reuse import descriptors, unpickled

# Asks a worker for its stack. Its default action is none, so it is harmless to one still starting.
_STACK_SIGNAL = signal.SIGURG


class _Passed:
    """A descriptor for a worker: inherited under fork, and sent along otherwise."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self.number),)


def _received(duplicate: Any) -> _Passed:
    return _Passed(duplicate.detach())


@dataclass
class _Boot:
    parent: int
    worker: int
    owner: int
    capacity: int
    exchange: _Passed
    ring: _Passed
    channel: _Passed
    stacks: _Passed
    make_host: Callable[[socket.socket], Host]
    blocked: set[int]  # The parent's signal mask. A worker starts with more, until it has handlers.


def _main(boot: _Boot) -> None:
    _core.exit_with(boot.parent)
    # The terminal sends Ctrl-C to every worker, but only the parent should answer it. A handler
    # and not SIG_IGN, which programs that the dataset runs would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    channel = socket.socket(fileno=boot.channel.number)
    channel.setblocking(True)
    channel.set_inheritable(False)
    # Nobody reads this until the worker is dead or asked, so a full pipe must not hold it up.
    os.set_blocking(boot.stacks.number, False)
    os.set_inheritable(boot.stacks.number, False)
    faulthandler.enable(boot.stacks.number)
    faulthandler.register(_STACK_SIGNAL, boot.stacks.number)
    _core.yield_to_waker()
    port = _core.Port(
        boot.exchange.number, boot.capacity, boot.ring.number, boot.worker, boot.owner
    )
    host = boot.make_host(channel)
    unpickled.listen()
    signal.pthread_sigmask(signal.SIG_SETMASK, boot.blocked - {signal.SIGINT, _STACK_SIGNAL})
    serve(port, boot.worker, host)
    os._exit(0)  # The host has run the exit hooks, and unloading torch takes half a second.


@contextlib.contextmanager
def blocking(signals: Iterable[int]) -> Iterator[None]:
    """Around a start. A child inherits the mask, so nothing reaches it before it has its handlers,
    and Ctrl-C does not reach the parent before the child is on record."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def wind_up_process() -> None:
    cpython.run_finalizers()
    flush_streams()
    # The consumer goes on before this process is gone, and may open these files for writing.
    opened = descriptors.describe(descriptors.open_numbers())
    descriptors.point_at_null(opened)


@dataclass
class Worker:
    process: BaseProcess | ForkedWorker
    channel: socket.socket  # Carries descriptors to the worker.
    stacks: io.FileIO  # A pipe from it: a socket fills up after a few hundred small writes.
    close_their_ends: Callable[[], None]
    child: Child = field(init=False)

    def note_started(self, process: BaseProcess | ForkedWorker) -> None:
        self.process, self.child = process, Child(process)

    def close_our_ends(self) -> None:
        self.channel.close()
        self.stacks.close()

    def hang_up(self) -> None:
        self.close_their_ends()
        self.close_our_ends()


def see_out(dispatcher: _core.Dispatcher, workers: dict[int, Worker], wait_s: float) -> None:
    """Close the dispatcher, which tells its workers to exit, and reap them."""

    def take_back_slots() -> None:
        for number, worker in workers.items():
            worker.hang_up()
            dispatcher.vacate(number)

    dispatcher.close()
    reap([worker.child for worker in workers.values()], wait_s, take_back_slots)


class ProcessPool(Pool):
    lane = "process"
    sees_a_copy = True

    def __init__(self, capacity: int, listener: Listener, context: Any) -> None:
        if multiprocessing.current_process().daemon:
            raise AssertionError(
                "daemonic processes are not allowed to have children, so a DataLoader cannot start "
                'worker processes in this one. Pass worker_mode="thread", or num_workers=0.'
            )
        super().__init__(capacity, listener)
        self._context = context
        self._workers: dict[int, Worker] = {}
        self._has_unpickled = False
        self._unpickled: list[unpickled.Name] = []  # The user's own that workers came across.

    def _hear(self, note: Any) -> None:
        if isinstance(note, unpickled.Report):
            self._has_unpickled = True
            self._unpickled = sorted({*self._unpickled, *note.uncovered})
        else:
            super()._hear(note)

    def _prepare_worker(self, worker: int, make_host: Callable[[socket.socket], Host]) -> Worker:
        """With a process that is yet to start."""
        if previous := self._workers.pop(worker, None):
            previous.hang_up()
            reap([previous.child], 0, lambda: None)
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            channel, their_channel = socket.socketpair()
            ours.enter_context(channel).setblocking(True)
            theirs.enter_context(their_channel)
            read_end, write_end = os.pipe()
            stacks = ours.enter_context(io.FileIO(read_end))
            theirs.callback(os.close, write_end)
            boot = _Boot(
                os.getpid(),
                worker,
                self._dispatcher.open(worker),
                self.capacity,
                _Passed(self._dispatcher.descriptor),
                _Passed(self.outlet.ring.descriptor),
                _Passed(their_channel.fileno()),
                _Passed(write_end),
                make_host,
                {*signal.pthread_sigmask(signal.SIG_BLOCK, [])},
            )
            process = self._context.Process(target=_main, args=(boot,), daemon=True)
            ours.pop_all()
            return Worker(process, channel, stacks, theirs.pop_all().close)

    def _start_process(self, worker: int, make_host: Callable[[socket.socket], Host]) -> None:
        prepared = self._prepare_worker(worker, make_host)
        process: Any = prepared.process
        try:
            with blocking([signal.SIGINT]):
                process.start()
                cpython.disown(process)
                prepared.note_started(process)
                self._workers[worker] = prepared
                self._dispatcher.watch(worker, process.pid)
        finally:
            prepared.close_their_ends() if worker in self._workers else prepared.hang_up()

    def _send_with(self, worker: int, kind: Kind, content: Any, numbers: Sequence[int]) -> None:
        """A message, and descriptors to go with it."""
        self._dispatcher.send(worker, kind, 0, pickle.dumps(content))
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # collect() will tell.
            descriptors.send(self._workers[worker].channel, numbers)

    def _stop_workers(self, wait_s: float) -> None:
        workers, self._workers = self._workers, {}
        see_out(self._dispatcher, workers, wait_s)

    def _give_up_on(self, workers: set[int]) -> None:
        for worker in workers:
            self._workers[worker].process.kill()

    def cpu_s(self) -> float:
        total_s = super().cpu_s()
        if sys.platform == "linux":
            for pid in filter(None, [worker.process.pid for worker in self._workers.values()]):
                with contextlib.suppress(OSError):  # The clock id is clock_getcpuclockid's.
                    total_s += time.clock_gettime(~pid << 3 | 2)
        return total_s

    def worker_bytes(self) -> int:
        return resources.private_bytes(self._workers[0].process.pid or 0)

    def describe_death(self, worker: int) -> str:
        process = self._workers[worker].process
        deadline = (
            time.monotonic() + 5
        )  # A busy fork helper or fork server is slow to pass the status on.
        while process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.002)
        if isinstance(process, ForkedWorker) and (error := process.fork_error()):
            return f"DataLoader worker {worker} could not be forked: {error}"
        # Each begins as torch's does, since programs match on that.
        name, status = f"DataLoader worker (pid {process.pid})", process.exitcode
        if status is None or status >= 0:
            return f"{name} exited unexpectedly with exit code {status}. It was worker {worker}"
        symbol = next((known.name for known in signal.Signals if known == -status), -status)
        text = f"{name} is killed by signal: {signal.strsignal(-status)}. "
        text += f"It exited unexpectedly ({symbol})"
        if -status == signal.SIGKILL:
            text += ", which is how the kernel ends a process when memory runs out"
        return f"{text}. It was worker {worker}"

    def stack(self, worker: int) -> str:
        """A crashed worker has left its stack already; a live one is asked."""
        process, stacks = self._workers[worker].process, self._workers[worker].stacks
        if process.exitcode is None and process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, _STACK_SIGNAL)
        text, wait_s = b"", 0.3 if process.exitcode is None else 0
        poller = select.poll()
        poller.register(stacks, select.POLLIN)
        with contextlib.suppress(OSError):
            while poller.poll(wait_s * 1000) and (more := stacks.read(1 << 16)):
                text, wait_s = text + more, 0.03
        return text.decode(errors="replace").partition("\nExtension modules:")[0].strip()
