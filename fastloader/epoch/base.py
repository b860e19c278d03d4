"""What iterators with and without workers share."""

import contextlib
import math
import warnings
from collections import deque
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fastloader.compat import torch_internals
from fastloader.epoch import hooks
from fastloader.epoch.arguments import Loader, options_of
from fastloader.epoch.session import Session
from fastloader.pool.exit import end_daemon_thread
from fastloader.randomness import shuffle
from fastloader.randomness.generators import sparing_generators
from fastloader.resume import marks
from fastloader.resume.progress import Order, Progress
from fastloader.resume.restore import Resume
from fastloader.stats.clocks import CpuLaps, time_the_collector
from fastloader.transport.delivery import Delivery

_CPU_LAP_S = 0.005  # Reading those clocks takes system calls, so not for every quick batch.


class Iterator(torch_internals.IteratorBase):
    """Hands out batches. It must not hold its loader, which holds it if workers persist."""

    _draws = True  # Whether its constructor makes torch's draws.
    _order: Order
    _yielded = _given_before = 0

    def __init__(self, loader: Loader[Any], session: Session, resume: Resume | None) -> None:
        with sparing_generators(loader.generator) if resume else contextlib.nullcontext():
            super().__init__(loader, not shuffle.is_drawn_here(loader), self._draws)
        self._session = session
        self._recorder = session.recorder
        time_the_collector()
        self._delivery = Delivery(self.wants_pinning, options_of(loader).device, session.recorder)
        self._has_marks = isinstance(loader.dataset, IterableDataset)
        self._delivery.summarise = marks.digests_of if self._has_marks else None
        self._progress = Progress()
        self._returned_at: float | None = None
        self._reported_length: int | None = None

    @property
    def batches_given(self) -> int:
        return self._given_before + self._yielded

    @batches_given.setter
    def batches_given(self, count: int) -> None:
        self._given_before = count - self._yielded

    @property
    def sampler_iterator(self) -> Any:
        return self._order.iterator if hasattr(self, "_order") else self._first_indices

    @sampler_iterator.setter
    def sampler_iterator(self, indices: Any) -> None:
        if hasattr(self, "_order"):
            self._replace_indices(indices)
        else:
            self._first_indices = indices

    def _replace_indices(self, indices: Any) -> None:
        self._order.iterator, self._progress.drawn = indices, None

    def _open_pass(self, loader: Loader[Any], resume: Resume | None, seed: int) -> None:
        self._progress = resume.begin(loader) if resume else Progress(seed, seed)
        self._progress.workers = int(loader.num_workers)
        if unused := hooks.current.most_unused():
            self._progress.trail = deque(maxlen=unused)
        self._session.bookmark.progress = self._progress
        self._returned_at, self._yielded = None, 0
        self._given_before = self._progress.batches_received()
        self._reported_length = torch_internals.reported_length(loader)
        self._session.count_pass(loader)
        self._cpu, self._cpu_due_at = CpuLaps(), 0.0

    def restart(self, loader: Loader[Any]) -> None:
        def rewound() -> Iterator:
            self.rewind(loader)
            return self

        # A subclass may call this itself. It then ignores the result, which a framework may wrap.
        hooks.start_pass(loader, self._session, rewound, asks_framework=False)

    def rewind(self, loader: Loader[Any]) -> None:
        raise NotImplementedError

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def _mark(self, batch: Any, progress: Progress) -> None:
        worker, number = progress.latest_of_stream()
        if marks.is_marked(number):
            digests = self._delivery.summary or marks.digests_of(batch)
            latest = marks.with_mark(progress.marks.get(worker, ()), number, digests)
            progress.marks = {**progress.marks, worker: latest}

    def _add_cpu(self) -> None:
        if self._cpu_due_at != math.inf:
            own_s, others_s, queued_s = self._cpu.lap()
            self._recorder.totals.loop_queued_s += queued_s
            self._recorder.totals.loop_cpu_s += own_s
            self._recorder.totals.loop_library_cpu_s += others_s
            self._cpu_due_at = math.inf if self._progress.finished else perf_counter() + _CPU_LAP_S

    def __next__(self) -> Any:
        recorder = self._recorder
        totals, entered = recorder.totals, recorder.mark()
        if self._returned_at is not None:
            totals.consumer_s += entered[0] - self._returned_at
        # Another iterator may have been made since.
        self._session.bookmark.progress = progress = self._progress
        if progress.trail is not None:
            progress.trail.append(progress.copy(exact=False))
        try:
            if torch_internals.is_profiling():
                with torch.autograd.profiler.record_function(self.profile_name):
                    batch = self._next_batch()
            else:
                batch = self._next_batch()
        except BaseException:
            end_daemon_thread()
            self._returned_at = None
            totals.wait_s += recorder.since(entered)
            self._add_cpu()
            raise
        if self._has_marks:
            self._mark(batch, progress)
        if self._yielded:
            totals.wait_s += recorder.since(entered)
        else:
            recorder.add_first_wait(recorder.since(entered))
        self._returned_at = perf_counter()
        if self._returned_at > self._cpu_due_at:
            self._add_cpu()
        totals.batches += 1
        self._yielded += 1
        if self._reported_length is not None and self._yielded > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {self.dataset} was reported to be "
                f"{self._reported_length}(when accessing len(dataloader)), but {self._yielded} "
                "samples have been fetched. With several workers, check that each reads only its "
                "own share of the stream.",
                stacklevel=2,
            )
        return batch
