"""Which worker gets each task, and which result the user gets next.

These are torch's rules, since random augmentation depends on them: tasks go round the workers from
the first, passing over those whose stream has ended and, when order is free, those that are full.
"""

from collections import deque
from typing import Any

from fastloader import _core
from fastloader.transport.delivery import PendingBatch


class Task:
    __slots__ = ("indices", "news", "pending", "position", "timing", "worker")

    timing: _core.Timing

    def __init__(self, position: int, indices: Any, worker: int) -> None:
        self.position = position
        self.indices = indices
        self.worker = worker
        self.pending: PendingBatch | None = None
        self.news: Any = None  # For a stream, the fields of its StreamPosition that are new.


class Schedule:
    def __init__(self, workers: int, prefetch: int, in_order: bool, first_worker: int) -> None:
        self.tasks: dict[int, Task] = {}  # Handed out and not yet given to the user.
        self.awaited = 0  # Those of them whose result has not arrived.
        self._prefetch = prefetch
        self._in_order = in_order
        self._line: deque[Task] = deque()  # In the order in which the user gets them.
        self._load: dict[int, int] = {}
        self._cursor = first_worker
        self.resize(workers)

    def resize(self, workers: int) -> None:
        self.workers = workers
        self._active = set(range(workers))
        self._limit = workers * self._prefetch

    def has_room(self) -> bool:
        return len(self.tasks) < self._limit and bool(self._active)

    def is_dry(self) -> bool:
        """Tells whether every worker's stream has ended."""
        return not self._active

    def _next_worker(self) -> int:
        share = -(-self._limit // len(self._active))
        for _ in range(self.workers):
            worker = self._cursor % self.workers
            self._cursor = worker + 1
            if worker in self._active and (self._in_order or self._load.get(worker, 0) < share):
                return worker
        return min(self._active)

    def assign(self, position: int, indices: Any, worker: int | None = None) -> Task:
        worker = self._next_worker() if worker is None else worker
        task = self.tasks[position] = Task(position, indices, worker)
        self._load[worker] = self._load.get(worker, 0) + 1
        self.awaited += 1
        if self._in_order:
            self._line.append(task)
        return task

    def complete(self, task: Task, pending: PendingBatch) -> None:
        task.pending = pending
        self.awaited -= 1
        if not self._in_order:
            self._line.append(task)

    def end_stream(self, task: Task) -> None:
        self._active.discard(task.worker)
        self.awaited -= 1
        self._forget(task)
        if self._in_order:
            self._line.remove(task)

    def next_ready(self) -> Task | None:
        return self._line[0] if self._line and self._line[0].pending else None

    def pop(self) -> None:
        self._forget(self._line.popleft())

    def assignments(self) -> list[tuple[int, int, Any]]:
        return [(task.worker, task.position, task.indices) for task in self.tasks.values()]

    def awaited_from(self, worker: int) -> list[Task]:
        return [task for task in self.tasks.values() if task.worker == worker and not task.pending]

    def blocking_task(self) -> Task | None:
        return next((task for task in self.tasks.values() if not task.pending), None)

    def _forget(self, task: Task) -> None:
        del self.tasks[task.position]
        self._load[task.worker] -= 1
