"""Holds all that a loader remembers from one pass to the next."""

import warnings
from collections import Counter
from typing import Any

from fastloader import _core
from fastloader.compat.frames import users_stack_level
from fastloader.compat.torch_internals import index_sampler
from fastloader.contract import pass_hooks
from fastloader.contract.pickles import storable
from fastloader.contract.reader import registered
from fastloader.epoch.arguments import Loader, options_of
from fastloader.epoch.autotune import Tuner
from fastloader.epoch.lanes import Lane, job_of, lane_for, repeats_batches, where_of
from fastloader.epoch.lookahead import History, LoadingAhead
from fastloader.pool.base import Pool
from fastloader.pool.job import Job
from fastloader.pool.keeper import PoolKeeper
from fastloader.pool.repetition import RepetitionCheck
from fastloader.resume.bookmark import Bookmark
from fastloader.shortcuts.choice import Chooser
from fastloader.stats.recorder import Recorder
from fastloader.stats.totals import Totals
from fastloader.survey.holdings import Survey

_FIRST_LOOK_AT_MEMORY = 256  # In batches.
_SIGNS_OF_USE = ("bytes_delivered", "cache_hits", "cache_misses")
_WAIT_WORTH_A_LOOK_S = 0.1  # Large batches reach that sooner.


def forget_reads(only_own: bool = False) -> None:
    if registered:  # Most programs have no reader, and need none of their modules.
        from fastloader.readers.datasets.old_reads import forget_old_reads

        forget_old_reads(only_own)


pass_hooks.at_pass_end(lambda: forget_reads(only_own=True))


@storable
class Session:
    def __init__(self) -> None:
        self.recorder = Recorder()
        self.recorder.repetition = RepetitionCheck()
        self.keeper = PoolKeeper(self.recorder)
        self.bookmark = Bookmark()
        self._history: History | None = None
        self._tuner: Tuner | None = None
        self._reads_before: dict[str, int] | None = None
        self._warned: set[str] = set()
        self._cache: Any = None
        self._shelf: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, ()  # A pickled or deep-copied loader starts workers of its own.

    @property
    def repetition(self) -> RepetitionCheck:
        """It is kept with the recorder, which is who hears the workers' notes."""
        check: RepetitionCheck = self.recorder.repetition
        return check

    def hand_over(self, taker: "Session") -> None:
        """The idle workers go with the recorder that hears them, but each keeps its own figures."""
        blank = Session()
        taker.keeper, taker.recorder, taker._history = self.keeper, self.recorder, None
        self.keeper, self.recorder, self._history = blank.keeper, blank.recorder, None
        taker.recorder.move_figures_to(self.recorder)

    def loading_ahead(self, loader: Loader[Any]) -> LoadingAhead:
        if options_of(loader).reuse_workers != "always":
            return LoadingAhead()
        self._history = self._history or History(self.recorder)
        return self._history.for_pass(loader)

    def tuner(self, loader: Loader[Any]) -> Tuner | None:
        if not loader._is_tuned:
            return None
        self._tuner = self._tuner or Tuner(loader.num_workers)
        return self._tuner

    def worker_count(self, loader: Loader[Any]) -> int:
        tuner = self.tuner(loader)
        return tuner.workers if tuner else int(loader.num_workers)

    def survey(self, loader: Loader[Any]) -> Survey:
        """Begins a pass: notices files that have changed, and warns of a very slow shuffle."""
        forget_reads()
        if (survey := Survey(loader.dataset)).readers:
            from fastloader.readers.sampling import shuffle_cost  # Most programs need none of it.

            for reader in survey.readers:
                reader._begin_pass()
            shuffle_cost.warn_if_costly(survey, index_sampler(loader))
            self._reads_before = self._reads_before or survey.read_totals()
        return survey

    def take_cache(self, loader: Loader[Any]) -> bool:
        """Holds the Cache that the loader's `cache=` means, and tells whether there is one."""
        if (given := options_of(loader).cache) is None:
            self._cache = self._shelf = None
        else:
            from fastloader.readers.storage.shelf import cache_for

            self._cache = cache_for(given)
        return given is not None

    def kept_bytes(self) -> dict[str, int]:
        kept = self._shelf.kept_bytes() if self._shelf else {}
        return {kind: size_bytes for kind, size_bytes in kept.items() if size_bytes}

    def decide(self, loader: Loader[Any], survey: Survey) -> tuple[Job, str]:
        """Returns the job with its fast paths, and why it is not native if that is known."""
        job, keeper, recorder = job_of(loader), self.keeper, self.recorder
        # The keeper has it, so that its memory goes when the budget takes the idle workers.
        keeper.belongings = chooser = keeper.belongings or Chooser()
        where = where_of(loader)
        if self.take_cache(loader):
            from fastloader.readers.storage.shelf import shelf_of

            self._shelf = shelf_of(self._cache, loader.dataset)
            where.claims = chooser.claims_on(self._shelf)
            where.repeats_batches = repeats_batches(loader)
        not_native = chooser.choose(job, survey, where, recorder, options_of(loader).shortcuts)
        if any(recorder.shortcut_reads) and recorder.may_warn_of_shuffle is None:
            from fastloader.readers.sampling import shuffle_cost

            shuffle_cost.watch_library_arrays(survey, index_sampler(loader), recorder)
        return job, not_native

    def lane(self, loader: Loader[Any], survey: Survey) -> Lane:
        return lane_for(loader, *self.decide(loader, survey))

    def count_pass(self, loader: Loader[Any]) -> None:
        recorder = self.recorder
        if recorder.first_pass is None and recorder.totals.batches:
            recorder.first_pass = self.totals(loader)
        recorder.totals.passes += 1

    def watch_memory(self, pool: Pool) -> None:
        """Looks ever more rarely, since that takes milliseconds for each GiB of the worker."""
        recorder = self.recorder
        if (batches := recorder.totals.batches).bit_count() == 1 and (
            batches >= _FIRST_LOOK_AT_MEMORY or recorder.totals.wait_s >= _WAIT_WORTH_A_LOOK_S
        ):
            recorder.worker_bytes = max(recorder.worker_bytes, pool.worker_bytes())

    def totals(self, loader: Loader[Any]) -> Totals:
        """Gives a copy of the totals, with what has been read so far."""
        totals = self.recorder.totals.since(Totals())
        totals.reads = self._reads_so_far(loader)
        return totals

    def _reads_so_far(self, loader: Loader[Any]) -> Counter[str]:
        reads = [counters.totals() for counters in self.recorder.shortcut_reads]
        reads = [totals for totals in reads if any(totals[it] for it in _SIGNS_OF_USE)]
        if self._reads_before and (now := Survey(loader.dataset).read_totals()):
            reads.append({name: now[name] - before for name, before in self._reads_before.items()})
        return Counter({name: sum(each[name] for each in reads) for name in (reads or [{}])[0]})

    def leave_to_torch(self, loader: Loader[Any], reason: str) -> None:
        if options_of(loader).device is not None:
            raise ValueError(f"device= cannot be used here: {reason}, so torch runs the pass")
        self.bookmark.leave_to_torch(reason)
        self.recorder.describe_pool("torch", reason, loader.num_workers)

    def note_fallback(self, cause: str) -> None:
        """A native worker failed, and Python then read the batch without an error."""
        self.recorder.note_fallback(cause)
        if cause != _core.INDEX_NOT_READY:  # That is by design, and passes.
            self.warn_once(
                "fallback",
                "A batch could not be read natively, so the loop's own thread read it again, "
                f"which is slower. stats().native_fallbacks counts these. The cause: {cause}",
            )

    def may_warn(self, topic: str) -> bool:
        return topic not in self._warned

    def warn_once(self, topic: str, text: str) -> None:
        if self.may_warn(topic):
            self._warned.add(topic)
            warnings.warn(text, stacklevel=users_stack_level())

    def close(self) -> None:
        self.keeper.close()
        self.keeper.belongings = None
