"""Worker processes, whatever their start method."""

import contextlib
import faulthandler
import io
import multiprocessing.util
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import DupFd
from typing import Any

from fastloader import _core, resources
from fastloader._core import Kind
from fastloader.pool.base import Pool
from fastloader.pool.job import PassPlan
from fastloader.pool.reaper import disown, reap
from fastloader.pool.worker import Host, serve
from fastloader.reuse import descriptors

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


def _main(boot: _Boot) -> None:
    _core.exit_with(boot.parent)
    # The terminal sends Ctrl-C to every worker, but only the parent should answer it. A handler
    # and not SIG_IGN, which programs that the dataset runs would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, _STACK_SIGNAL])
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
    serve(port, boot.worker, boot.make_host(channel))
    os._exit(0)  # The host has run the exit hooks, and unloading torch takes half a second.


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def wind_up_process() -> None:
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    flush_streams()
    # The consumer goes on before this process is gone, and may open these files for writing.
    opened = descriptors.describe(descriptors.open_numbers())
    descriptors.point_at_null(opened)


@dataclass
class _Worker:
    process: BaseProcess
    channel: socket.socket  # Carries descriptors to the worker.
    stacks: io.FileIO  # A pipe from it: a socket fills up after a few hundred small writes.

    def hang_up(self) -> None:
        self.channel.close()
        self.stacks.close()


class ProcessPool(Pool):
    lane = "process"

    def __init__(self, capacity: int, note_start: Callable[[str], None], context: Any) -> None:
        super().__init__(capacity, note_start)
        self._context = context
        self._workers: dict[int, _Worker] = {}

    def _start_process(self, worker: int, make_host: Callable[[socket.socket], Host]) -> None:
        if previous := self._workers.pop(worker, None):
            previous.hang_up()
            reap([previous.process], 0, lambda: None)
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
            )
            process = self._context.Process(target=_main, args=(boot,), daemon=True)
            # The child inherits the mask, so Ctrl-C cannot reach it before it has its handler.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                process.start()
                disown(process)
                self._workers[worker] = _Worker(process, channel, stacks)
                ours.pop_all()
                self._dispatcher.watch(worker, process.pid)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _send_begin(self, worker: int, plan: PassPlan, parcel: Any, numbers: Sequence[int]) -> None:
        self._dispatcher.send(worker, Kind.BEGIN, 0, pickle.dumps((plan, parcel)))
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # collect() will tell.
            descriptors.send(self._workers[worker].channel, numbers)

    def _stop_workers(self, wait_s: float) -> None:
        workers, self._workers = self._workers, {}
        dispatcher = self._dispatcher

        def take_back_slots() -> None:
            for number, worker in workers.items():
                worker.hang_up()
                dispatcher.vacate(number)

        reap([worker.process for worker in workers.values()], wait_s, take_back_slots)

    def _give_up_on(self, workers: set[int]) -> None:
        for worker in workers:
            self._workers[worker].process.kill()

    def cpu_s(self) -> float:
        total_s = super().cpu_s()
        if sys.platform == "linux":
            for worker in self._workers.values():
                with contextlib.suppress(OSError):  # The clock id is clock_getcpuclockid's.
                    total_s += time.clock_gettime(~(worker.process.pid or 0) << 3 | 2)
        return total_s

    def worker_bytes(self) -> int:
        return resources.private_bytes(self._workers[0].process.pid or 0)

    def describe_death(self, worker: int) -> str:
        process = self._workers[worker].process
        deadline = time.monotonic() + 0.5  # A fork server takes a moment to pass the status on.
        while process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.002)
        status = process.exitcode
        cause = f"with exit code {status}"
        if status is not None and status < 0:
            symbol = next((known.name for known in signal.Signals if known == -status), -status)
            cause = f"and is killed by signal: {signal.strsignal(-status)} ({symbol})"
            if -status == signal.SIGKILL:
                cause += ", which is how the kernel ends a process when memory runs out"
        name = f"DataLoader worker (pid {process.pid})"
        return f"{name} exited unexpectedly {cause}. It was worker {worker}"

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
