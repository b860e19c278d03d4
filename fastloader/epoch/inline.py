"""The iterator for num_workers=0."""

from typing import Any

from fastloader import _core
from fastloader.epoch.arguments import Loader
from fastloader.epoch.base import Iterator
from fastloader.epoch.session import Session
from fastloader.pool.fetch import StreamFetcher, make_fetcher
from fastloader.randomness import pass_seed, shuffle
from fastloader.resume.order_state import OrderSources
from fastloader.resume.progress import Order, state_before_iter
from fastloader.survey.holdings import Survey
from fastloader.transport.stacking import empty_tensor


class InlineIterator(Iterator):
    _fetcher: Any = None

    def __init__(self, loader: Loader[Any], session: Session, survey: Survey) -> None:
        started = session.recorder.mark()
        resume, sources = session.bookmark.take_resume(loader), OrderSources(loader)
        before = state_before_iter(loader, sources)
        super().__init__(loader, session, resume)
        if loader.timeout != 0:
            raise AssertionError(
                "_SingleProcessDataLoaderIter requires timeout == 0 (num_workers is 0)"
            )
        self._open_pass(loader, resume, self.base_seed)
        if resume is None:
            self._progress.before_iter = before and sources.in_play(before)
            indices = self.first_sampler_iterator
            if shuffle.is_drawn_here(loader):  # Then torch's iterator has done nothing so far.
                indices = shuffle.iterate_indices(loader)
            self._order = Order(loader, self._progress, sources, indices)
        else:
            self._order = resume.order
        self.first_sampler_iterator = None
        job, _ = session.decide(loader, survey)
        if job.shortcuts is not None:
            job.steps = job.shortcuts.steps(job, session.recorder.hear, empty_tensor)
        self._fetcher = make_fetcher(job, None, self._progress.streams.get(0))
        if isinstance(self._fetcher, StreamFetcher):
            self._progress.live_stream = self._fetcher.position
        session.recorder.describe_pool("inline", "", 0)
        session.recorder.add_startup(started)

    def __del__(self) -> None:
        """Lets the stream close now, as it does under torch, although its progress is kept."""
        if isinstance(fetcher := self._fetcher, StreamFetcher):
            progress = self._progress
            if self._session.bookmark.progress is progress and not progress.finished:
                position = fetcher.position(exact=True)  # Closing it may rewind the dataset.
                progress.live_stream = lambda _: position
            fetcher.drop_stream()

    def _next_batch(self) -> Any:
        task = self._order.take()
        if task is None:
            self._progress.finished = True
            raise StopIteration
        timing, current = _core.Timing(), pass_seed.current
        outer = current.value, current.progress
        current.value, current.progress = self._progress.pass_seed, (task[0], 0)
        try:
            batch = self._fetcher.fetch(task[1], timing)
        except StopIteration:
            self._progress.finished = True
            raise
        except Exception:
            self._order.confirm(task[0])
            raise
        finally:
            current.value, current.progress = outer
        self._order.confirm(task[0])
        self._recorder.add_work(timing, task[1], not self._yielded)
        if self._delivery.is_plain:
            return batch
        started = self._recorder.clock()
        batch = self._delivery.deliver_now(batch)
        self._recorder.totals.unpack_s += self._recorder.clock() - started
        return batch
