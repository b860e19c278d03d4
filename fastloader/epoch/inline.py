"""The iterator for num_workers=0."""

from typing import Any

from fastloader import _core
from fastloader.epoch.arguments import Loader
from fastloader.epoch.base import Iterator
from fastloader.epoch.session import Session
from fastloader.pool.fetch import Fetcher, StreamFetcher, make_fetcher
from fastloader.randomness import pass_seed, shuffle
from fastloader.randomness.seeds import next_pass_seed
from fastloader.resume.order_state import OrderSources
from fastloader.resume.progress import Order, new_order, state_before_iter
from fastloader.resume.streams import StreamPosition
from fastloader.survey.holdings import Survey
from fastloader.transport.stacking import empty_tensor


def inline_fetcher(
    loader: Loader[Any], session: Session, survey: Survey, start: StreamPosition | None
) -> Fetcher:
    job, _ = session.decide(loader, survey)
    if job.shortcuts is not None:
        job.steps = job.shortcuts.steps(job, session.recorder.hear, empty_tensor)
    session.recorder.describe_pool("inline", "", 0)
    return make_fetcher(job, None, start)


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
            indices = self._first_indices
            if shuffle.is_drawn_here(loader):  # Then torch's iterator has done nothing so far.
                indices = shuffle.iterate_indices(loader)
            self._order = Order(loader, self._progress, sources, indices)
        else:
            self._order = resume.order
        self._first_indices = None  # So that it can go: it may hold a whole permutation.
        self._fetch_with(inline_fetcher(loader, session, survey, self._progress.streams.get(0)))
        session.recorder.add_startup(started)

    def rewind(self, loader: Loader[Any]) -> None:
        """As in torch, this draws no seed, and a stream goes on from where it is."""
        session, fetcher = self._session, self._fetcher
        resume = session.bookmark.take_resume(loader)
        self._open_pass(loader, resume, next_pass_seed(self._progress.pass_seed))
        self._order = resume.order if resume else new_order(loader, self._progress)
        if resume or not isinstance(fetcher, StreamFetcher):
            start = self._progress.streams.get(0)
            fetcher = inline_fetcher(loader, session, session.survey(loader), start)
        self._fetch_with(fetcher)

    def _fetch_with(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        if isinstance(fetcher, StreamFetcher):
            self._progress.live_stream = fetcher.position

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
