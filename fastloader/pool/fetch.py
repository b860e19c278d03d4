"""Indices become a batch, by torch's rules. Used in workers and, without any, in the consumer."""

import contextlib
import pickle
from functools import partial
from time import perf_counter
from typing import Any

from fastloader import _core
from fastloader.pool import failures, rehearsal
from fastloader.pool.job import Job, KeyedStream
from fastloader.randomness.generators import restore_globals
from fastloader.resume.streams import GENERATORS, Saved, StateKeeper, StreamPosition, is_stateful
from fastloader.stats.clocks import clock_without_gc


class Cancelled(Exception):
    """Nobody wants the batch any more."""


class Fetcher:
    has_news = False  # Whether a worker sends `news()` with each batch.

    def __init__(self, job: Job, port: _core.Port | None) -> None:
        self._job = job
        self._port = port
        self._batch, self._around = job.steps.batch, job.steps.around
        # For advice, the second batch is looked at as `cache=` would. The first is in a hurry.
        self._until_rehearsal = 0 if job.iterable or job.steps.keep else 2
        if job.steps.begin:
            job.steps.begin()

    def fetch(self, indices: Any, timing: _core.Timing) -> Any:
        started, keys = clock_without_gc(), self._keys(indices)
        if self._batch and (batch := self._collated(self._batch, keys, keys)) is not NotImplemented:
            timing.fetch_s = clock_without_gc() - started
            return batch
        self._until_rehearsal -= 1
        signs = rehearsal.signs(self._job.dataset) if self._until_rehearsal == 0 else None
        if self._around:
            load = partial(self._samples, keys, timing)
            samples = self._around(keys, load, self._upcoming, self._job.steps.unkept)
        else:
            samples = self._samples(keys, timing)
        if signs:
            timing.batch_bytes = rehearsal.verdict(self._job.dataset, signs, samples)
        fetched, collate = clock_without_gc(), self._job.steps.collate
        if not collate or (batch := self._collated(collate, samples, keys)) is NotImplemented:
            batch = self._collated(self._job.collate_fn, samples, keys)
        timing.fetch_s, timing.collate_s = fetched - started, clock_without_gc() - fetched
        timing.take_fixed_work()
        self._around = self._job.steps.around if timing.fetch_s >= _core.SLOW_FILE_S else None
        return batch

    def news(self) -> Any:
        raise NotImplementedError

    def _keys(self, indices: Any) -> Any:
        return indices

    def _upcoming(self) -> Any:
        task = self._port.next_task() if self._port else None
        return task and pickle.loads(task)

    def _collated(self, collate: Any, parts: Any, indices: Any) -> Any:
        try:
            return collate(parts)
        except Exception as error:
            if not self._job.iterable:
                failures.note_indices(error, "collating", indices, self._job.batched)
            raise

    def _samples(self, indices: Any, timing: _core.Timing) -> Any:
        as_torch: Any = partial(self._samples_of, indices, timing)
        if keep := self._job.steps.keep:
            as_torch = partial(keep, indices, as_torch)
        if (fetch := self._job.steps.fetch) and (
            samples := fetch(indices, as_torch)
        ) is not NotImplemented:
            return samples
        return as_torch()

    def _samples_of(self, indices: Any, timing: _core.Timing, load: Any = None) -> Any:
        dataset = self._job.dataset
        samples: list[Any] | None = None
        try:
            if not self._job.batched:
                return load(indices) if load else dataset[indices]
            if not load and getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(indices)
            samples = []
            if _core.fetch_samples(dataset, indices, samples, timing, self._port, load):
                return samples
        except Exception as error:
            place = None if samples is None else len(samples)
            failures.note_indices(error, "loading", indices, self._job.batched, place)
            raise
        raise Cancelled


class StreamFetcher(Fetcher):
    """For an iterable dataset. Its "indices" only say how many samples make a batch."""

    has_news = True
    _last_sent: Saved | None = None

    def __init__(
        self, job: Job, port: _core.Port | None, start: StreamPosition, is_fresh: bool
    ) -> None:
        """`is_fresh`: the dataset is a new copy, as a resumed program's worker would have it."""
        super().__init__(job, port)
        self._start, self._batches, self._samples_given = start, start.batches, 0
        saved = start.saved or Saved(None, 0)
        self._to_skip = start.batches - saved.batches
        self._ended = start.ended and not (start.saved and self._to_skip)  # The replay finds out.
        self._counts_from_start = not saved.batches
        self._iterator = self._open(saved)
        holders = {"dataset": job.dataset, "iterator": self._iterator}
        if self._iterator is job.dataset:
            holders = {"iterator": self._iterator}  # Loaded after __iter__, which may rewind it.
        holders = {name: holder for name, holder in holders.items() if is_stateful(holder)}
        anchor = saved if is_fresh or start.saved else None
        self._keeper = StateKeeper(holders, anchor, port is not None) if holders else None
        if anchor is None and port is not None:
            self.position()  # Now, before a shuffle buffer has filled.

    def _open(self, saved: Saved) -> Any:
        dataset, states = self._job.dataset, pickle.loads(saved.state) if saved.state else {}
        if "dataset" in states:
            dataset.load_state_dict(states["dataset"])
            # At either end of a pass the state may mean "at the end of the last", and give one
            # empty pass. That is taken here. If there is a sample instead, it is put back.
            is_between = (self._ended or not saved.batches) and "iterator" not in states
            if is_between and any(True for _ in dataset):
                dataset.load_state_dict(pickle.loads(saved.state or b"")["dataset"])
        keyed = self._job.steps.stream() if self._job.steps.stream else NotImplemented
        self._keyed: KeyedStream | None = None if keyed is NotImplemented else keyed
        self._batch = self._batch if self._keyed else None
        iterator: Any = self._keyed.keys if self._keyed else iter(dataset)
        if "iterator" in states:
            iterator.load_state_dict(states["iterator"])
        restore_globals(states.get(GENERATORS, {}))
        return iterator

    def position(self, exact: bool = False) -> StreamPosition:
        """Unless `exact`, a costly state may be that of an earlier batch."""
        if self._to_skip:
            return self._start
        saved = self._keeper.latest(self._batches, exact) if self._keeper else None
        return StreamPosition(self._batches, self._ended, saved)

    def news(self) -> dict[str, Any]:
        """Gives the fields of the stream's position. A costly state is sent only once."""
        at = self.position()
        news = {"batches": at.batches, "ended": at.ended, "saved": at.saved}
        if at.saved is not None and at.saved is self._last_sent:
            del news["saved"]
        self._last_sent = at.saved
        return news

    def stream(self) -> tuple[Any, bool]:
        """Gives the dataset's iterator, and whether it has ended."""
        return self._iterator, self._ended

    def drop_stream(self) -> None:
        self._iterator = self._keyed = None

    def _samples(self, keys: Any, timing: _core.Timing) -> Any:
        try:
            return self._keyed.samples(keys) if self._keyed else keys
        except Exception:
            self._ended = True  # The error would have ended the dataset's own generator.
            raise

    def _keys(self, indices: Any) -> Any:
        """Takes a batch's samples from the stream, or the keys that stand for them."""
        started = perf_counter()
        while self._to_skip:
            self._to_skip -= 1
            with contextlib.suppress(Exception):  # It was raised when the batch was first due.
                self._take(indices)
        self._batches += 1
        samples = self._take(indices)
        if self._keeper:
            self._keeper.add_work(perf_counter() - started)
        return samples

    def _take(self, indices: Any) -> Any:
        if self._ended:
            raise StopIteration
        if not self._job.batched:
            return self._next_sample()
        samples = []
        for _ in indices:
            if self._port and self._port.cancelled:
                raise Cancelled
            try:
                samples.append(self._next_sample())
            except StopIteration:
                self._ended = True
                break
        if not samples or (self._job.drop_last and len(samples) < len(indices)):
            raise StopIteration
        return samples

    def _next_sample(self) -> Any:
        self._samples_given += 1
        try:
            return next(self._iterator)
        except StopIteration:
            raise
        except Exception as error:
            failures.note_stream(error, self._samples_given - 1, self._counts_from_start)
            raise


def make_fetcher(
    job: Job, port: _core.Port | None, start: StreamPosition | None, is_fresh: bool = False
) -> Fetcher:
    if job.iterable:
        return StreamFetcher(job, port, start or StreamPosition(), is_fresh)
    return Fetcher(job, port)
