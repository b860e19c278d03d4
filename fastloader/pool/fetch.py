"""Indices become a batch, by torch's rules. Used in workers and, without any, in the consumer."""

import contextlib
import pickle
from time import perf_counter
from typing import Any

from fastloader import _core
from fastloader.pool.job import Job, StreamPosition


class Cancelled(Exception):
    """Nobody wants the batch any more."""


class Fetcher:
    def __init__(self, job: Job, port: _core.Port | None) -> None:
        self._job = job
        self._port = port

    def fetch(self, indices: Any, timing: _core.Timing) -> Any:
        started = perf_counter()
        if self._job.make_batch and (batch := self._job.make_batch(indices)) is not None:
            timing.fetch_s = perf_counter() - started
            return batch
        samples = self._samples(indices, timing)
        fetched = perf_counter()
        batch = self._job.collate_fn(samples)
        timing.fetch_s, timing.collate_s = fetched - started, perf_counter() - fetched
        return batch

    def _samples(self, indices: Any, timing: _core.Timing) -> Any:
        dataset = self._job.dataset
        if not self._job.batched:
            return dataset[indices]
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        samples = _core.fetch_samples(dataset, indices, timing, self._port)
        if samples is None:
            raise Cancelled
        return samples


def is_stateful(candidate: object) -> bool:
    kind = type(candidate)  # Not the instance: a dataset's __getattr__ may answer anything.
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


class StreamFetcher(Fetcher):
    """For an iterable dataset. Its "indices" only say how many samples make a batch."""

    def __init__(self, job: Job, port: _core.Port | None, start: StreamPosition) -> None:
        super().__init__(job, port)
        self._batches, self._ended = start.batches, start.ended
        self._to_skip = 0
        saved = pickle.loads(start.state) if start.state else {}
        if "dataset" in saved:
            job.dataset.load_state_dict(saved["dataset"])
            # At either end of a pass the state may mean "at the end of the last", and give one
            # empty pass. That is taken here. If there is a sample instead, it is put back.
            is_between = (start.ended or not start.batches) and "iterator" not in saved
            if is_between and any(True for _ in job.dataset):
                job.dataset.load_state_dict(pickle.loads(start.state or b"")["dataset"])
        self._iterator = iter(job.dataset)
        if "iterator" in saved:
            self._iterator.load_state_dict(saved["iterator"])
        if not saved:
            self._to_skip = start.batches
        holders = {"dataset": job.dataset, "iterator": self._iterator}
        if self._iterator is job.dataset:
            holders = {"iterator": self._iterator}  # Loaded after __iter__, which may rewind it.
        self._stateful = {name: holder for name, holder in holders.items() if is_stateful(holder)}

    def position(self) -> StreamPosition:
        state = None
        if self._stateful and not self._to_skip:
            # torch never asks for this, so a dataset that cannot answer must still load.
            with contextlib.suppress(Exception):
                states = {name: holder.state_dict() for name, holder in self._stateful.items()}
                state = pickle.dumps(states)
        return StreamPosition(self._batches, self._ended, state)

    def _samples(self, indices: Any, timing: _core.Timing) -> Any:
        while self._to_skip:
            self._to_skip -= 1
            with contextlib.suppress(Exception):  # It was raised when the batch was first due.
                self._take(indices)
        self._batches += 1
        return self._take(indices)

    def _take(self, indices: Any) -> Any:
        if self._ended:
            raise StopIteration
        if not self._job.batched:
            return next(self._iterator)
        samples = []
        for _ in indices:
            if self._port and self._port.cancelled:
                raise Cancelled
            try:
                samples.append(next(self._iterator))
            except StopIteration:
                self._ended = True
                break
        if not samples or (self._job.drop_last and len(samples) < len(indices)):
            raise StopIteration
        return samples


def make_fetcher(job: Job, port: _core.Port | None, start: StreamPosition | None) -> Fetcher:
    return (
        StreamFetcher(job, port, start or StreamPosition()) if job.iterable else Fetcher(job, port)
    )
