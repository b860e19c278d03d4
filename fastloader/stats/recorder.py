"""Running totals. This is on the path of every batch, so it only adds."""

from collections import Counter, deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.stats.clocks import clock_without_gc, collected_s
from fastloader.stats.totals import Totals

FIRST_USE = "first use"  # As a reason to start workers.
SLOW_DRIVE, CACHE = "slow drive", "cache"  # As the names of shortcuts.
_SLOWEST_KEPT = 5
_REASONS_KEPT = 32
_PASSES_KEPT = 1000

Mark = tuple[float, float, float]  # The time, and so far that of the collector and of the GPU.


@storable
class PassStart(NamedTuple):
    """How a pass came by its workers."""

    way: str  # "kept", "spares" or "new".
    why: str


class WorkerCpus(NamedTuple):
    """Tells the loader which CPUs a worker may run on."""

    worker: int
    cpus: frozenset[int]

    def deliver(self, recorder: "Recorder") -> None:
        recorder.worker_cpus[self.worker] = self.cpus


class DroppedObjects(NamedTuple):
    """Tells the loader how many objects a pass had left in a worker that was then made as new."""

    objects: int

    def deliver(self, recorder: "Recorder") -> None:
        recorder.dropped_objects = max(recorder.dropped_objects, self.objects)


class _Since(NamedTuple):
    """A shortcut's SharedCounters, between two moments."""

    counters: Any
    start: dict[str, int]
    end: dict[str, int] | None = None

    def totals(self) -> dict[str, int]:
        now = self.end or self.counters.totals()
        return {name: count - self.start.get(name, 0) for name, count in now.items()}


class ShortcutReads:
    """What the shortcuts have read for one loader. They may have served another before it."""

    def __init__(self) -> None:
        self._spans: dict[Any, _Since] = {}

    def add(self, counters: Any) -> None:
        self._spans.setdefault(counters, _Since(counters, {}))

    def __iter__(self) -> Iterator[_Since]:
        return iter(self._spans.values())

    def take_over(self, other: "ShortcutReads") -> None:
        for counters, span in other._spans.items():
            if span.end is None:
                self._spans[counters] = _Since(counters, now := counters.totals())
                other._spans[counters] = span._replace(end=now)


def _count(counts: Counter[str], reason: str) -> None:
    counts[reason if reason in counts or len(counts) < _REASONS_KEPT else "other reasons"] += 1


class Recorder:
    def __init__(self) -> None:
        self.totals = Totals()
        self.first_pass: Totals | None = None  # The totals as the second pass began.
        self.last_work_s = 0.0
        self.recent_work_s: deque[float] = deque(maxlen=1024)  # Without the opening batches.
        self.slowest: dict[Any, float] = {}  # Seconds, by sample index.
        self._slowest_threshold_s = 0.0
        self.worker_bytes = 0  # The most memory of its own that a worker was seen to hold.
        self.worker_cpus: dict[int, frozenset[int]] = {}
        self.dropped_objects = 0
        self.batch_bytes = 0  # What `cache=` would keep of a batch: see Timing.
        self.starts: Counter[str] = Counter()
        self.pass_starts: deque[PassStart] = deque(maxlen=_PASSES_KEPT)
        self.shortcuts: dict[str, str] = {}
        self.shortcut_reads = ShortcutReads()
        # With `cache=`, these two are the loader's Claims', which learns so what the workers said.
        self.kept_groups: set[int] = set()
        self.doubts_of_samples: dict[int, str] = {}
        self.costly_reads: Any = None  # What a worker last said of a cache that is too small.
        self.may_warn_of_shuffle: bool | None = None  # None until a true shuffle has begun.
        self.passes_loaded_ahead = self.wrong_guesses = 0
        self.lookahead_obstacle = ""
        self.lane, self.lane_detail, self.workers = "not started", "", 0
        self.pinned: Counter[str] = Counter()  # By why it took a copy, which is "" if it did not.
        self.copied: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.repetition: Any = None  # What judges the workers' fingerprints.

    def move_figures_to(self, blank: "Recorder") -> None:
        """Start anew, for another loader that has the same workers and shortcuts."""
        self.__dict__, blank.__dict__ = vars(blank), vars(self)
        self.shortcuts = dict(blank.shortcuts)
        self.shortcut_reads.take_over(blank.shortcut_reads)

    def hear(self, note: Any) -> None:
        """Takes in a note of a worker or a shortcut, which knows what it has to add."""
        note.deliver(self)

    def clock(self) -> float:
        """It stands still while the collector runs, and during calls to the GPU."""
        return clock_without_gc() - self.totals.gpu_s

    def mark(self) -> Mark:
        """On entering iter() or next()."""
        return perf_counter(), collected_s(), self.totals.gpu_s

    def since(self, mark: Mark) -> float:
        """On leaving them: the seconds spent, less those that are counted apart."""
        totals, gc_s = self.totals, collected_s() - mark[1]
        totals.loop_gc_s += gc_s
        return max(0.0, perf_counter() - mark[0] - gc_s - (totals.gpu_s - mark[2]))

    def add_startup(self, mark: Mark) -> None:
        self.totals.startup_s += self.since(mark)

    def add_work(self, timing: _core.Timing, indices: Any, is_opening: bool) -> None:
        """`is_opening`: it is its worker's first batch of a pass, which may have files to open."""
        totals, fetch_s, collate_s = self.totals, timing.fetch_s, timing.collate_s
        totals.fetch_s += fetch_s
        totals.collate_s += collate_s
        self.last_work_s = fetch_s + collate_s
        if fixed_bytes := timing.fixed_bytes:
            totals.fixed_s += timing.fixed_s
            totals.fixed_bytes += fixed_bytes
        if (batch_bytes := timing.batch_bytes) and self.batch_bytes >= 0:
            self.batch_bytes = max(self.batch_bytes, batch_bytes) if batch_bytes > 0 else -1
        if is_opening:
            totals.opening_batches += 1
            totals.opening_s += fetch_s
        else:
            self.recent_work_s.append(self.last_work_s)
        if fetch_s > self._slowest_threshold_s:
            self._note_slow(timing, indices, is_opening)

    def add_overheads(self, timing: _core.Timing) -> None:
        """The rest of a worker's timing."""
        totals = self.totals
        totals.pack_s += timing.pack_s
        totals.gc_s += timing.gc_s
        totals.worker_cpu_s += timing.cpu_s
        totals.worker_library_cpu_s += timing.library_cpu_s
        totals.worker_queued_s += timing.queued_s
        if timing.files_ahead:
            self.shortcuts[SLOW_DRIVE] = "used"

    def add_first_wait(self, wait_s: float) -> None:
        """Of the wait for a pass's first batch, what loading that batch took is not start-up."""
        totals, work_s = self.totals, min(wait_s, self.last_work_s)
        totals.wait_s += work_s
        totals.first_batch_s += work_s
        totals.startup_s += wait_s - work_s

    def add_gpu_wait(self, seconds: float) -> None:
        self.totals.gpu_s += seconds

    def note_pinned(self, why_copied: str) -> None:
        self.pinned[why_copied] += 1

    def note_copied(self, reason: str) -> None:
        self.copied[reason] += 1

    def note_start(self, reason: str) -> None:
        _count(self.starts, reason)

    def note_redone(self, start: PassStart) -> None:
        """The latest pass has begun again, with other workers."""
        self.pass_starts[-1] = start

    def refreshes(self) -> dict[str, int]:
        return {why: count for why, count in self.starts.most_common() if why != FIRST_USE}

    def note_fallback(self, cause: str) -> None:
        _count(self.fallbacks, cause)

    def describe_pool(self, lane: str, detail: str, workers: int) -> None:
        self.lane, self.lane_detail, self.workers = lane, detail, workers

    def _note_slow(self, timing: _core.Timing, indices: Any, is_opening: bool) -> None:
        if is_opening and timing.slowest_at <= 0:
            return  # A worker's first sample pays for imports and for opening files.
        index, seconds = indices, timing.fetch_s
        if timing.slowest_at >= 0 and type(indices) is list:
            index, seconds = indices[timing.slowest_at], timing.slowest_s
        if seconds <= self._slowest_threshold_s or index is None or type(index) is list:
            return  # A stream has no indices, and a batch fetched whole has no slowest sample.
        index = (
            int(index)
            if hasattr(index, "__index__") and not getattr(index, "ndim", 0)
            else repr(index)
        )
        self.slowest[index] = max(seconds, self.slowest.get(index, 0.0))
        if len(self.slowest) > _SLOWEST_KEPT:
            del self.slowest[min(self.slowest, key=self.slowest.__getitem__)]
            self._slowest_threshold_s = min(self.slowest.values())
