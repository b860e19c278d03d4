"""All that a loader remembers from one pass to the next."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from fastloader import _core, pass_hooks
from fastloader.compat.frames import users_stack_level
from fastloader.epoch.autotune import Tuner
from fastloader.epoch.lanes import Lane, choose_lane, is_promised, is_tuned
from fastloader.epoch.lookahead import Lookahead
from fastloader.epoch.progress import Progress
from fastloader.epoch.resume import Misfit, Resume, warn_misfit
from fastloader.pool.base import Pool
from fastloader.pool.job import Job
from fastloader.pool.keeper import PoolKeeper
from fastloader.pool.native import NativeJob
from fastloader.pool.repetition import Judge
from fastloader.readers import read_counters, readers_in, registered
from fastloader.shortcuts.frozen import Freezer
from fastloader.shortcuts.mechanism import Recogniser
from fastloader.stats.recorder import Recorder
from fastloader.stats.totals import Totals

if TYPE_CHECKING:
    from fastloader.loader import DataLoader

_FIRST_LOOK_AT_MEMORY = 256  # In batches.


def order_of(loader: "DataLoader") -> object:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _forget_old_reads(only_own: bool = False) -> None:
    if registered:  # Most programs have no reader, and need none of their modules.
        from fastloader.datasets.old_reads import forget_old_reads

        forget_old_reads(only_own)


pass_hooks.at_pass_end(lambda: _forget_old_reads(only_own=True))


class _Belongings(NamedTuple):
    shortcuts: Recogniser
    freezer: Freezer


class Session:
    def __init__(self) -> None:
        self.recorder = Recorder()
        self.recorder.repetition = Judge()
        self.keeper = PoolKeeper(self.recorder)
        self.lookahead = Lookahead(self.recorder)
        self.progress: Progress | None = None
        self.resume: Resume | None = None
        # Makes the iterator of the first pass after Lightning's load, given the usual way to.
        self.first_pass: Callable[[Callable[[], Any]], Any] | None = None
        self._tuner: Tuner | None = None
        self._has_noted_reads = False  # For the pass that is about to begin.
        self._reads_before: dict[str, int] | None = None
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, ()  # A pickled or deep-copied loader starts workers of its own.

    @property
    def repetition(self) -> Judge:
        """It is kept with the recorder, which is who hears the workers' notes."""
        judge: Judge = self.recorder.repetition
        return judge

    @property
    def _belongings(self) -> _Belongings:
        """The keeper has them, so that they go when the budget takes its idle workers."""
        self.keeper.belongings = kept = self.keeper.belongings or _Belongings(
            Recogniser(), Freezer()
        )
        return kept

    def take_over(self, other: "Session") -> None:
        """Its idle workers, with the shortcuts that they were started for and who hears them."""
        self.keeper, self.recorder = other.keeper, other.recorder

    def take_resume(self, loader: "DataLoader") -> Resume | None:
        resume, self.resume = self.resume, None
        return resume if resume and resume.still_fits(loader) else None

    def tuner(self, loader: "DataLoader") -> Tuner | None:
        if not is_tuned(loader):
            return None
        self._tuner = self._tuner or Tuner(loader.num_workers)
        return self._tuner

    def worker_count(self, loader: "DataLoader") -> int:
        tuner = self.tuner(loader)
        return tuner.workers if tuner else int(loader.num_workers)

    def lane(self, loader: "DataLoader") -> Lane:
        shortcuts, freezer = self._belongings
        images = shortcuts.image_planner(self.recorder, loader.shortcuts)
        lane = choose_lane(loader, images, freezer)
        if not isinstance(lane.job, NativeJob):
            self.add_shortcuts(loader, lane.job, in_processes=lane.spec.lane != "thread")
        elif lane.job.native.images:
            shortcuts.note_native_images(self.recorder)
        return lane

    def add_shortcuts(self, loader: "DataLoader", job: Job, in_processes: bool) -> None:
        job.shortcuts = chosen = self._belongings.shortcuts.recognise(
            job, self.recorder, loader.shortcuts, in_processes, is_promised(loader)
        )
        if chosen and chosen.reads_arrays and self.recorder.may_warn_of_shuffle is None:
            from fastloader.sampling import shuffle_cost

            shuffle_cost.watch_library_arrays(job.dataset, order_of(loader), self.recorder)

    def note_reads(self, loader: "DataLoader") -> None:
        """At each iter(): notice files that have changed, and warn of a very slow shuffle."""
        _forget_old_reads()
        self._has_noted_reads = True
        if not (readers := readers_in(loader.dataset)):
            return
        from fastloader.sampling.shuffle_cost import (
            warn_if_costly,  # Most programs need none of it.
        )

        for reader in readers:
            reader._begin_pass()
        warn_if_costly(loader.dataset, readers, order_of(loader))
        self._reads_before = self._reads_before or read_counters(loader.dataset)

    def count_pass(self, loader: "DataLoader") -> None:
        if not self._has_noted_reads:  # Persistent workers share their readers' caches with us.
            _forget_old_reads()
        recorder, self._has_noted_reads = self.recorder, False
        if recorder.first_pass is None and recorder.totals.batches:
            recorder.first_pass = self.totals(loader)
        recorder.totals.passes += 1

    def watch_memory(self, pool: Pool) -> None:
        """Ever more rarely, since a look takes some milliseconds for each GiB of the worker."""
        recorder = self.recorder
        if (
            batches := recorder.totals.batches
        ) >= _FIRST_LOOK_AT_MEMORY and batches.bit_count() == 1:
            recorder.worker_bytes = max(recorder.worker_bytes, pool.worker_bytes())

    def totals(self, loader: "DataLoader") -> Totals:
        """A copy, with what has been read so far."""
        totals = self.recorder.totals.since(Totals())
        totals.reads = self._reads_so_far(loader)
        return totals

    def _reads_so_far(self, loader: "DataLoader") -> Counter[str]:
        reads = [counters.totals() for counters in self.recorder.shortcut_reads]
        reads = [totals for totals in reads if totals["bytes_delivered"]]
        if self._reads_before and (now := read_counters(loader.dataset)):
            reads.append({name: now[name] - before for name, before in self._reads_before.items()})
        return Counter({name: sum(each[name] for each in reads) for name in (reads or [{}])[0]})

    def leave_to_torch(self, loader: "DataLoader", reason: str) -> None:
        if loader.device is not None:
            raise ValueError(f"device= cannot be used here: {reason}, so torch runs the pass")
        if self.resume is not None:
            self.resume = None
            warn_misfit(Misfit(f"{reason}, so torch runs the pass"))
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
