"""What iterators with and without workers share."""

import contextlib
import warnings
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from fastloader.compat import torch_internals
from fastloader.epoch import lightning_fit, shuffle
from fastloader.epoch.order_state import sparing_generators
from fastloader.epoch.progress import Progress
from fastloader.epoch.resume import Resume
from fastloader.transport.delivery import Delivery

if TYPE_CHECKING:
    from fastloader.epoch.session import Session
    from fastloader.loader import DataLoader


class Iterator(torch_internals.IteratorBase):
    """It holds no reference to its loader, which holds it when workers are persistent."""

    def __init__(self, loader: "DataLoader", session: "Session", resume: Resume | None) -> None:
        with sparing_generators(loader.generator) if resume else contextlib.nullcontext():
            super().__init__(loader, makes_sampler_iterator=not shuffle.is_drawn_here(loader))
        self._session = session
        self._recorder = session.recorder
        self._delivery = Delivery(self.wants_pinning, loader.device, session.recorder)
        self._progress = Progress()
        self._returned_at: float | None = None
        self._yielded = 0
        self._reported_length: int | None = None

    def _open_pass(self, loader: "DataLoader", resume: Resume | None, seed: int) -> None:
        self._progress = resume.begin(loader) if resume else Progress(seed, seed)
        self._progress.workers = int(loader.num_workers)
        self._progress.trail = lightning_fit.new_trail()
        self._session.progress = self._progress
        self._returned_at, self._yielded = None, 0
        self._reported_length = torch_internals.reported_length(loader)

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def __next__(self) -> Any:
        entered, recorder = perf_counter(), self._recorder
        if self._returned_at is not None:
            recorder.consumer_s += entered - self._returned_at
        self._session.progress = progress = self._progress  # Another iterator may have been made.
        if progress.trail is not None:
            progress.trail.append(progress.copy(exact=False))
        try:
            if torch_internals.is_profiling():
                with torch.autograd.profiler.record_function(self.profile_name):
                    batch = self._next_batch()
            else:
                batch = self._next_batch()
        except BaseException:
            self._returned_at = None
            recorder.wait_s += perf_counter() - entered
            raise
        self._returned_at = now = perf_counter()
        if self._yielded:
            recorder.wait_s += now - entered
        else:
            recorder.add_first_wait(now - entered)
        recorder.batches += 1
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
