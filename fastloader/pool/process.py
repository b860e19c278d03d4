"""Worker processes, whatever their start method."""

import dataclasses
import multiprocessing
import os
import pickle
import signal
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from fastloader import _core, system
from fastloader._core import Kind
from fastloader.compat import cpython
from fastloader.pool.base import EXIT_WORK_S, Pool, Spec
from fastloader.pool.fork_helper import ForkedWorker
from fastloader.pool.job import Job, PassPlan
from fastloader.pool.reaper import Child, reap
from fastloader.pool.worker import Exiting, Host, Rested, serve
from fastloader.reuse.watch import Findings
from fastloader.stats.recorder import PassStart, Recorder
from fastloader.system.passed import Passed
from fastloader.transport.unpack import Slots

# While passes keep leaving something behind, only every so many are watched, since that takes time.
_WATCHED_AGAIN_EVERY = 16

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
    boot.link.admit_signals()
    serve(port, boot.worker, host)
    system.exit_at_once()  # The host has run the exit hooks.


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


class Crew(NamedTuple):
    """Workers that began together, and their queues."""

    dispatcher: _core.Dispatcher
    workers: dict[int, Worker]

    def kill(self) -> None:
        """For unused ones, which have nothing to finish, and may be importing for seconds yet."""
        for worker in self.workers.values():
            worker.process.kill()

    def see_out(self, wait_s: float) -> None:
        """Close the dispatcher, which tells the workers to exit, and reap them."""

        def take_back_slots() -> None:
            for number, worker in self.workers.items():
                worker.hang_up()
                self.dispatcher.vacate(number)

        self.dispatcher.close()
        reap([worker.child for worker in self.workers.values()], wait_s, take_back_slots)


class ProcessPool(Pool):
    lane = "process"
    sees_a_copy = True

    def __init__(self, spec: Spec, recorder: Recorder) -> None:
        if multiprocessing.current_process().daemon:
            raise AssertionError(
                "daemonic processes are not allowed to have children, so a DataLoader cannot start "
                'worker processes in this one. Pass worker_mode="thread", or num_workers=0.'
            )
        super().__init__(spec, recorder)
        self._context: Any = multiprocessing.get_context(spec.lane)
        self._keeps, self._is_promised = spec.keeps, spec.is_promised
        self.why_kept = (
            'reuse_workers="always"' if spec.is_promised else "the last pass left nothing"
        )
        self._workers: dict[int, Worker] = {}
        self._spares: Crew | None = None
        self._wanted = self._received = 0  # The latest pass's workers, and its batches so far.
        self._is_doubtful = False
        self._doubted_passes = 0  # In a row.
        self._task_cpu_s = 0.0
        self._may_rest = False  # They have worked since they were last asked to.
        self._takes_turns = True  # Another loader followed their last pass, or that is unknown.
        self._own_bytes: int | None = None  # What one of them said that it held.

    # Spares

    @abstractmethod
    def _start_spares(self, crew: Crew, count: int, doubt: str | None) -> None:
        """Start none if they could not stand in for new workers.

        Args:
            doubt: If given, they are not to watch their pass, and exit after it for this reason.
        """

    def _take_on(self, spares: Crew) -> None:
        self._dispatcher, self._workers = spares
        self.size = len(self._workers)

    def _doubt_at_start(self) -> str | None:
        """Says why workers that start now will exit after their pass, whatever it does."""
        if self._plan and self._plan.is_persistent:
            return "persistent_workers=True"
        return None if self._keeps else "reuse_workers=False"

    def _ready_spares(self, doubted_passes: int) -> None:
        if self._spares is None and self._wanted and not self.closed:
            is_watched = doubted_passes == 1 or doubted_passes % _WATCHED_AGAIN_EVERY == 0
            self._spares = crew = Crew(self._new_dispatcher(), {})
            try:
                self._start_spares(crew, self._wanted, None if is_watched else self.start_reason)
            except BaseException as error:
                self._drop_spares()
                # The next pass starts its own workers, and raises what stands in their way.
                if not isinstance(error, OSError):
                    raise

    def _drop_spares(self) -> None:
        spares, self._spares = self._spares, None
        if spares:
            spares.kill()
            spares.see_out(wait_s=0)

    def prepare_next_pass(self) -> None:
        if self.size:
            self._doubted_passes *= self.has_unused_workers
            return self._drop_spares()
        self._doubted_passes += 1
        self._ready_spares(self._doubted_passes)
        spares, self._spares = self._spares, None
        if spares and len(spares.workers) == self._wanted:
            self._take_on(spares)
            self.pass_start, self.has_unused_workers = PassStart("spares", self.start_reason), True

    # Idle

    def processes(self) -> int:
        return self.size

    def held_bytes(self) -> dict[str, int]:
        return {"workers": self.size * (self._own_bytes or 0)}

    def ask_to_rest(self) -> bool:
        may_rest, self._may_rest = self._may_rest and bool(self.size), False
        if may_rest:
            self._own_bytes, self._takes_turns = None, True
            self._dispatcher.ask_to_rest()
        return may_rest

    def note_last_task(self) -> None:
        # So that their heaps are gone before the next loader's workers grow theirs.
        if self._takes_turns:
            self._takes_turns = False
            self._dispatcher.ask_to_rest()

    def hear_of_rest(self) -> bool:
        if self.guess is None:  # Or this would take in its batches.
            self.collect(0)
        return self._own_bytes is not None or self.guess is not None

    # A pass

    def begin(self, job: Job, plan: PassPlan, size: int) -> None:
        self._wanted, self._received, self._is_doubtful = size, 0, False
        super().begin(job, dataclasses.replace(plan, task_cpu_s=self._task_cpu_s), size)

    def unpack(self, body: bytes, indices: Any, slots: Slots) -> Any:
        self._received += 1
        self._may_rest = True
        # Not before each worker has answered: starting others would hold up the first batches.
        is_due = self._received > self.size and self._spares is None and self._plan
        if is_due and (self._is_doubtful or self._doubted_passes) and not self._doubt_at_start():
            self._wanted = self.size
            self._ready_spares(self._doubted_passes + 1)
        return super().unpack(body, indices, slots)

    def _hear(self, note: Any) -> None:
        if isinstance(note, Findings):
            self._is_doubtful |= note.is_doubtful
        elif isinstance(note, Rested):
            self._own_bytes = note.own_bytes
        elif isinstance(note, Exiting):
            self._exit_wait_s, self._task_cpu_s = EXIT_WORK_S * self.size, note.task_cpu_s
        else:
            super()._hear(note)

    # Starting and stopping

    def _crew(self) -> Crew:
        return Crew(self._dispatcher, self._workers)

    def _prepare_worker(self, crew: Crew, worker: int, make_host: MakeHost) -> Worker:
        """With a process that is yet to start."""
        if previous := crew.workers.pop(worker, None):
            previous.hang_up()
            reap([previous.child], 0, lambda: None)
        link = system.Link()
        boot = _Boot(
            os.getpid(),
            worker,
            crew.dispatcher.open(worker),
            self.capacity,
            Passed(crew.dispatcher.descriptor, system.sendable),
            Passed(self.receiver.ring.descriptor, system.sendable),
            link.workers_end,
            make_host,
        )
        return Worker(self._context.Process(target=_main, args=(boot,), daemon=True), link)

    def _start_process(self, crew: Crew, worker: int, prepared: Worker) -> None:
        process: Any = prepared.process
        try:
            with system.starting_worker():
                process.start()
                cpython.disown(process)
                prepared.note_started(process)
                crew.workers[worker] = prepared
                crew.dispatcher.watch(worker, process.pid)
        finally:
            prepared.link.close_their_ends() if worker in crew.workers else prepared.hang_up()

    def _send_with(self, worker: int, kind: Kind, content: Any, numbers: Sequence[int]) -> None:
        """A message, and descriptors to go with it."""
        self._dispatcher.send(worker, kind, 0, pickle.dumps(content))
        self._workers[worker].link.send(self._workers[worker].process, numbers)

    def _stop_workers(self, wait_s: float) -> None:
        crew, self._workers = self._crew(), {}
        if self.closed:
            self._drop_spares()
        if self.has_unused_workers:
            crew.kill()
        crew.see_out(max(wait_s, system.EXIT_WAIT_S))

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
        deadline = time.monotonic() + 5  # A busy fork helper is slow to pass the status on.
        while process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.002)
        if isinstance(process, ForkedWorker) and (error := process.fork_error()):
            return f"DataLoader worker {worker} could not be forked: {error}"
        end = system.describe_end(process.exitcode)
        return f"DataLoader worker (pid {process.pid}) {end}. It was worker {worker}"

    def pid_of(self, worker: int) -> int | None:
        process = self._workers[worker].process
        while process.pid is None and process.exitcode is None:  # It is about to be forked.
            time.sleep(0.001)
        return process.pid

    def exit_code_of(self, worker: int) -> int | None:
        return self._workers[worker].process.exitcode

    def stack(self, worker: int) -> str:
        text = self._workers[worker].link.stack(self._workers[worker].process)
        return text.decode(errors="replace").partition("\nExtension modules:")[0].strip()
