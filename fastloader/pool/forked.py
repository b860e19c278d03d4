"""Forked workers. While the parent is unchanged, a pass gets the last workers or else spares."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastloader import system
from fastloader._core import Kind
from fastloader.compat import cpython, thread_pools, torch_internals
from fastloader.contract.declined import Declined, decline_if
from fastloader.handles import hdf5
from fastloader.pool import idle
from fastloader.pool.base import END_WAIT_S, Spec, StalePass
from fastloader.pool.fork_helper import RESIDENT, ForkedWorker, ForkHelper, WorkerToFork
from fastloader.pool.forked_host import Extras, ForkedHost, Inheritance, Role
from fastloader.pool.job import Job, JobIdentity, PassPlan
from fastloader.pool.process import Crew, ProcessPool, Worker
from fastloader.pool.reaper import Child, reap
from fastloader.pool.watched_host import flush_streams
from fastloader.reuse import comparison, descriptors, settings, stale_memory
from fastloader.reuse.comparison import Original
from fastloader.reuse.snapshot import Uncomparable
from fastloader.reuse.watch import Findings
from fastloader.stats.recorder import Recorder

_ADDED_LATE = "a worker was added or replaced during a pass"
_UNEXAMINED = Declined(_ADDED_LATE)
_BIRTH_POLL_S = 0.02
_MOST_REDONE_TASKS = 100_000
_COPIED_MUCH = "idle workers had copied much of the parent's memory"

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
    job: JobIdentity
    flags: tuple[bool, bool, bool]
    shortcuts: object
    settings: settings.Settings
    inherited: descriptors.Table
    offsets: dict[int, int]
    memory: stale_memory.StaleMemory
    change: str | None = None  # One that is known already.


def _roots(job: Job) -> comparison.Roots:
    return {**job.named_parts(), "default_collate_fn_map": torch_internals.collate_registry}


class ForkedPool(ProcessPool):
    def __init__(self, spec: Spec, recorder: Recorder) -> None:
        super().__init__(spec, recorder)
        self._examiner = comparison.Examiner()
        self._at_fork: _ParentAtFork | None = None
        # For the workers forked next: how to undo a pass, or why they must exit after it.
        self._undo: Original | Declined = _UNEXAMINED
        self._helper: ForkHelper | None = None  # One that can fork spares.
        self._to_send_back: dict[int, list[int]] = {}
        self._unborn: set[int] = set()  # Workers whose pid the fork helper has yet to tell.
        self._set_aside: list[Crew] = []
        self._needs_audit = False
        self._read_on: list[descriptors.ReadOn] = []
        # The tasks of a pass whose workers are older than it, in case it must be redone.
        self._sent: list[tuple[int, int, bytes]] | None = None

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
        self._plan = plan
        try:
            super().begin(job, plan, size)
        finally:
            self._release_snapshot()

    def _release_snapshot(self) -> None:
        undo, self._undo = self._undo, _UNEXAMINED
        if isinstance(undo, Original):
            undo.graph.release()

    # Whether the parent is as it was

    def _take_job(self, job: Job, size: int) -> None:
        super()._take_job(job, size)
        at_fork, roots = self._at_fork, _roots(job)
        before = at_fork.objects if at_fork else None
        change = before and before.learnt_change()
        if self.size:
            change = self._change_around(job) or change
        if self.size and before and not change:
            change = self._change_in_objects(before, roots, size) or self._audit()
            if not change:
                self._examiner.note_success()
                self._sent = None if self._is_promised else []
                return
        if change:
            self._put_workers_aside(change)
        self._sent = None
        self._retire_helper()
        self.old_pages = None
        idle.before_fork()
        if self._undo is _UNEXAMINED:
            self._examine(roots, size, before)
        self._at_fork, self._to_send_back = self._describe_parent(job, roots), {}
        self.old_pages = self._at_fork.memory
        self._examiner.functions.clear()
        self._doubted_passes, self._needs_audit = 0, False

    def _change_in_objects(
        self, before: Original, roots: comparison.Roots, size: int
    ) -> str | None:
        if self._is_promised:
            return None
        if before.graph.is_unchanged(roots):
            return self._cover_news(before)
        # An object may only have been replaced by an equal one.
        news = dict(self._examiner.news)
        self._examine(roots, size, None)
        if isinstance(now := self._undo, Declined):
            return str(now)
        if changed := now.graph.first_difference(before.graph):
            return f"{changed} changed"
        self._examiner.news = news
        if not (change := self._cover_news(before)):
            assert self._at_fork is not None
            self._at_fork.objects = now
        return change

    def _cover_news(self, objects: Original) -> str | None:
        return self._examiner.cover_news(objects, self._helper.ask if self._helper else _no_answer)

    def _examine(self, roots: comparison.Roots, size: int, before: Original | None) -> None:
        try:
            decline_if(self._doubt_at_start())
            if self._is_promised:
                self._undo = comparison.take_promised(roots)
            elif hdf5.writable_files():
                raise Declined("an HDF5 file is open for writing")
            else:
                self._undo = self._examiner.take(roots, size, before)
        except (Declined, Uncomparable) as why:
            self._undo = Declined(str(why))  # Its traceback would keep the dataset alive.

    def _describe_parent(self, job: Job, roots: comparison.Roots) -> _ParentAtFork:
        objects = self._undo if isinstance(self._undo, Original) else None
        inherited = descriptors.describe(system.open_files())
        updated_files = objects.graph.updated_files if objects else set()
        if not objects and any(file.is_regular and not file.version for file in inherited.values()):
            updated_files = comparison.updated_files(roots)
        return _ParentAtFork(
            objects,
            JobIdentity(job),
            job.flags(),
            job.shortcuts,
            settings.inherited_by_fork(),
            inherited,
            descriptors.offsets(inherited, updated_files),
            stale_memory.StaleMemory(),
        )

    def _change_around(self, job: Job) -> str | None:
        """In anything but the job's objects."""
        at_fork = self._at_fork
        if at_fork is None or at_fork.objects is None or at_fork.flags != job.flags():
            return "the workers were forked for another job"
        if at_fork.change or at_fork.memory.was_freed():
            return at_fork.change or stale_memory.REASON
        if changed := settings.first_difference(at_fork.settings, settings.inherited_by_fork()):
            return f"{changed} changed"
        if self._note_births(self._dispatcher.dead_workers()):
            return "idle workers had exited"
        if not self._is_promised and hdf5.writable_files():
            return "an HDF5 file is open for writing"
        try:
            shared = descriptors.still_shared(at_fork.inherited)
        except Declined as why:
            return str(why)
        self._to_send_back = dict.fromkeys(range(self.capacity), shared)
        if at_fork.shortcuts != job.shortcuts:
            return "the dataset's files, or the shortcuts for it, changed"
        if self._is_promised and at_fork.job != JobIdentity(job):
            return "collate_fn or worker_init_fn was replaced"
        return None

    def _audit(self) -> str | None:
        """Ask for what the workers have checked since the last pass, and take spares if need be."""
        if self._needs_audit and not self.has_unused_workers:
            if problem := self._handshake(Kind.END, b"", END_WAIT_S):
                self.dismiss(problem)
                self.prepare_next_pass()
            return None if self.size else problem
        return None

    def _put_workers_aside(self, reason: str) -> None:
        """Dismiss them only once a batch has come: an exit takes as much CPU time as a fork."""
        if self.size:
            if self._at_fork and self._at_fork.objects:
                self._examiner.note_failure(reason, self._at_fork.objects.graph.tape.cost_s)
            self._set_aside.append(self._crew())
            self._workers, self._unborn = {}, set()
            self._start_over(reason)

    def _see_out_earlier_workers(self) -> None:
        while self._set_aside:
            self._set_aside.pop().see_out(wait_s=0)

    def _retire_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.retire()
            self._drop_spares()
            if helper.is_done():  # Otherwise it is reaped with its last worker.
                reap([Child(helper.workers(range(1))[0])], 0, lambda: None)

    def _stop_workers(self, wait_s: float) -> None:
        if self.closed:
            self._retire_helper()
            self._at_fork = self.old_pages = None
        self._see_out_earlier_workers()
        self._unborn.clear()
        super()._stop_workers(wait_s)

    # Idle

    def processes(self) -> int:
        return self.size + bool(self._helper)

    def held_bytes(self) -> dict[str, int]:
        objects = self._at_fork.objects if self._at_fork else None
        return super().held_bytes() | {
            "snapshot": objects.size_bytes() if objects else 0,
            "old pages": self.old_pages.size_bytes if self.old_pages and self.size else 0,
        }

    def hear_of_rest(self) -> bool:
        has_answered = super().hear_of_rest()
        if self.old_pages and self.old_pages.is_much(self._own_bytes or 0):
            self._own_bytes = 0
            if not self.has_unused_workers:
                self.dismiss(_COPIED_MUCH)
                self.prepare_next_pass()
        return has_answered

    # Forking

    def _start_spares(self, crew: Crew, count: int, doubt: str | None) -> None:
        at_fork, helper = self._at_fork, self._helper
        doubt = None if doubt == _ADDED_LATE else doubt  # That says nothing about the next pass.
        if at_fork and helper and helper.can_fork(count):
            if self._examiner.unseen or at_fork.change or doubt == stale_memory.REASON:
                return
            with self._preparing(crew, RESIDENT, range(count), doubt, True) as workers:
                forked = helper.fork([worker.process for worker in workers])
                self._enrol(crew, range(count), workers, forked)

    def _take_on(self, spares: Crew) -> None:
        super()._take_on(spares)
        self._unborn = set(self._workers)

    def dismiss(self, reason: str) -> None:
        super().dismiss(reason)
        if reason == stale_memory.REASON:  # The fork helper holds that memory too.
            self._retire_helper()

    def _launch_more(self, size: int) -> None:
        numbers, stays = range(self.size, size), isinstance(self._undo, Original) and not self.size
        if len(numbers) < 2 - stays or cpython.fork_helper_obstacle():
            return super()._launch_more(size)
        crew, starts_idle = self._crew(), self._plan is None
        with (
            self._forking(numbers) as inheritance,
            self._preparing(crew, inheritance, numbers, None, starts_idle) as workers,
        ):
            flush_streams()
            planned = [
                WorkerToFork(it.process, it.link.close_our_ends, it.link.close_their_ends)
                for it in workers
            ]
            with system.starting_worker(signal.valid_signals()):
                helper = ForkHelper(planned, inheritance if stays else None)
                self._enrol(crew, numbers, workers, helper.workers(range(len(numbers))))
                self._helper = helper if stays else self._helper
                self._unborn, self.size = {*self._unborn, *numbers}, size

    def _launch(self, worker: int) -> None:
        self._unborn.discard(worker)
        with self._forking([worker]) as inheritance:
            make_host = partial(ForkedHost, inheritance, Role(None, self._plan is None, True))
            prepared = self._prepare_worker(self._crew(), worker, make_host)
            self._start_process(self._crew(), worker, prepared)

    @contextlib.contextmanager
    def _preparing(
        self, crew: Crew, inheritance: Any, numbers: range, doubt: str | None, starts_idle: bool
    ) -> Iterator[list[Worker]]:
        workers: list[Worker] = []
        try:
            for number in numbers:
                # The last worker's first batch is the least urgent.
                role = Role(doubt, starts_idle, minds_memory=number == numbers[-1])
                make_host = partial(ForkedHost, inheritance, role)
                workers.append(self._prepare_worker(crew, number, make_host))
            yield workers
        finally:
            for number, worker in zip(numbers, workers, strict=False):
                worker.link.close_their_ends() if number in crew.workers else worker.hang_up()

    @staticmethod
    def _enrol(
        crew: Crew, numbers: range, workers: list[Worker], forked: list[ForkedWorker]
    ) -> None:
        for number, worker, process in zip(numbers, workers, forked, strict=True):
            worker.note_started(process)
            crew.workers[number] = worker
            crew.dispatcher.watch(number, process.fork_helper.pid)

    @contextlib.contextmanager
    def _forking(self, numbers: Sequence[int]) -> Iterator[Inheritance]:
        job, at_fork = self._job, self._at_fork
        assert job is not None and at_fork is not None
        thread_pools.warn_if_unknown()
        hdf5.flush(writable := hdf5.writable_files())
        for number in numbers:
            self._to_send_back.pop(number, None)
        files = at_fork.inherited, at_fork.offsets
        with _one_fork_at_a_time:
            # A collection in the child would copy every page that holds an object of the parent's,
            # and could close what the parent has yet to collect. So it starts with none due.
            collects = gc.isenabled()
            gc.disable()
            try:
                yield Inheritance(job, self._undo, *files, at_fork.memory, writable, collects)
            finally:
                if collects:
                    gc.enable()

    def _note_births(self, dead: list[int]) -> list[int]:
        """Watch each worker in the place of its fork helper. Returns those that are really dead."""
        for worker in list(self._unborn):
            process = self._workers[worker].process
            if process.pid:
                self._dispatcher.watch(worker, process.pid)
                self._unborn.discard(worker)
                dead = [other for other in dead if other != worker]
            if process.exitcode is not None and not process.pid and worker not in dead:
                dead.append(worker)
        return dead

    # A pass

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        numbers = self._to_send_back.pop(worker, [])
        known = self._examiner.functions if self.pass_start.way == "spares" else ()
        self._send_with(worker, Kind.BEGIN, (plan, Extras(numbers, known)), numbers)

    def _send_task(self, worker: int, position: int, body: bytes) -> None:
        if self._sent is not None and len(self._sent) < _MOST_REDONE_TASKS:
            self._sent.append((worker, position, body))
        super()._send_task(worker, position, body)

    def pause(self) -> None:
        self._job = None
        for worker in range(self.size):
            self._dispatcher.send(worker, Kind.PAUSE, 0, b"")

    def resume(self, job: Job) -> bool:
        if self._change_around(job):
            return False
        self._job = job
        for worker in range(self.size):
            numbers = self._to_send_back.pop(worker)
            self._send_with(worker, Kind.RESUME, numbers, numbers)
        return True

    def rewind(self, plan: PassPlan, timeout_s: float | None) -> str | None:
        self._sent = None  # Persistent workers are meant to miss the parent's changes.
        return super().rewind(plan, timeout_s)

    def _hear(self, note: Any) -> None:
        if isinstance(note, descriptors.ReadOn):
            return self._read_on.append(note)
        if isinstance(note, Findings):
            self._examiner.hear(note)
            self._needs_audit |= note.needs_audit
        super()._hear(note)

    def collect(self, timeout_s: float) -> list[int]:
        dead = super().collect(min(timeout_s, _BIRTH_POLL_S) if self._unborn else timeout_s)
        has_news = self._examiner.news or self._examiner.unseen
        if has_news and self._sent is not None and self._redo_if_stale():
            return []
        if self.inbox and self._set_aside:
            self._see_out_earlier_workers()
        return self._note_births(dead) if self._unborn else dead

    def may_redo(self) -> bool:
        return self._sent is not None

    def _redo_if_stale(self) -> bool:
        """A function has run for the first time, in workers that are older than this pass."""
        at_fork, job, plan, sent = self._at_fork, self._job, self._plan, self._sent
        if not (at_fork and at_fork.objects and job and plan) or sent is None:
            return False
        if not (change := self._cover_news(at_fork.objects)):
            return False
        at_fork.change, self._sent = change, None
        self.abort(change)
        if len(sent) >= _MOST_REDONE_TASKS:
            raise StalePass(change, f"it has had over {_MOST_REDONE_TASKS:,} batches")
        if not at_fork.objects.graph.is_unchanged(_roots(job)):
            raise StalePass(change, "the dataset, or what its code names, has changed during it")
        self.begin(job, plan, max(plan.num_workers, self._wanted, *(at + 1 for at, *_ in sent)))
        self._recorder.note_redone(self.pass_start)
        for task in sent:  # Also those that were answered, so that the same numbers are drawn.
            self._send_task(*task)
        return True

    def end(self, is_last: bool = False) -> None:
        self._sent = None
        super().end(is_last)
        notes, self._read_on = self._read_on, []
        if notes and (at_fork := self._at_fork):
            at_fork.change = descriptors.follow_lone_readers(at_fork.inherited, notes)
        if self._received >= _MOST_REDONE_TASKS and self._at_fork and not self._is_promised:
            self._at_fork.change = "a pass as long as the last could not be redone"


def _no_answer(question: object) -> None:
    return None
