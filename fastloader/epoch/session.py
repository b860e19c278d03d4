"""All that a loader remembers from one pass to the next."""

import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastloader.compat.frames import users_stack_level
from fastloader.epoch.autotune import Tuner
from fastloader.epoch.lanes import Lane, choose_lane, is_promised, is_tuned
from fastloader.epoch.lookahead import Lookahead
from fastloader.epoch.progress import Progress
from fastloader.epoch.resume import Misfit, Resume, warn_misfit
from fastloader.pool.crew import Crew
from fastloader.pool.job import Job
from fastloader.pool.repetition import Judge
from fastloader.shortcuts.mechanism import Recogniser
from fastloader.stats.recorder import Recorder

if TYPE_CHECKING:
    from fastloader.loader import DataLoader


class Session:
    def __init__(self) -> None:
        self.recorder = Recorder()
        self.recorder.repetition = Judge()
        self.crew = Crew(self.recorder)
        self.lookahead = Lookahead(self.recorder)
        self.progress: Progress | None = None
        self.resume: Resume | None = None
        # Makes the iterator of the first pass after Lightning's load, given the usual way to.
        self.first_pass: Callable[[Callable[[], Any]], Any] | None = None
        self._tuner: Tuner | None = None
        self._shortcuts = Recogniser()
        self._reads_before: dict[str, int] | None = None
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, ()  # A pickled or deep-copied loader starts workers of its own.

    @property
    def repetition(self) -> Judge:
        """It is kept with the recorder, which is who hears the workers' notes."""
        judge: Judge = self.recorder.repetition
        return judge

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
        lane = choose_lane(loader)
        if lane.spec.lane != "native":
            self.add_shortcuts(loader, lane.job, in_processes=lane.spec.lane != "thread")
        return lane

    def add_shortcuts(self, loader: "DataLoader", job: Job, in_processes: bool) -> None:
        job.shortcuts = self._shortcuts.recognise(
            job, self.recorder, loader.shortcuts, in_processes, is_promised(loader)
        )

    def note_reads(self, loader: "DataLoader") -> None:
        """At each iter(). Without the data package imported, no dataset can be one of ours."""
        if native := sys.modules.get("fastloader.data.native"):
            batches = loader.batch_sampler
            native.begin_pass(loader.dataset, loader.sampler if batches is None else batches)
            self._reads_before = self._reads_before or native.read_counters(loader.dataset)

    def reads_so_far(self, loader: "DataLoader") -> dict[str, int] | None:
        if not self._reads_before:
            return None
        now = sys.modules["fastloader.data.native"].read_counters(loader.dataset)
        return {name: now[name] - before for name, before in self._reads_before.items()}

    def leave_to_torch(self, loader: "DataLoader", reason: str) -> None:
        if loader.device is not None:
            raise ValueError(f"device= cannot be used here: {reason}, so torch runs the pass")
        if self.resume is not None:
            self.resume = None
            warn_misfit(Misfit(f"{reason}, so torch runs the pass"))
        self.recorder.describe_pool("torch", reason, loader.num_workers)

    def may_warn(self, topic: str) -> bool:
        return topic not in self._warned

    def warn_once(self, topic: str, text: str) -> None:
        if self.may_warn(topic):
            self._warned.add(topic)
            warnings.warn(text, stacklevel=users_stack_level())

    def close(self) -> None:
        self.crew.close()
        self._shortcuts = Recogniser()
