"""The clocks behind `stats()`: one that stops for Python's collector, and the CPU's."""

import gc
import threading
from time import perf_counter, process_time, thread_time

from fastloader import _core

clock_without_gc = _core.clock_without_gc
collected_s = _core.collected_s

_LONGEST_LAP_S = 0.005


def time_the_collector() -> None:
    """From now on, in this process. It takes about 2 µs for each collection."""
    if _core.time_collection not in gc.callbacks:
        gc.callbacks.append(_core.time_collection)


class CpuLaps:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._own_s, self._all_s = thread_time(), process_time()
        self._queued_s = _core.queued_s()
        self._began_at = self._due_at = perf_counter()

    def lap_if_due(self) -> tuple[float, float, float]:
        """A lap takes system calls, so quick batches share one. It trails by an eighth at most."""
        if (now := perf_counter()) < self._due_at:
            return 0.0, 0.0, 0.0
        self._due_at = now + min(_LONGEST_LAP_S, (now - self._began_at) / 8)
        return self.lap()

    def lap(self) -> tuple[float, float, float]:
        """Gives this thread's CPU time since the last lap, the others', and its wait for a CPU."""
        own_s, all_s, queued_s = thread_time(), process_time(), _core.queued_s()
        queued_lap_s, self._queued_s = max(0.0, queued_s - self._queued_s), queued_s
        own_lap_s, all_lap_s = own_s - self._own_s, all_s - self._all_s
        self._own_s, self._all_s = own_s, all_s
        before, self._thread = self._thread, threading.get_ident()
        if before != self._thread:  # The two readings are of different clocks.
            return all_lap_s, 0.0, 0.0
        return own_lap_s, max(0.0, all_lap_s - own_lap_s), queued_lap_s
