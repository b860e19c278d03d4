"""The thread lane: Python threads that share the parent's dataset."""

import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

from fastloader._core import Kind
from fastloader.compat import cpython
from fastloader.pool.base import Pool, Spec
from fastloader.pool.exit import worker_threads
from fastloader.pool.job import Job, PassPlan, Tell
from fastloader.pool.worker import Host, serve
from fastloader.stats.recorder import Recorder
from fastloader.transport.unpack import Handover


class _ThreadHost(Host):
    is_thread = True

    def __init__(self) -> None:
        self.job: Job | None = None
        self.handover: Handover = Handover()

    def enter(self, extras: None, tell: Tell) -> tuple[Job, Sequence[Any]]:
        if self.job is None:
            raise RuntimeError("The pass ended before this worker began it.")
        return self.job, ()


class ThreadPool(Pool):
    lane = "thread"

    def __init__(self, spec: Spec, recorder: Recorder) -> None:
        super().__init__(spec, recorder)
        self._host = _ThreadHost()
        self._threads: list[threading.Thread] = []

    def _take_job(self, job: Job, size: int) -> None:
        self._host.job = job

    def _drop_job(self) -> None:
        super()._drop_job()
        self._host.job = None

    def _handshake(self, kind: Kind, body: bytes, timeout_s: float | None) -> str | None:
        try:
            return super()._handshake(kind, body, timeout_s)
        finally:
            self._host.handover.clear()  # That of the batches which were just discarded.

    def _launch(self, worker: int) -> None:
        arguments = self._dispatcher.local_port(worker), worker, self._host
        name = f"fastloader-worker-{worker}"
        self._threads.append(threading.Thread(target=serve, args=arguments, name=name, daemon=True))
        worker_threads.add(self._threads[-1])
        self._threads[-1].start()

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        self._dispatcher.send(worker, Kind.BEGIN, 0, pickle.dumps((plan, None)))

    def _stop_workers(self, wait_s: float) -> None:
        """A thread cannot be killed. One that is stuck exits when its sample returns."""
        threads, self._threads = self._threads, []
        deadline = time.monotonic() + wait_s
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def stack(self, worker: int) -> str:
        return cpython.stack_of(self._threads[worker])
