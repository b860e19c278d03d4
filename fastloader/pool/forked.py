"""Forked workers: kept while a snapshot proves that a new fork would be the same, else replaced."""

import contextlib
import gc
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastloader import _core, system
from fastloader._core import Kind
from fastloader.compat import cpython, thread_pools, torch_internals
from fastloader.handles import hdf5
from fastloader.pool.base import END_WAIT_S, Listener
from fastloader.pool.fork_helper import ForkHelper, WorkerToFork
from fastloader.pool.job import Job, Likeness, PassPlan
from fastloader.pool.process import (
    MakeHost,
    ProcessPool,
    Worker,
    flush_streams,
    see_out,
    wind_up_process,
)
from fastloader.pool.worker import Host, Tell
from fastloader.reuse import comparison, descriptors, settings, stale_memory, unpickled
from fastloader.reuse.comparison import Original
from fastloader.reuse.leftovers import Baseline, note_users_exit_hooks
from fastloader.reuse.snapshot import Snapshot, Uncomparable
from fastloader.transport.unpack import Slots

_ADDED_LATE = "a worker was added or replaced during a pass"
_BIRTH_POLL_S = 0.02

# filelock, which torch imports, refuses a fork while another thread is in the middle of one.
_one_fork_at_a_time = threading.RLock()


def _renew_lock() -> None:
    global _one_fork_at_a_time
    _one_fork_at_a_time = threading.RLock()


system.after_fork(_renew_lock)


@dataclass
class _ParentAtFork:
    """The parent as the workers were forked from it."""

    objects: Original | None  # None if they cannot be compared.
    job: Likeness
    flags: tuple[bool, bool, bool]
    shortcuts: object
    settings: settings.Settings
    inherited: descriptors.Table
    updated_files: set[int]
    memory: stale_memory.StaleMemory


class ForkedPool(ProcessPool):
    def __init__(
        self, capacity: int, listener: Listener, context: Any, keeps: bool, is_promised: bool
    ) -> None:
        super().__init__(capacity, listener, context)
        self._keeps, self._is_promised = keeps, is_promised
        self._examiner = comparison.Examiner()
        self._at_fork: _ParentAtFork | None = None
        # For the workers forked next: how to undo a pass, or why they must exit after it.
        self._undo: Original | str = _ADDED_LATE
        self._to_send_back: dict[int, list[int]] = {}
        self._has_loaded = False
        self._unborn: set[int] = set()  # Workers whose pid the fork helper has yet to tell.
        self._set_aside: list[tuple[_core.Dispatcher, dict[int, Worker]]] = []

    def start(self, job: Job, size: int, wait: bool) -> None:
        try:
            self._take_job(job, size)
            if self._at_fork and self._at_fork.objects:  # Otherwise the pass must fork for itself.
                super().start(job, size, wait)
        finally:
            self._release_snapshot()
            self._drop_job()
            self._see_out_earlier_workers()

    def begin(self, job: Job, plan: PassPlan, size: int) -> None:
        try:
            super().begin(job, plan, size)
        finally:
            self._release_snapshot()

    def _release_snapshot(self) -> None:
        undo, self._undo = self._undo, _ADDED_LATE
        if isinstance(undo, Original):
            undo.release()

    # Whether the workers may stay

    def _take_job(self, job: Job, size: int) -> None:
        super()._take_job(job, size)
        at_fork, roots = self._at_fork, self._roots(job)
        before = at_fork.objects if at_fork and self.size else None
        may_unpickle = self._has_unpickled or not self._has_loaded
        change = self._change_around(job) if self.size else None
        if before and not change:
            is_same = self._is_promised or before.is_unchanged(roots, may_unpickle)
            if is_same and not (change := self._audit(before)):
                return
        try:
            self._undo = now = self._examine(roots, size)
            if at_fork and before and not change:
                change = now.change_since(before, may_unpickle) or self._audit(before)
                if not change:
                    at_fork.objects = now
                    return
        except Uncomparable as uncomparable:
            change = self._undo = str(uncomparable)
        if change:
            self._put_workers_aside(change)
        self._at_fork, self._to_send_back = self._describe_parent(job, roots), {}

    def _roots(self, job: Job) -> dict[str, object]:
        return {
            **job.named_parts(),
            "default_collate_fn_map": torch_internals.collate_registry,
            **{".".join(name): unpickled.look_up(name) for name in self._unpickled},
        }

    def _examine(self, roots: comparison.Roots, size: int) -> Original:
        if not self._keeps:
            raise Uncomparable("reuse_workers=False")
        if self._is_promised:
            return comparison.take_promised(roots)
        if hdf5.writable_files():
            raise Uncomparable("an HDF5 file is open for writing")
        return self._examiner.take(roots, size)

    def _describe_parent(self, job: Job, roots: comparison.Roots) -> _ParentAtFork:
        objects = self._undo if isinstance(self._undo, Original) else None
        inherited = descriptors.describe(system.open_files())
        updated_files = objects.graph.updated_files if objects else set()
        if not objects and any(file.is_regular and not file.version for file in inherited.values()):
            updated_files = comparison.updated_files(roots)
        return _ParentAtFork(
            objects,
            Likeness(job),
            job.flags(),
            job.shortcuts,
            settings.inherited_by_fork(),
            inherited,
            updated_files,
            stale_memory.StaleMemory(),
        )

    def _change_around(self, job: Job) -> str | None:
        """In anything but the job's objects."""
        at_fork = self._at_fork
        if at_fork is None or at_fork.objects is None or at_fork.flags != job.flags():
            return "the workers were forked for another job"
        if at_fork.memory.was_freed():
            return stale_memory.REASON
        if changed := settings.first_difference(at_fork.settings, settings.inherited_by_fork()):
            return f"{changed} changed"
        if self._dispatcher.dead_workers():
            return "idle workers had exited"
        if not self._is_promised and hdf5.writable_files():
            return "an HDF5 file is open for writing"
        shared = descriptors.still_shared(at_fork.inherited)
        if isinstance(shared, str):
            return shared
        self._to_send_back = dict.fromkeys(range(self.size), shared)
        if at_fork.shortcuts != job.shortcuts:
            return "the dataset's files, or the shortcuts for it, changed"
        if self._is_promised and at_fork.job != Likeness(job):
            return "collate_fn or worker_init_fn was replaced"
        return None

    def _audit(self, objects: Original) -> str | None:
        """Ask for what the workers have checked since the last pass ended."""
        problem = objects.graph.has_slow_entries and self._handshake(Kind.END, b"", END_WAIT_S)
        if not problem:
            self._examiner.note_success()
        return problem or None

    def dismiss(self, reason: str) -> None:
        self._note_failure(reason)
        super().dismiss(reason)

    def _note_failure(self, reason: str) -> None:
        if self.size and self._at_fork and self._at_fork.objects:
            self._examiner.note_failure(reason, self._at_fork.objects.graph.tape.cost_s)

    def _put_workers_aside(self, reason: str) -> None:
        """Dismiss them only once a batch has come: an exit takes as much CPU time as a fork."""
        if self.size:
            self._note_failure(reason)
            self._set_aside.append((self._dispatcher, self._workers))
            self._workers = {}
            self._start_over(reason)

    def _see_out_earlier_workers(self) -> None:
        while self._set_aside:
            see_out(*self._set_aside.pop(), wait_s=0)

    def _stop_workers(self, wait_s: float) -> None:
        self._see_out_earlier_workers()
        self._unborn.clear()
        super()._stop_workers(wait_s)

    # Forking

    def _launch_more(self, size: int) -> None:
        numbers = range(self.size, size)
        if len(numbers) < 2 or cpython.fork_helper_obstacle():
            return super()._launch_more(size)
        workers: list[Worker] = []
        try:
            with self._forking(size) as host_of:
                workers += (self._prepare_worker(n, host_of(n)) for n in numbers)
                flush_streams()
                planned = [
                    WorkerToFork(it.process, it.link.close_our_ends, it.link.close_their_ends)
                    for it in workers
                ]
                with system.starting_worker(signal.valid_signals()):
                    fork_helper = ForkHelper(planned)
                    for place, (number, worker) in enumerate(zip(numbers, workers, strict=True)):
                        worker.note_started(fork_helper.worker(place))
                        self._workers[number] = worker
                        self._dispatcher.watch(number, fork_helper.pid)
                    self._unborn, self.size = {*numbers}, size
        finally:
            for worker in workers:
                worker.link.close_their_ends() if self.size == size else worker.hang_up()

    def _launch(self, worker: int) -> None:
        self._unborn.discard(worker)
        with self._forking(worker + 1) as host_of:
            self._start_process(worker, host_of(worker))

    @contextlib.contextmanager
    def _forking(self, size: int) -> Iterator[Callable[[int], MakeHost]]:
        job, at_fork, starts_idle = self._job, self._at_fork, self._plan is None
        assert job is not None and at_fork is not None
        thread_pools.warn_if_unknown()
        writable = hdf5.writable_files()
        hdf5.flush(writable)
        undo = self._undo.graph if isinstance(self._undo, Original) else self._undo

        def host_of(worker: int) -> MakeHost:
            self._to_send_back.pop(worker, None)
            # The last worker's first batch is the least urgent.
            minds_memory = worker == size - 1
            return partial(
                _ForkedHost, job, undo, at_fork, writable, starts_idle, collects, minds_memory
            )

        with _one_fork_at_a_time:
            # A collection in the child would copy every page that holds an object of the parent's,
            # and could close what the parent has yet to collect. So it starts with none due.
            collects = gc.isenabled()
            gc.disable()
            try:
                yield host_of
            finally:
                if collects:
                    gc.enable()

    # A pass

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        numbers = self._to_send_back.pop(worker, [])
        self._send_with(worker, Kind.BEGIN, (plan, numbers), numbers)

    def _pause(self) -> None:
        self._job = None
        for worker in range(self.size):
            self._dispatcher.send(worker, Kind.PAUSE, 0, b"")

    def _resume(self, job: Job) -> bool:
        if self._change_around(job):
            return False
        self._job = job
        for worker in range(self.size):
            numbers = self._to_send_back.pop(worker)
            self._send_with(worker, Kind.RESUME, numbers, numbers)
        return True

    def collect(self, timeout_s: float) -> list[int]:
        dead = super().collect(min(timeout_s, _BIRTH_POLL_S) if self._unborn else timeout_s)
        for worker in list(self._unborn):
            process = self._workers[worker].process
            if process.pid:
                self._dispatcher.watch(worker, process.pid)
                self._unborn.discard(worker)
                dead = [other for other in dead if other != worker]  # That was the fork helper.
            elif process.exitcode is not None and worker not in dead:
                dead.append(worker)
        if self.inbox and self._set_aside:
            self._see_out_earlier_workers()
        return dead

    def unpack(self, body: bytes, indices: Any, slots: Slots) -> Any:
        self._has_loaded = True
        return super().unpack(body, indices, slots)


class _ForkedHost(Host):
    # After this long a fork costs nothing by comparison, and the program may have moved on.
    idle_limit_s = 3600.0

    def __init__(
        self,
        job: Job,
        undo: Snapshot | str,
        at_fork: _ParentAtFork,
        writable_hdf5: list[Any],
        starts_idle: bool,
        collects: bool,
        minds_memory: bool,
        link: system.WorkersEnd,
    ) -> None:
        gc.freeze()
        if collects:
            gc.enable()
        self._runs_exit_hooks = cpython.adopt_exit_hooks()
        if self._runs_exit_hooks:
            note_users_exit_hooks()
        self._job, self._undo, self._link = job, undo, link
        self._memory, self._minds_memory = at_fork.memory, minds_memory
        # The parent's handlers would act on its state as it was at the fork, epochs ago.
        may_set_timers = isinstance(undo, str) or "signal" in undo.libraries
        for number in settings.handled_signals() - {*system.TIMER_SIGNALS * may_set_timers}:
            signal.signal(number, lambda *_: None)
        hdf5.shield(writable_hdf5)
        thread_pools.revive_after_fork()
        self._inherited = descriptors.Inherited(at_fork.inherited, at_fork.updated_files)
        self._open_numbers = set(system.open_files())
        self._problem = self._inherited.park() if starts_idle else None

    def enter(self, extras: list[int], tell: Tell) -> tuple[Job, Sequence[Any]]:
        self.resume(extras)
        self._baseline = Baseline(self._open_numbers)
        return self._job, ()

    def pause(self) -> None:
        flush_streams()
        self._problem = self._problem or self._inherited.park(spares_readers=True)

    def resume(self, extras: list[int]) -> None:
        self._inherited.take_back(self._link, extras)

    def leave(self, tell: Tell) -> str | None:
        undo = self._undo
        if isinstance(undo, str):
            return undo
        try:
            if problem := self._problem or unpickled.report([undo], tell):
                return problem
            if changed := undo.restore():
                return f"a worker changed {changed}"
            if self._minds_memory and self._memory.was_replaced():
                return stale_memory.REASON
            flush_streams()
            is_lenient = undo.scope.is_lenient
            problem = self._baseline.restore(undo.libraries, undo.user_packages, is_lenient)
            return problem or self._inherited.park()
        except Exception as error:
            return f"a worker could not undo its pass: {error!r}"

    def audit(self) -> str | None:
        assert isinstance(self._undo, Snapshot)
        changed = self._undo.slow_change() if self._undo.has_slow_entries else None
        return changed and f"a worker changed {changed}"

    def is_outdated(self) -> bool:
        return self._memory.was_freed()

    def wind_up(self) -> None:
        if self._runs_exit_hooks:
            cpython.run_exit_hooks()
        wind_up_process()
