"""num_workers="auto": finds the count while the loader runs.

Each window of batches is judged once. While the consumer waits and CPUs are idle, more workers are
tried; while workers mostly sit idle, fewer. A trial that does not pay is undone, and not repeated
until the rate of batches has changed a good deal.
"""

import math
from dataclasses import dataclass
from time import perf_counter

from fastloader.contract.pickles import storable
from fastloader.pool.base import Pool
from fastloader.system import resources

MAX_WORKERS = 64
# In batches. It is fixed, so a sampler that reacts to training sees the same with any count.
LOOKAHEAD = 128

_FIRST_GUESS_LIMIT = 8
_WINDOW_S = 0.2
_WAITING = 0.05  # Of the window: the consumer is short of data.
_SPARE_CPU = 0.75  # Of the CPUs: below this, workers are waiting on something else.
_IDLE_WORKERS = 0.45  # Of the workers' time.
_WORTH_GROWING, _HARMLESS_SHRINKING, _NEW_SITUATION = 1.1, 0.95, 2.0  # Ratios of rates.


@storable
class AutoWorkers(int):
    """The value of `num_workers` for "auto": the first guess, as an int that says so."""

    @classmethod
    def first_guess(cls) -> "AutoWorkers":
        return cls(min(resources.cpus_per_rank(), _FIRST_GUESS_LIMIT))


@dataclass
class _Window:
    started: float
    cpu_s: float
    to_skip: int  # Batches that were already under way, and say nothing of the present count.
    batches: int = 0
    wait_s: float = 0.0
    work_s: float = 0.0


class Tuner:
    """Belongs to the loader, so that later passes start with what earlier ones found."""

    def __init__(self, first_guess: int) -> None:
        self.workers = int(first_guess)
        self._cpus = resources.rank_cpus()
        self._floor, self._ceiling = 1, MAX_WORKERS
        self._bounded_at_rate = 0.0
        self._trial: tuple[int, float] | None = None  # The count before it, and that count's rate.
        self._window: _Window | None = None
        self._paused_at: float | None = None
        self._has_judged_pass = False

    def pause(self) -> None:
        """Between passes. A window may span several, since an epoch can be shorter than one."""
        self._paused_at = perf_counter()
        if self._has_judged_pass:  # The next is long enough too, so skip its slow start.
            self._window, self._has_judged_pass = None, False

    def observe(self, pool: Pool, active: int, wait_s: float, work_s: float) -> None:
        now, window = perf_counter(), self._window
        if active != self.workers:  # New workers are still starting.
            self._window = None
        elif window is None or (window.to_skip and self._paused_at is not None):
            self._window, self._paused_at = _Window(now, pool.cpu_s(), 2 * active), None
        elif self._paused_at is not None:
            window.started += now - self._paused_at
            self._paused_at = None
        elif window.to_skip:
            window.to_skip -= 1
            window.started, window.cpu_s = now, pool.cpu_s()
        else:
            window.batches += 1
            window.wait_s += wait_s
            window.work_s += work_s
            # Whole rounds, since workers tend to deliver together.
            if now - window.started >= _WINDOW_S and window.batches % active == 0:
                self._judge(pool, window, now - window.started)
                self._window = _Window(now, pool.cpu_s(), 0) if self.workers == active else None

    def _judge(self, pool: Pool, window: _Window, length_s: float) -> None:
        rate, self._has_judged_pass = window.batches / length_s, True
        if self._trial:
            (before, before_rate), self._trial = self._trial, None
            grew = self.workers > before
            is_slower = rate < before_rate * (_WORTH_GROWING if grew else _HARMLESS_SHRINKING)
            # If the loop does not wait, its rate is the training step's doing.
            if is_slower and (grew or window.wait_s > _WAITING * length_s):
                self._floor, self._ceiling = (
                    (self._floor, before) if grew else (before, self._ceiling)
                )
                self.workers, self._bounded_at_rate = before, before_rate
                return
        elif not rate / _NEW_SITUATION < self._bounded_at_rate < rate * _NEW_SITUATION:
            self._floor, self._ceiling = 1, MAX_WORKERS

        cpu_share = max(pool.cpu_s() - window.cpu_s, 1e-9) / length_s / self._cpus
        busy_share = window.work_s / length_s / self.workers
        wanted = self.workers
        if busy_share < _IDLE_WORKERS:
            wanted = max(self._floor, math.ceil(self.workers * busy_share / 0.7))
        elif window.wait_s > _WAITING * length_s:
            if cpu_share < _SPARE_CPU:
                wanted = math.ceil(self.workers * min(4.0, 0.95 / cpu_share))
            elif self.workers < self._cpus:
                wanted = math.ceil(self._cpus)
            wanted = min(wanted, max(self._ceiling, self.workers), pool.size + _affordable(pool))
        if wanted != self.workers:
            self._trial, self.workers = (self.workers, rate), wanted


def _affordable(pool: Pool) -> int:
    """Tells how many more workers fit in half of this rank's share of the free memory."""
    each_bytes = pool.worker_bytes() + pool.receiver.ring.size_bytes // pool.size
    return resources.free_memory_bytes() // resources.local_ranks() // 2 // max(each_bytes, 1)
