"""The iterator for num_workers > 0. It leases a pool from its first task to its last result."""

import dataclasses
import pickle
import threading
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

from fastloader import _core
from fastloader._core import Kind
from fastloader.compat import torch_internals
from fastloader.epoch import autotune, hooks, trouble
from fastloader.epoch.arguments import Loader, options_of
from fastloader.epoch.base import Iterator
from fastloader.epoch.lanes import Lane
from fastloader.epoch.persistence import ChangeWatch
from fastloader.epoch.redoing import FirstAnswers
from fastloader.epoch.schedule import Schedule, Task
from fastloader.epoch.session import Session, forget_reads
from fastloader.epoch.worker_handles import WorkerHandle
from fastloader.pool import exit, idle
from fastloader.pool.base import Opening, Pool, StalePass
from fastloader.pool.job import PassPlan
from fastloader.randomness.seeds import derive_seed, next_pass_seed
from fastloader.resume.progress import Order, new_order
from fastloader.resume.restore import Resume
from fastloader.resume.streams import StreamPosition
from fastloader.stats.recorder import PassStart
from fastloader.survey.holdings import Survey
from fastloader.system import resources
from fastloader.transport import sharing
from fastloader.transport.delivery import PendingBatch

# Without a timeout, a wait this long gets one warning with the worker's stack.
LONG_WAIT_S = 60.0
_FAILED_TO_START = "The DataLoader failed to start this pass. Call iter() again."
_RESET_ANEW = (
    "The DataLoader's iterator was reset when it could no longer keep its workers, so these start "
    "anew, with other seeds than torch's. Pass persistent_workers=True to keep them."
)


class PooledIterator(Iterator, torch_internals.WithWorkers):
    _pool: Pool | None = None
    _schedule: Schedule

    def __init__(self, loader: Loader[Any], session: Session, survey: Survey) -> None:
        started = session.recorder.mark()
        resume = session.bookmark.take_resume(loader)
        self._ahead = session.loading_ahead(loader)
        super().__init__(loader, session, resume)
        self._first_indices = None  # As in torch, it is made and not used.
        if not loader.prefetch_factor:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
            )
        self._prefetch, self._in_order = loader.prefetch_factor, loader.in_order
        self._timeout_s, self._max_restarts = loader.timeout, options_of(loader).max_restarts
        self._is_persistent = loader.persistent_workers
        self._tuner = session.tuner(loader)
        self._is_auto = isinstance(loader.num_workers, autotune.AutoWorkers)
        self._lock = threading.RLock()
        self._change_watch: ChangeWatch | None = None
        with self._lock:  # Another thread's iter() may ask for the pool as soon as it is leased.
            self._begin_first(loader, resume, survey)
        self._recorder.add_startup(started)

    def _begin_first(self, loader: Loader[Any], resume: Any, survey: Survey) -> None:
        self._begin(loader, resume, self.base_seed, survey)

    def rewind(self, loader: Loader[Any]) -> None:
        started = self._recorder.mark()
        with self._lock:
            resume, survey = self._session.bookmark.take_resume(loader), None
            if self._pool and (self._pool.closed or not self._pool.is_ours()):
                self._pool = None
            if resume or self._failure or not (self._keeps_state() or self._may_go_on()):
                self._release()
                survey = self._session.survey(loader)
            else:  # Persistent workers share their readers' caches with us.
                forget_reads()
            self._begin(loader, resume, next_pass_seed(self._progress.pass_seed), survey)
        self._recorder.add_startup(started)

    def _may_go_on(self) -> bool:
        """torch's workers outlast a rewind in mid-pass, also if they are not persistent."""
        if self._is_persistent:
            return False
        if self._pool and not (self._pool.may_redo() or self._order.is_exhausted()):
            return True
        self._session.warn_once("reset", _RESET_ANEW)
        return False

    def __del__(self) -> None:
        if self._pool is not None:
            self._release()

    # What other projects do to torch's iterator

    @property
    def worker_handles(self) -> list[WorkerHandle]:
        return [WorkerHandle(self, number) for number in range(self._schedule.workers)]

    def has_workers(self) -> bool:
        """Tells whether torch's would be alive. Ours may have been given back already."""
        is_closed = self._pool is not None and self._pool.closed
        is_over = self._progress.finished and not self._is_persistent
        return not (self._is_shut_down or self._failure or is_closed or is_over)

    def leased_pool(self) -> Pool | None:
        pool = self._pool
        return pool if pool and pool.is_ours() and not pool.closed else None

    def shut_down(self, at_once: bool = False) -> None:
        """Ends the pass, and leaves the loader no idle worker."""
        self._is_shut_down = True
        self._session.keeper.release()
        if self._lock.acquire(blocking=False):
            try:
                self._is_hung |= at_once
                self._release()
                self._schedule, self._deferred = Schedule(self._schedule.workers, 0, True, 0), False
            finally:
                self._lock.release()
        elif pool := self._pool:  # Another thread is waiting for a batch, and gets an error.
            pool.close()

    def _replace_indices(self, indices: Any) -> None:
        if self._order.is_exhausted() and not self._is_persistent:
            raise RuntimeError(
                "This pass has drawn its last indices and may have given up its workers, so it "
                "cannot take more. Pass persistent_workers=True, or call iter() again."
            )
        super()._replace_indices(indices)

    # Starting and ending a pass

    def _begin(
        self, loader: Loader[Any], resume: Resume | None, seed: int, survey: Survey | None
    ) -> None:
        """It has no survey if persistent workers go on with the job that they have."""
        self._open_pass(loader, resume, seed)
        progress, session = self._progress, self._session
        self._failure: str | None = None
        self._restarts_left, self._is_hung = self._max_restarts, False
        self._unproven: set[int] = set()
        self._heard_from: set[int] = set()
        self._deferred = self._is_shut_down = False
        if survey is not None:
            self._lane = self._choose_lane(loader, survey)
        workers = session.worker_count(loader) if self._tuner or not self._pool else self._pool.size
        self._is_stream = self._has_news = self._lane.job.iterable
        base_seed = progress.base_seed
        if progress.received and not self._is_stream:
            # Not the numbers of the pass's first batches again.
            base_seed = derive_seed(base_seed, -3 - progress.received)
        plan = PassPlan(
            workers,
            base_seed,
            progress.pass_seed,
            self._is_stream,
            bool(self._tuner),
            dict(progress.streams),
            resources.usual_cpus() if self._in_order else None,
            self._lane.spec.has_own_copies and session.repetition.watches_next_pass(workers),
            self._is_persistent,
        )
        self._plan = self._adapt(plan)
        self._schedule = Schedule(workers, self._prefetch, self._in_order, progress.next_worker)
        self._first_answers = FirstAnswers(workers)
        checks_guess = False
        try:
            if self._pool is not None:
                self._rewind_workers(self._pool, loader)
            elif hooks.current.may_go_unread():
                self._deferred = True
            elif session.keeper.has_guessed(self._lane.spec):
                checks_guess = True  # Against the first tasks, so they are drawn first.
            elif session.keeper.is_fully_booked(self._lane.spec) and self._lane.spec.pickles_job:
                self._defer()
            else:
                self._lease()
            self._order = resume.order if resume else self._new_order(loader)
            self._top_up()
            if checks_guess:
                self._lease()
        except BaseException:
            self.abandon(session, _FAILED_TO_START)
            exit.end_daemon_thread()
            raise

    def _choose_lane(self, loader: Loader[Any], survey: Survey) -> Lane:
        return self._session.lane(loader, survey)

    def _adapt(self, plan: PassPlan) -> PassPlan:
        return plan

    def _new_order(self, loader: Loader[Any]) -> Order:
        return new_order(loader, self._progress)

    def _defer(self) -> None:
        """Frameworks make the next iterator just before dropping the last, so its pool may yet
        come free. Pickling now keeps the dataset as it is at iter()."""
        from fastloader.pool.shipment import ship

        job = self._lane.job
        job.shipments, self._deferred = ship(job, self._plan.num_workers), True

    def _lease(self) -> Pool:
        self._pool = pool = self._session.keeper.lease(self._lane.spec, self, self._is_persistent)
        self._unproven = set(range(pool.size))
        if self._ahead.open(
            pool, self._lane.job, Opening(self._plan, self._schedule.assignments())
        ):
            self._unproven.clear()
        self._deferred = False
        self._recorder.pass_starts.append(pool.pass_start)
        self._delivery.connect(pool.receiver)
        if self._keeps_state() and pool.sees_a_copy:
            self._change_watch = ChangeWatch(self._lane.job.dataset)
        self._recorder.describe_pool(pool.lane, self._lane.description, self._schedule.workers)
        return pool

    def _rewind_workers(self, pool: Pool, loader: Loader[Any]) -> None:
        if self._change_watch and (warning := self._change_watch.warning()):
            self._session.warn_once("persistent", warning)
        why = "persistent_workers=True" if self._is_persistent else "the iterator was reset"
        self._recorder.pass_starts.append(PassStart("kept", why))
        pool.receiver.recycle()
        pool.grow(self._schedule.workers)
        if problem := pool.rewind(self._plan, self._timeout_s):
            self._fail(
                f"{problem}. persistent_workers=True promised its state, which is lost; "
                "the next iter() starts new workers."
            )

    def _keeps_state(self) -> bool:
        return self._is_persistent and self._pool is not None and self._pool.has_state

    def release_if_complete(self) -> None:
        """Give up the pool if all results have come, though the user has yet to ask for them."""
        if self._lock.acquire(blocking=False):
            try:
                if self._pool and not (self._failure or self._pool.closed):
                    self._pool.collect(0)
                    self._absorb(self._pool)
                    self._release_if_idle()
            except StalePass as stale:  # It is for this iterator's next(), not for our caller.
                self.abandon(self._session, str(stale))
            finally:
                self._lock.release()

    def _release_if_idle(self) -> None:
        schedule = self._schedule
        if not schedule.awaited and (self._order.is_exhausted() or schedule.is_dry()):
            if self._tuner:
                self._tuner.pause()
            if not self._keeps_state():
                self._release()

    def _release(self) -> None:
        keeps_state = self._keeps_state()
        pool, self._pool = self._pool, None
        if pool is None or not pool.is_ours():
            return
        self._delivery.disconnect()
        self._lane.job.shipments = None
        if self._is_hung:
            pool.abort("a worker hung")
        self._session.keeper.give_back(pool, not keeps_state, self._guess_next_pass)

    def _guess_next_pass(self, pool: Pool) -> None:
        if not self._failure:
            self._ahead.begin_next(pool, self._lane.job)

    def abandon(self, session: Session, reason: str) -> None:
        """Frees the workers now, if they are that session's. A later `next()` raises the reason."""
        if session is self._session:
            self._failure = reason
            self._release()

    def _fail(self, text: str, reason: str = "a worker had died") -> NoReturn:
        self._failure = text
        if self._pool is not None:
            self._pool.dismiss(reason)
        self._release()
        raise RuntimeError(text)

    # One batch

    def _next_batch(self) -> Any:
        return self._hand_over(self._next_task())

    def _next_task(self) -> Task:
        with self._lock:
            if self._failure:
                raise RuntimeError(self._failure)
            schedule, delivery, entered = self._schedule, self._delivery, perf_counter()
            if not delivery.is_plain:
                delivery.recycle()
            task = schedule.next_ready()
            if task is None or not delivery.is_plain:
                try:
                    task = self._wait()
                except StalePass as stale:
                    self._fail(str(stale), "the last pass could not be redone")
                self._await_pinning(task)
            waited_s = perf_counter() - entered
            self._warn_of_repetition()
            schedule.pop()
            self._note_received(task)
            if self._pool is not None and not self._pool.closed:
                if self._tuner:
                    self._tune(self._tuner, self._pool, task, waited_s)
                self._top_up()
                self._session.watch_memory(self._pool)
                if not self._yielded:  # Not sooner, or they would hold up the first batch.
                    idle.ask_others_to_rest(self._pool)
                if self._order.is_exhausted():
                    self._pool.note_last_task()
                    if self._ahead.is_on:  # The next pass starts once this one lets go.
                        self._pool.collect(0)
                        self._absorb(self._pool)
                self._release_if_idle()
            if idle.resting:
                idle.hear_the_resting()
        return task

    def _note_received(self, task: Task) -> None:
        self._order.confirm(task.position)
        if task.news:
            before = self._progress.streams.get(task.worker) or StreamPosition()
            self._progress.streams[task.worker] = dataclasses.replace(before, **task.news)
            self._progress.next_worker = task.worker + 1

    def _warn_of_repetition(self) -> None:
        if (check := self._session.repetition).warning:
            self._session.warn_once("repetition", check.take_warning(self._is_auto))

    def _await_pinning(self, task: Task) -> None:
        if task.pending and not task.pending.is_pinned_within(self._timeout_s or None):
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout_s} seconds. The batch has come, and is "
                "being copied into pinned memory."
            )

    def _hand_over(self, task: Task) -> Any:
        pending, task.pending = task.pending, None
        assert pending is not None
        if pending.error is not None:
            try:
                raise pending.error
            finally:
                pending.error = None  # Or the traceback and this frame would hold each other.
        if self._delivery.is_plain:
            if sharing.are_moved:
                sharing.move_now(pending.batch)
                self._recorder.note_copied("the program sends batches to other processes")
            return pending.batch
        started = self._recorder.clock()
        batch = self._delivery.open(pending)
        if (following := self._schedule.next_ready()) and following.pending:
            self._delivery.send_ahead(following.pending)
        self._recorder.totals.unpack_s += self._recorder.clock() - started
        return batch

    def _top_up(self) -> None:
        schedule, order = self._schedule, self._order
        if self._tuner:
            order.draw_ahead(autotune.LOOKAHEAD)
        while schedule.has_room() and (drawn := order.take()):
            try:
                task = schedule.assign(*drawn)
                if self._pool is not None:
                    self._pool.send(task.worker, task.position, task.indices)
            except BaseException as error:
                self._failure = f"The indices of a batch could not be sent to a worker: {error!r}"
                raise
        if self._ahead.is_on and order.is_exhausted():
            self._ahead.note_last_task()

    def _wait(self) -> Task:
        """Returns the next task once it is complete. Raises StopIteration if there is none."""
        schedule, quiet_since = self._schedule, perf_counter()
        limit_s = self._timeout_s or LONG_WAIT_S
        while schedule.awaited:
            pool = self._lease_late() if self._deferred else self._pool
            if pool is None or pool.closed or not pool.is_ours():
                self._fail_without_pool()
            is_ready = schedule.next_ready() is not None
            left_s = 0 if is_ready or pool.inbox else quiet_since + limit_s - perf_counter()
            try:
                dead = pool.collect(left_s)
            except (OSError, RuntimeError) as error:
                self._fail(f"A batch could not be received from a worker: {error}")
            if pool.inbox or dead:
                quiet_since = perf_counter() if pool.inbox else quiet_since
                self._absorb(pool)
                for worker in dead:
                    self._bury(pool, worker)
            if task := schedule.next_ready():
                self._is_hung = False
                return task
            if perf_counter() - quiet_since >= limit_s and not pool.closed:
                self._report_silence(pool)
                quiet_since = perf_counter()
        if task := schedule.next_ready():
            return task
        self._progress.finished = True
        self._deferred = False
        if not self._keeps_state():
            self._release()
        self._warn_of_repetition()  # Short streams are judged only once they have ended.
        raise StopIteration

    def _lease_late(self) -> Pool:
        try:
            return self._lease()
        except BaseException:
            self.abandon(self._session, _FAILED_TO_START)
            raise

    def _fail_without_pool(self) -> NoReturn:
        is_copy = self._pool is not None and not self._pool.is_ours()
        self._pool = None
        self._fail(
            "This iterator belongs to the process that made it. Call iter() again in this one."
            if is_copy
            else "The DataLoader was closed during this pass. Call iter() again to start another."
        )

    def _absorb(self, pool: Pool) -> None:
        """Turn messages into pending batches. Each leaves the inbox last, in case of Ctrl-C."""
        schedule, inbox = self._schedule, pool.inbox
        while inbox:
            message = inbox[0]
            task = schedule.tasks.get(message.position)
            if task is not None and task.pending is None:
                if message.kind is Kind.EXHAUSTED:
                    schedule.end_stream(task)
                    self._order.confirm(task.position)
                    self._top_up()
                else:
                    schedule.complete(task, self._receive(pool, message, task))
            elif self._is_stream:
                self._first_answers.check(pool, message)
            del inbox[0]
            if message.kind is Kind.ERROR and pool.lane == "native" and schedule.next_ready():
                return  # Each such batch is read again on this thread, so not before its turn.

    def _receive(self, pool: Pool, message: _core.Message, task: Task) -> PendingBatch:
        recorder, started = self._recorder, self._recorder.clock()
        task.timing = message.timing
        try:
            if message.kind is Kind.BATCH:
                body = message.body
                if self._has_news:
                    body, task.news = pickle.loads(body)
                build = partial(pool.unpack, body, task.indices)
                if self._is_stream and pool.may_redo():
                    build = partial(self._first_answers.note, task.position, build)
                pending = self._delivery.accept(message.take_slots(), build)
            else:
                pending = self._delivery.accept([], lambda _: pool.recover(message, task.indices))
        except Exception as error:
            # Without its traceback, whose frames would keep this iterator and its pool leased.
            return PendingBatch(error=_detached(error))
        if message.kind is not Kind.BATCH:
            self._session.note_fallback(pool.cause_of(message))
        recorder.add_work(task.timing, task.indices, task.worker not in self._heard_from)
        recorder.add_overheads(task.timing)
        self._heard_from.add(task.worker)
        recorder.totals.unpack_s += recorder.clock() - started
        return pending

    # When things go wrong, or change

    def _bury(self, pool: Pool, worker: int) -> None:
        tasks = self._schedule.awaited_from(worker)
        if not tasks and self._order.is_exhausted() and not self._is_persistent:
            return
        if worker in self._unproven and not pool.has_begun(worker):
            self._unproven.discard(worker)  # It died while idle, just too late to be noticed.
        elif self._restarts_left and not self._is_stream:
            self._restarts_left -= 1
            self._recorder.note_start("a worker died and was replaced")
        else:
            text = trouble.describe_death(pool, worker, next(iter(tasks), None), self._is_stream)
            if self._max_restarts:
                text += (
                    "\nA stream cannot be redone."
                    if self._is_stream
                    else "\nmax_restarts is used up."
                )
            self._fail(text)
        pool.replace(worker)
        for task in tasks:
            pool.send(worker, task.position, task.indices)

    def _report_silence(self, pool: Pool) -> None:
        task = self._schedule.blocking_task()
        if task is None or not (self._timeout_s or self._session.may_warn("silence")):
            return
        details = trouble.describe_wait(pool, task, self._is_stream, self._lane.spec.lane == "fork")
        if self._timeout_s:
            self._is_hung = True
            raise RuntimeError(f"DataLoader timed out after {self._timeout_s} seconds. {details}")
        text = f"The DataLoader has had no batch for {LONG_WAIT_S:g} seconds. {details}"
        self._session.warn_once("silence", text)

    def _tune(self, tuner: autotune.Tuner, pool: Pool, task: Task, waited_s: float) -> None:
        timing, schedule = task.timing, self._schedule
        work_s = timing.fetch_s + timing.collate_s + timing.pack_s
        tuner.observe(pool, schedule.workers, waited_s, work_s)
        if tuner.workers != schedule.workers:
            pool.grow(tuner.workers)
            # A task given to a worker that is still starting would hold up all after it.
            if all(map(pool.has_begun, range(tuner.workers))):
                schedule.resize(tuner.workers)
                self._recorder.workers = tuner.workers


def _detached(error: BaseException) -> BaseException:
    link: BaseException | None = error
    while link is not None:
        link.__traceback__ = None
        link = link.__cause__ or link.__context__
    return error
