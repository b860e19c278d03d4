"""The loop of a Python worker, in a process or a thread."""

import dataclasses
import math
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from fastloader import _core, system
from fastloader._core import Kind
from fastloader.compat import torch_internals
from fastloader.compat.first_calls import Listening
from fastloader.compat.frames import with_roomy_stack
from fastloader.contract import pass_hooks
from fastloader.handles import lazy
from fastloader.pool import repetition
from fastloader.pool.failures import Failure
from fastloader.pool.fetch import Cancelled, Fetcher, make_fetcher
from fastloader.pool.job import Job, PassPlan, Tell
from fastloader.pool.pace import Pace
from fastloader.randomness import pass_seed
from fastloader.randomness.seeds import derive_seed, seed_batch, seed_worker
from fastloader.reuse.origin import only_seeds
from fastloader.stats.clocks import CpuLaps, clock_without_gc, collected_s, time_the_collector
from fastloader.stats.recorder import WorkerCpus
from fastloader.system import resources
from fastloader.transport.compact import Compact, Compactor
from fastloader.transport.pack import Packer
from fastloader.transport.unpack import Handover

# How often an idle worker asks its host whether it is still wanted.
_IDLE_CHECK_S = 2.0
_RESTS_AFTER_S = 60.0
# After this many of its tasks, a new worker looks for early signs that it will not be kept.
_CLOSE_LOOKS = (2, 16)


class Exiting(NamedTuple):
    """A worker's note that its threads and exit hooks are finishing."""

    task_cpu_s: float


class Rested(NamedTuple):
    """An idle worker's note of the memory that it shares with no other process."""

    own_bytes: int


class Host:
    """Where a worker lives, and how it comes by its job there."""

    is_thread = False
    idle_limit_s = math.inf
    handover: Handover | None = None

    def enter(self, extras: Any, tell: Tell) -> tuple[Job, Sequence[Any]]:
        """Returns the job, and the classes and functions that came with it by value."""
        raise NotImplementedError

    def pause(self) -> None:
        """Let go of the parent's descriptors, in a pass that may never be wanted."""

    def resume(self, extras: Any) -> None:
        pass

    def report(self, tell: Tell, looks_closely: bool = False) -> None:
        """Tell what has been seen of the pass. A batch must not arrive before that."""

    def objection(self, tell: Tell, has_failed: bool) -> str | None:
        """Says why the worker must exit, with all that the pass has left in it, if so."""

    def leave(self, close_pass: Callable[[], str | None]) -> str | None:
        """Undo the pass. Returns why the worker must exit after all, if so."""
        return close_pass()

    def audit(self) -> str | None:
        """The slow rest of `leave`, whose answer the consumer asks for at its next pass."""

    def is_outdated(self) -> bool:
        """Tells whether an idle worker had better exit."""
        return False

    def linger(self) -> None:
        """Called between winding up after a pass and the exit."""

    def wind_up(self, close_pass: Callable[[], object]) -> None:
        """Do all that the worker's exit does, short of exiting."""
        close_pass()


@with_roomy_stack
def serve(port: _core.Port, worker: int, host: Host) -> None:
    def tell(note: Any) -> None:
        port.send(Kind.NOTE, 0, pickle.dumps(note), [], _core.Timing())

    time_the_collector()
    current: _WorkerPass | None = None
    pace, reason, tasks = Pace(port, worker), None, 0
    while message := _receive(port, host, current is None):
        kind, position = message.kind, message.position
        if kind is Kind.BEGIN:
            plan, extras = pickle.loads(message.body)
            pace.begin(plan)
            current = _WorkerPass(port, worker, host, plan, extras, tell)
        elif current and kind is Kind.TASK:
            pace.await_task()
            current.work(position, message.body)
            pace.note_task_done()
            if (tasks := tasks + 1) in _CLOSE_LOOKS and not port.cancelled:
                host.report(tell, looks_closely=True)
                tell(WorkerCpus(worker, frozenset(system.affinity())))
        elif current and kind is Kind.REWIND:
            port.send(Kind.DONE, position, b"", [], _core.Timing())
            if not host.is_thread:
                pass_hooks.run()
            plan = pickle.loads(message.body)
            pace.begin(plan)
            current.rewind(plan)
        elif current and kind is Kind.PAUSE:
            host.pause()
        elif current and kind is Kind.RESUME:
            host.resume(pickle.loads(message.body))
        elif kind is Kind.REST:
            system.give_back_freed_memory()
            if worker == 0 and not current:  # Looking takes time, and workers are much alike.
                tell(Rested(system.private_bytes(os.getpid())))
        elif kind is Kind.END:
            ended, current = current, None
            if ended:
                pace.end()
                ended.stop()
                reason = host.objection(tell, ended.has_failed) or host.leave(ended.close)
            if reason:
                tell(Exiting(pace.task_cpu_s))
                host.wind_up(ended.close if ended else int)
                host.report(tell)
            port.send(
                Kind.DONE, position, (reason or "").encode(errors="replace"), [], _core.Timing()
            )
            if reason:
                return host.linger()
            reason = host.audit() if ended else None
    if current:
        current.stop()
    host.wind_up(current.close if current else int)


def _receive(port: _core.Port, host: Host, is_idle: bool) -> _core.Message | None:
    """None when the worker is to exit."""
    if not is_idle or host.is_thread:
        message = port.receive(-1)
    else:
        idle_s = 0.0
        while not (message := port.receive(min(host.idle_limit_s, _IDLE_CHECK_S))):
            idle_s += _IDLE_CHECK_S
            if idle_s >= host.idle_limit_s or host.is_outdated() or resources.is_memory_short():
                break
            if 0 <= idle_s - _RESTS_AFTER_S < _IDLE_CHECK_S:
                system.give_back_freed_memory()
    return message if message and message.kind is not Kind.EXIT else None


class _WorkerPass:
    """One worker from a BEGIN to its END: one pass, or all passes of persistent workers."""

    def __init__(
        self, port: _core.Port, worker: int, host: Host, plan: PassPlan, extras: Any, tell: Tell
    ) -> None:
        self._port = port
        self._worker = worker
        self._host, self._is_thread = host, host.is_thread
        self.has_failed = False
        self._users_code = Listening(not host.is_thread)
        self._cleanup = ExitStack()
        self._packer = Packer(port)
        self._job: Job | None = None
        self._fetcher: Fetcher | None = None
        self._start_error: bytes | None = None
        self._reported = False
        self._plan, self._tell = plan, tell
        self._cpu = CpuLaps()
        try:
            job, known_definitions = host.enter(extras, tell)
            self._packer = Packer(port, known_definitions, host.handover)
            self._job = self._prepare(job, tell)
        except Exception:
            self._start_error = self._describe_error()
        self.rewind(plan, is_first=True)

    def _prepare(self, job: Job, tell: Tell) -> Job:
        plan, stacker = self._plan, self._packer.stacker
        identity = self._worker, plan.num_workers, plan.base_seed + self._worker, job.dataset
        self._cleanup.callback(torch_internals.clear_worker_info, self._is_thread)
        self._cleanup.callback(lazy.close_all)
        has_stock_rules = torch_internals.collates_arrays_as_stock()
        may_compact = job.collate_fn is default_collate and has_stock_rules
        if self._is_thread:
            torch_internals.set_thread_worker_info(*identity)
            if job.collate_fn is default_collate:
                own_rules = dict(torch_internals.collate_registry)
                stacker.adopt_rules(own_rules)
                collate = partial(torch_internals.collate, collate_fn_map=own_rules)
                job = dataclasses.replace(job, collate_fn=collate)
        else:
            self._cleanup.callback(pass_hooks.run)
            torch.set_num_threads(1)
            seed_worker(plan.base_seed, self._worker)
            torch_internals.set_process_worker_info(*identity)
            # In the registry itself, so that a collate_fn that calls default_collate gains too.
            stacker.adopt_rules(torch_internals.collate_registry)
            self._cleanup.callback(stacker.withdraw_rules, torch_internals.collate_registry)
            if job.shortcuts is not None:
                self._cleanup.enter_context(job.shortcuts.patches(tell))
        rules = dict(torch_internals.collate_registry)
        pass_seed.current.value = plan.pass_seed
        # On a thread, a framework's seeding would reset the generators of the model itself.
        if job.worker_init_fn is not None and not (
            self._is_thread and only_seeds(job.worker_init_fn)
        ):
            with Listening(not (self._is_thread or only_seeds(job.worker_init_fn))):
                job.worker_init_fn(self._worker)
        if job.shortcuts is not None:
            job = dataclasses.replace(job, steps=job.shortcuts.steps(job, tell, stacker.empty))
        if may_compact:
            job = dataclasses.replace(job, collate_fn=Compactor(job.collate_fn, rules, stacker))
        return job

    def rewind(self, plan: PassPlan, is_first: bool = False) -> None:
        self._plan, self._reported, self._fetcher = plan, False, None
        self._watch: repetition.Watch | None = None
        pass_seed.current.value = plan.pass_seed
        if self._job is None:
            return
        if plan.watches_for_repetition and self._worker < repetition.WATCHED_WORKERS:
            self._watch = repetition.Watch(self._job.dataset, plan.is_stream, plan.pass_seed)
        try:
            start = plan.streams.get(self._worker)
            with self._users_code:
                if plan.fetcher:
                    self._fetcher = plan.fetcher(self._job, self._port)
                else:
                    self._fetcher = make_fetcher(self._job, self._port, start, is_first)
        except Exception:
            self._start_error = self._describe_error()

    def work(self, position: int, body: bytes) -> None:
        port, timing = self._port, _core.Timing()
        if port.cancelled:
            return
        if self._fetcher is None or self._reported:
            # A stream has endless tasks, so after its end or a failed start it takes no more.
            kind = Kind.EXHAUSTED if self._reported else Kind.ERROR
            self._reported = self._plan.is_stream
            self._answer(kind, position, self._start_error or b"", [], timing)
            return
        pass_seed.current.progress = position, 0
        try:
            if self._plan.seeds_by_batch and not self._is_thread:
                seed_batch(derive_seed(self._plan.pass_seed, position))
            with self._users_code:
                reply = self._load(self._fetcher, pickle.loads(body), timing)
            self._answer(Kind.BATCH, position, *reply, timing)
        except Cancelled:
            pass
        except BaseException as error:
            if not (self._is_thread or isinstance(error, Exception)):
                raise
            if self._plan.is_stream and isinstance(error, StopIteration):
                self._reported = True
                self._end_watch()
                self._answer(Kind.EXHAUSTED, position, b"", [], timing)
            else:
                self._answer(Kind.ERROR, position, self._describe_error(), [], timing)
        finally:
            self._packer.discard()

    def _answer(self, kind: Kind, position: int, *content: Any) -> None:
        self._host.report(self._tell)
        self._port.send(kind, position, *content)

    def _load(
        self, fetcher: Fetcher, indices: Any, timing: _core.Timing
    ) -> tuple[bytes, list[_core.Lease]]:
        collected_before_s = collected_s()
        batch = fetcher.fetch(indices, timing)
        started = clock_without_gc()
        if type(batch) is Compact:
            body, slots = batch.body, batch.slots
        else:
            self._take(batch)
            del batch  # finish() asks whether anything else still holds its tensors.
            body, slots = self._packer.finish()
        if self._watch and self._watch.add_batch(body, slots):
            self._end_watch()
        if fetcher.has_news:
            body = pickle.dumps((body, fetcher.news()), 5)
        timing.pack_s = clock_without_gc() - started
        cpu_s, library_cpu_s, timing.queued_s = self._cpu.lap_if_due()
        if not self._is_thread:  # A thread shares the loop's collector and its CPU clock.
            timing.gc_s = collected_s() - collected_before_s
            timing.cpu_s, timing.library_cpu_s = cpu_s, library_cpu_s
        return body, slots

    def _take(self, batch: Any) -> None:
        try:
            self._packer.take(batch)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise pickle.PicklingError(
                f"The batch cannot be pickled, so it cannot leave the worker: {error}. The cause "
                f"is {self._packer.name_unpicklable(batch)}. Return plain data in its place, or "
                "pass num_workers=0."
            ) from error

    def _end_watch(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            self._tell(watch.fingerprints)

    def _describe_error(self) -> bytes:
        self.has_failed = True
        lane = "thread" if self._is_thread else "process"
        failure = Failure(f"in DataLoader worker {lane} {self._worker}")
        # A class that the consumer cannot look up arrives as its nearest base that it can.
        bases = [kind for kind in failure.wrapper.exc_type.__mro__ if issubclass(kind, Exception)]
        for kind in bases or [RuntimeError]:
            failure.wrapper.exc_type = kind
            with suppress(pickle.PicklingError, AttributeError):
                self._packer.take(failure)
                break
        return self._packer.finish()[0]

    def stop(self) -> None:
        """A stream's `finally` runs here."""
        with self._users_code:
            self._fetcher = None

    def close(self) -> str | None:
        """Returns why the worker is not fit for another pass, if so."""
        self._fetcher = self._job = self._watch = None
        self._packer.discard()
        pass_seed.current.value = None
        try:
            self._cleanup.close()
        except Exception as error:
            return None if self._is_thread else f"closing a handle failed: {error!r}"
        return None
