"""Worker processes, whatever their start method."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

from fastloader import _core, system
from fastloader._core import Kind
from fastloader.compat import cpython
from fastloader.pool.base import Listener, Pool
from fastloader.pool.fork_helper import ForkedWorker
from fastloader.pool.reaper import Child, reap
from fastloader.pool.worker import Host, serve
from fastloader.reuse import unpickled
from fastloader.system.passed import Passed

MakeHost = Callable[[system.WorkersEnd], Host]


@dataclass
class _Boot:
    parent: int
    worker: int
    owner: int
    capacity: int
    exchange: Passed
    ring: Passed
    link: system.WorkersEnd
    make_host: MakeHost


def _main(boot: _Boot) -> None:
    _core.exit_with(boot.parent)
    # The terminal sends Ctrl-C to every worker, but only the parent should answer it. A handler
    # and not SIG_IGN, which programs that the dataset runs would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.set_wakeup_fd(-1)
    boot.link.open()
    _core.yield_to_waker()
    system.keep_freed_memory()
    port = _core.Port(
        boot.exchange.number, boot.capacity, boot.ring.number, boot.worker, boot.owner
    )
    host = boot.make_host(boot.link)
    unpickled.listen()
    boot.link.admit_signals()
    serve(port, boot.worker, host)
    system.exit_at_once()  # The host has run the exit hooks.


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def wind_up_process() -> None:
    cpython.run_finalizers()
    flush_streams()
    # The consumer goes on before this process is gone, and may open these files for writing.
    system.let_go_of_files()


@dataclass
class Worker:
    process: BaseProcess | ForkedWorker
    link: system.Link
    child: Child = field(init=False)

    def note_started(self, process: BaseProcess | ForkedWorker) -> None:
        self.process, self.child = process, Child(process)

    def hang_up(self) -> None:
        self.link.close_their_ends()
        self.link.close_our_ends()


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

    def _prepare_worker(self, worker: int, make_host: MakeHost) -> Worker:
        """With a process that is yet to start."""
        if previous := self._workers.pop(worker, None):
            previous.hang_up()
            reap([previous.child], 0, lambda: None)
        link = system.Link()
        boot = _Boot(
            os.getpid(),
            worker,
            self._dispatcher.open(worker),
            self.capacity,
            Passed(self._dispatcher.descriptor, system.sendable),
            Passed(self.outlet.ring.descriptor, system.sendable),
            link.workers_end,
            make_host,
        )
        return Worker(self._context.Process(target=_main, args=(boot,), daemon=True), link)

    def _start_process(self, worker: int, make_host: MakeHost) -> None:
        prepared = self._prepare_worker(worker, make_host)
        process: Any = prepared.process
        try:
            with system.starting_worker():
                process.start()
                cpython.disown(process)
                prepared.note_started(process)
                self._workers[worker] = prepared
                self._dispatcher.watch(worker, process.pid)
        finally:
            prepared.link.close_their_ends() if worker in self._workers else prepared.hang_up()

    def _send_with(self, worker: int, kind: Kind, content: Any, numbers: Sequence[int]) -> None:
        """A message, and descriptors to go with it."""
        self._dispatcher.send(worker, kind, 0, pickle.dumps(content))
        self._workers[worker].link.send(self._workers[worker].process, numbers)

    def _stop_workers(self, wait_s: float) -> None:
        workers, self._workers = self._workers, {}
        see_out(self._dispatcher, workers, max(wait_s, system.EXIT_WAIT_S))

    def _give_up_on(self, workers: set[int]) -> None:
        for worker in workers:
            self._workers[worker].process.kill()

    def cpu_s(self) -> float:
        pids = filter(None, [worker.process.pid for worker in self._workers.values()])
        return super().cpu_s() + sum(map(system.cpu_s, pids))

    def worker_bytes(self) -> int:
        return system.private_bytes(self._workers[0].process.pid or 0)

    def describe_death(self, worker: int) -> str:
        process = self._workers[worker].process
        deadline = (
            time.monotonic() + 5
        )  # A busy fork helper or fork server is slow to pass the status on.
        while process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.002)
        if isinstance(process, ForkedWorker) and (error := process.fork_error()):
            return f"DataLoader worker {worker} could not be forked: {error}"
        end = system.describe_end(process.exitcode)
        return f"DataLoader worker (pid {process.pid}) {end}. It was worker {worker}"

    def stack(self, worker: int) -> str:
        text = self._workers[worker].link.stack(self._workers[worker].process)
        return text.decode(errors="replace").partition("\nExtension modules:")[0].strip()
