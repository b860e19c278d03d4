"""Gives torchdata's StatefulDataLoader our workers, ring and shortcuts under `patch()`.

Each iterator here holds one of torchdata's, which decides everything, and does its loading for it.
"""

import dataclasses
import functools
import itertools
import weakref
from collections import deque
from typing import Any

from torch.utils.data import IterableDataset

from fastloader import _core
from fastloader.compat import torch_internals, torchdata_internals
from fastloader.compat.torchdata_internals import Opening, Report, Unreported, WorkerState
from fastloader.epoch.arguments import Loader, options_of
from fastloader.epoch.base import Iterator
from fastloader.epoch.inline import inline_fetcher
from fastloader.epoch.lanes import Lane, job_of, lane_for, left_to_torch
from fastloader.epoch.pooled import PooledIterator
from fastloader.epoch.schedule import Task
from fastloader.epoch.session import Session
from fastloader.loader import DataLoader
from fastloader.pool.base import Pool
from fastloader.pool.fetch import Fetcher, StreamFetcher, make_fetcher
from fastloader.pool.job import PassPlan
from fastloader.survey.holdings import Survey
from fastloader.transport.delivery import PendingBatch


@functools.cache
def counterpart(theirs: Any) -> type:
    """Makes the class that has our iterators, and all else from StatefulDataLoader."""

    class StatefulDataLoader(theirs, DataLoader):
        def _get_iterator(self) -> Any:
            if not torchdata_internals.is_holding_first_pass(self):
                # The new one is about to replace it, and can have its workers if it goes first.
                object.__setattr__(self, torch_internals.PERSISTENT_ITERATOR, None)
            return DataLoader._get_iterator(self)

        def _fastloader_iterator(self) -> Any:
            session = self._session
            survey = session.survey(self)
            if reason := _left_to_torchdata(self):
                session.leave_to_torch(self, reason)
                return theirs._get_iterator(self)
            if self.num_workers == 0:
                return _Inline(self, session, survey)
            self.check_worker_number_rationality()
            return _Pooled(self, session, survey)

        def close(self) -> None:
            """Stops all workers. The last iterator stays, since it has the position."""
            if torchdata_internals.is_holding_first_pass(self):
                self.load_state_dict(self.state_dict())
            self._session.close()

    return StatefulDataLoader


def _left_to_torchdata(loader: Loader[Any]) -> str | None:
    options = options_of(loader)
    if isinstance(loader.dataset, IterableDataset) and not loader.num_workers:
        return "StatefulDataLoader reads a stream itself when there are no workers"
    if loader._is_tuned or options.worker_mode == "thread" or options.reuse_workers == "always":
        return "StatefulDataLoader needs a set number of workers, each with its own state"
    return left_to_torch(loader) or torchdata_internals.obstacle()


class _Nesting(torchdata_internals.Names, Iterator):
    _draws = False

    @property
    def batches_given(self) -> int:
        return int(self.inner._num_yielded)

    @batches_given.setter
    def batches_given(self, count: int) -> None:
        if self.inner is not None:
            self.inner._num_yielded = count

    @property
    def sampler_iterator(self) -> Any:
        return self.inner._sampler_iter

    @sampler_iterator.setter
    def sampler_iterator(self, indices: Any) -> None:
        if self.inner is not None:
            self.inner._sampler_iter = indices

    def _open_pass(self, *arguments: Any) -> None:
        super()._open_pass(*arguments)
        self._has_marks, self._reported_length = False, None  # Those are for torchdata to mind.
        self._delivery.summarise = None


class _Inline(_Nesting):
    def __init__(self, loader: Loader[Any], session: Session, survey: Survey) -> None:
        started = session.recorder.mark()
        super().__init__(loader, session, None)
        self.inner = torchdata_internals.make_iterator(loader, None)
        self._open_pass(loader, None, self.base_seed)
        fetcher, recorder = inline_fetcher(loader, session, survey, None), session.recorder
        numbers = itertools.count()

        def fetch(indices: Any) -> Any:
            batch = fetcher.fetch(indices, timing := _core.Timing())
            recorder.add_work(timing, indices, not next(numbers))
            return batch

        torchdata_internals.fetch_with(self.inner, fetch)
        recorder.add_startup(started)

    def rewind(self, loader: Loader[Any]) -> None:
        self._open_pass(loader, None, self.base_seed)
        self.inner._reset(loader)

    def _next_batch(self) -> Any:
        batch = torchdata_internals.next_of_map(self.inner)
        return batch if self._delivery.is_plain else self._delivery.deliver_now(batch)


class _Feed:
    """Stands for a pass's Order. It has the tasks that torchdata has handed over."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[int, Any, int]] = deque()

    def take(self) -> tuple[int, Any, int] | None:
        return self.waiting.popleft() if self.waiting else None

    def is_exhausted(self) -> bool:
        return False


class _Pooled(_Nesting, PooledIterator):
    _order: Any

    def _begin_first(self, loader: Loader[Any], resume: None, survey: Survey) -> None:
        self._in_order = False  # torchdata sorts the answers.
        self._max_restarts = 0  # A new worker would lack the dead one's state.
        self._starting = loader, survey
        try:
            self.inner = torchdata_internals.make_iterator(loader, weakref.proxy(self))
        except BaseException:
            self._release()
            raise
        finally:
            del self._starting  # The loader will hold this iterator.

    def begin(self, base_seed: int) -> None:
        self._begin(self._starting[0], None, base_seed, self._starting[1])

    def rewind(self, loader: Loader[Any]) -> None:
        super().rewind(loader)
        self.inner._reset(loader)

    def _choose_lane(self, loader: Loader[Any], survey: Survey) -> Lane:
        lane = super()._choose_lane(loader, survey)
        if lane.job.source and torchdata_internals.has_state(loader.dataset):
            return lane_for(loader, job_of(loader), "the dataset has a state_dict")
        return lane

    def _adapt(self, plan: PassPlan) -> PassPlan:
        self._has_news = not self._lane.job.source
        return dataclasses.replace(
            plan, is_stream=False, watches_for_repetition=False, fetcher=_ReportingFetcher
        )

    def _new_order(self, loader: Loader[Any]) -> Any:
        self._positions, self._tags = itertools.count(), dict[int, Any]()
        self._answered: deque[tuple[int, Any, None, None, Report]] = deque()
        return _Feed()

    def send(self, worker: int, request: Any, tag: Any) -> None:
        if not self._has_news:  # Native workers have no state, and take only indices.
            if type(request) is Opening:
                state = torchdata_internals.whole_state(worker, self.dataset)
                return self._answered.append((worker, (tag[0], False), None, None, Report(state)))
            request = request.indices if type(request) is Unreported else request
        self._tags[position := next(self._positions)] = tag
        self._order.waiting.append((position, request, worker))
        self._top_up()

    def receive(self) -> tuple[int, Any, Any, Exception | None, Report]:
        if self._answered:
            return self._answered.popleft()
        if not self._schedule.tasks:
            self._fail("A batch was lost to an interrupt. Call iter() again.", "it was interrupted")
        task = self._next_task()
        try:
            batch = self._hand_over(task)
        except Exception as error:
            return task.worker, self._tags.pop(task.position), None, error, Report()
        return task.worker, self._tags.pop(task.position), batch, None, task.news or Report()

    def _receive(self, pool: Pool, message: _core.Message, task: Task) -> PendingBatch:
        task.indices = task.indices.indices if type(task.indices) is Unreported else task.indices
        return super()._receive(pool, message, task)

    def _note_received(self, task: Task) -> None:
        pass

    def _release_if_idle(self) -> None:
        pass  # Only between two batches is it known that torchdata has no more to send.

    def _next_batch(self) -> Any:
        with self._lock:
            if self._failure:
                raise RuntimeError(self._failure)
            if self._is_shut_down:
                raise StopIteration
            try:
                return next(self.inner)
            finally:
                self._progress.finished = self._finished
                if (self._finished or not self._schedule.tasks) and not self._keeps_state():
                    self._release()


class _ReportingFetcher(Fetcher):
    """Does in a worker of ours what torchdata's would: loads its state, and reports it."""

    has_news = True
    _inner: Fetcher
    _has_ended: bool

    def fetch(self, indices: Any, timing: _core.Timing) -> Any:
        if type(indices) is Opening:
            return self._open(indices)
        if self._has_ended:
            self._report = Report(is_idle=True)
            return None
        wants_state, batch = type(indices) is not Unreported, None
        try:
            batch = self._inner.fetch(indices if wants_state else indices.indices, timing)
        except StopIteration:
            if not self._job.iterable:
                raise
            self._has_ended = True
        state = self._state.news(self._stream()) if wants_state or self._has_ended else None
        self._report = Report(state, self._has_ended)
        return batch

    def _open(self, opening: Opening) -> None:
        self._state, self._has_ended = WorkerState(opening, self._job.dataset), False
        self._inner = make_fetcher(self._job, self._port, None, is_fresh=True)
        if stream := self._stream():
            self._state.load_iterator(stream[0])
        self._report = Report(self._state.news(stream))

    def _stream(self) -> tuple[Any, bool] | None:
        return self._inner.stream() if isinstance(self._inner, StreamFetcher) else None

    def news(self) -> Report:
        return self._report
