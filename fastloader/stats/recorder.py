"""Running totals. This is on the path of every batch, so it only adds."""

from collections import Counter, deque
from typing import Any

from fastloader import _core

_SLOWEST_KEPT = 5
_REASONS_KEPT = 32


def _count(counts: Counter[str], reason: str) -> None:
    counts[reason if reason in counts or len(counts) < _REASONS_KEPT else "other reasons"] += 1


class Recorder:
    def __init__(self) -> None:
        self.batches = 0
        # The consumer's time, in three parts that add up to its loops.
        self.startup_s = self.wait_s = self.consumer_s = 0.0
        # The work on batches, summed over workers.
        self.fetch_s = self.collate_s = self.transfer_s = 0.0
        self.recent_work_s: deque[float] = deque(maxlen=1024)
        self.slowest: dict[Any, float] = {}  # Seconds, by sample index.
        self._slowest_threshold_s = 0.0
        self.starts: Counter[str] = Counter()
        self.shortcuts: dict[str, str] = {}
        self.shortcut_reads: set[Any] = set()  # The SharedCounters of its shortcuts.
        self.may_warn_of_shuffle: bool | None = None  # None until a true shuffle has begun.
        self.passes_loaded_ahead = self.wrong_guesses = 0
        self.lookahead_obstacle = ""
        self.lane, self.lane_detail, self.workers = "not started", "", 0
        self.pinned: Counter[str] = Counter()  # By why it took a copy, which is "" if it did not.
        self.copied: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.repetition: Any = None  # What judges the workers' fingerprints.

    def add_work(self, timing: _core.Timing, indices: Any) -> None:
        fetch_s, collate_s = timing.fetch_s, timing.collate_s
        self.fetch_s += fetch_s
        self.collate_s += collate_s
        self.transfer_s += timing.pack_s
        self.recent_work_s.append(fetch_s + collate_s)
        if fetch_s > self._slowest_threshold_s:
            self._note_slow(timing, indices)

    def add_first_wait(self, wait_s: float) -> None:
        """Of the wait for a pass's first batch, what loading that batch took is not start-up."""
        work_s = min(wait_s, self.recent_work_s[-1] if self.recent_work_s else 0.0)
        self.wait_s += work_s
        self.startup_s += wait_s - work_s

    def note_pinned(self, why_copied: str) -> None:
        self.pinned[why_copied] += 1

    def note_copied(self, reason: str) -> None:
        self.copied[reason] += 1

    def note_start(self, reason: str) -> None:
        _count(self.starts, reason)

    def note_fallback(self, cause: str) -> None:
        _count(self.fallbacks, cause)

    def describe_pool(self, lane: str, detail: str, workers: int) -> None:
        self.lane, self.lane_detail, self.workers = lane, detail, workers

    def _note_slow(self, timing: _core.Timing, indices: Any) -> None:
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
