"""What advice may go by."""

from typing import Any

from torch.utils.data import IterableDataset

from fastloader.compat.once import once
from fastloader.epoch.arguments import Loader
from fastloader.shortcuts.decision import USED
from fastloader.stats.recorder import Recorder
from fastloader.stats.totals import Totals
from fastloader.survey.holdings import Survey
from fastloader.system import resources

_SATURATED = 0.75
_CROWDED = 0.2  # The share of the loop for which each thread that loads waits for a CPU.


class Evidence:
    def __init__(
        self,
        loader: Loader[Any],
        recorder: Recorder,
        totals: Totals,
        ring_bytes: int,
        kept_bytes: int = 0,
    ) -> None:
        self.loader, self.recorder, self.ring_bytes = loader, recorder, ring_bytes
        self.kept_bytes = kept_bytes
        self.workers, self.cpus = recorder.workers, resources.usual_cpus()
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        # The first pass pays once for starting workers and filling caches.
        first = recorder.first_pass
        self.is_of_later_passes = bool(first and totals.batches >= 1.5 * first.batches)
        totals = totals.since(first) if first and self.is_of_later_passes else totals
        self.totals = totals.with_stream_start_apart(self.workers) if self.is_stream else totals

    def gain_by_saving(self, loop_s: float) -> float:
        totals = self.totals
        # Handing a batch over is left, however fast it is made.
        least_s = totals.loop_s - totals.waited_s + min(totals.unpack_s, totals.wait_s)
        return totals.loop_s / max(totals.loop_s - loop_s, least_s, totals.loop_s / 1000)

    def gain_by_saving_work(self, work_s: float) -> float:
        """Of work that the workers share."""
        return self.gain_by_saving(work_s / max(1, self.workers))

    @property
    def idle_s(self) -> float:
        """What the loop would save if the workers, or else the CPUs, never had to wait."""
        totals = self.totals
        busy_s = max(totals.work_s / max(1, self.workers), totals.cpu_s / self.cpus)
        return max(0.0, totals.loop_s - busy_s)

    @property
    def saturates_cpus(self) -> bool:
        return self.totals.cpu_s >= _SATURATED * self.cpus * self.totals.loop_s

    @property
    def queued_share(self) -> float:
        """Gives the share of the loop for which each thread that loads had to wait for a CPU."""
        totals = self.totals
        queued_s = totals.worker_queued_s / self.workers if self.workers else totals.loop_queued_s
        return min(1.0, queued_s / totals.loop_s) if totals.loop_s else 0.0

    @property
    def is_crowded(self) -> bool:
        """Tells whether loading waits for CPUs that this program is not using."""
        return self.queued_share >= _CROWDED and not self.saturates_cpus

    @once
    def recent_work_s(self) -> list[float]:
        """For each of the last batches that the totals cover."""
        count = self.totals.batches - self.totals.opening_batches
        return list(self.recorder.recent_work_s)[-count:] if count > 0 else []

    def uses(self, *shortcuts: str) -> bool:
        return any(self.recorder.shortcuts.get(name, "").startswith(USED) for name in shortcuts)

    @once
    def survey(self) -> Survey:
        return Survey(self.loader.dataset)
