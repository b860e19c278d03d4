"""With more workers than CPUs, a pass's first batches are loaded in the order of need.

All at once, 8 workers on 2 CPUs deliver the first batch after four batches' time. So a worker holds
each of its first tasks back while as many earlier ones are unanswered as there are CPUs. It waits
no longer than those should take by its own CPU time in the last pass, so workers that mostly wait
for storage are hardly held up.
"""

import time

from fastloader import _core
from fastloader.pool.job import PassPlan

_PACED_TASKS = 2
_PATIENCE = 1.25


class Pace:
    def __init__(self, port: _core.Port, worker: int) -> None:
        self._port, self._worker = port, worker
        self.task_cpu_s, self._is_cut_short = 0.0, False
        self._tasks = self._cpus = self._workers = 0
        self._began_at = self._cpu_at_begin_s = 0.0

    def begin(self, plan: PassPlan) -> None:
        self.end()
        self.task_cpu_s = self.task_cpu_s or plan.task_cpu_s
        self._cpus, self._workers = plan.cpus or 0, plan.num_workers
        self._began_at, self._cpu_at_begin_s = time.perf_counter(), time.thread_time()
        self._await_turn()  # Beginning takes CPU time too.

    def await_task(self) -> None:
        if self._tasks < _PACED_TASKS:
            self._await_turn()
        self._tasks += 1

    def note_task_done(self) -> None:
        if self._tasks <= _PACED_TASKS and self._port.cancelled:
            self._is_cut_short = True

    def end(self) -> None:
        if self._tasks:
            task_cpu_s = (time.thread_time() - self._cpu_at_begin_s) / self._tasks
            # Tasks that were cut short, or never begun, show only that one takes at least this.
            self.task_cpu_s = max(task_cpu_s, self.task_cpu_s if self._is_cut_short else 0.0)
        self._tasks, self._is_cut_short = 0, False

    def _await_turn(self) -> None:
        place = self._tasks * self._workers + self._worker
        if 0 < self._cpus <= place and self._cpus < self._workers:
            due_at = self._began_at + place // self._cpus * self.task_cpu_s * _PATIENCE
            self._port.await_turn(place - self._cpus + 1, due_at - time.perf_counter())
