"""Workers under spawn and forkserver: the interpreters are kept, and the job is sent anew."""

import atexit
import contextlib
import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastloader.pool.job import Job, PassPlan
from fastloader.pool.process import ProcessPool, flush_streams, wind_up_process
from fastloader.pool.shipment import Shipment, main_script, unship
from fastloader.reuse import descriptors, settings, snapshot
from fastloader.reuse.leftovers import Baseline, note_users_exit_hooks
from fastloader.reuse.walk import take_snapshot


class SpawnedPool(ProcessPool):
    def __init__(self, capacity: int, note_start: Callable[[str], None], context: Any) -> None:
        super().__init__(capacity, note_start, context)
        self._settings: settings.Settings = {}
        self._shipment: Shipment | None = None

    def start(self, job: Job, size: int, wait: bool) -> None:
        self._dismiss_if_outdated()
        super().start(job, size, wait)

    def begin(self, job: Job, plan: PassPlan, size: int) -> None:
        self.start(job, size, wait=False)  # They import torch while the job is being pickled.
        super().begin(job, plan, size)

    def _dismiss_if_outdated(self) -> None:
        now = settings.inherited_by_spawn()
        if self.size and (changed := settings.first_difference(self._settings, now)):
            self.dismiss(f"{changed} changed")
        self._settings = now
        for worker in self._dispatcher.dead_workers():
            self._note_start("an idle worker had died")
            self._launch(worker)

    def _take_job(self, job: Job) -> None:
        self._shipment = job.shipment or Shipment(job)
        self.known_definitions = self._shipment.by_value

    def _drop_job(self) -> None:
        super()._drop_job()
        self._shipment, self.known_definitions = None, ()

    def _launch(self, worker: int) -> None:
        # These helpers serve the whole program, so they must not inherit a worker's signal mask.
        multiprocessing.resource_tracker.ensure_running()
        with _without_unreadable_main():
            if self._context.get_start_method() == "forkserver":
                multiprocessing.forkserver.ensure_running()
            self._start_process(worker, _SpawnedHost)

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        assert self._shipment is not None
        numbers = self._shipment.descriptors
        self._send_begin(worker, plan, (self._shipment.extents, len(numbers)), numbers)


@contextlib.contextmanager
def _without_unreadable_main() -> Iterator[None]:
    """A script read from standard input has a `__file__` that a worker would fail to run."""
    members = vars(sys.modules["__main__"])
    if "__file__" not in members or members.get("__spec__") or main_script():
        yield
        return
    path = members.pop("__file__")
    try:
        yield
    finally:
        members["__file__"] = path


class _SpawnedHost:
    is_thread = False
    idle_limit_s = -1.0

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._open_numbers = set(descriptors.describe(descriptors.open_numbers()))
        self._undo: list[snapshot.Watch] | str = []
        note_users_exit_hooks()
        gc.freeze()

    def enter(self, parcel: Any) -> tuple[Job, Sequence[Any]]:
        extents, count = parcel
        self._undo = "a worker could not unpickle the dataset"
        job, by_value, imported = unship(extents, list(descriptors.receive(self._channel, count)))
        # After the imports, whose effects a new worker would have too. The job's own objects need
        # no watching, since they are dropped.
        self._baseline = Baseline(self._open_numbers, tolerates_libraries=True)
        try:
            roots = {"the code of the dataset": [*imported, *by_value]}
            self._undo = take_snapshot(roots, snapshot.SPAWNED).watches
        except snapshot.Doubt as doubt:
            self._undo = str(doubt)
        return job, by_value

    def leave(self) -> str | None:
        if isinstance(self._undo, str):
            return self._undo
        try:
            changed, self._undo = snapshot.restore(self._undo), []
            flush_streams()
            problem = f"a worker changed {changed}" if changed else self._baseline.restore()
        except Exception as error:
            return f"a worker could not undo its pass: {error!r}"
        gc.freeze()  # What the pass imported, so that the next collection need not walk it.
        return problem

    def wind_up(self) -> None:
        self._undo = []
        gc.collect()  # A file that the dataset opened is flushed when it goes.
        atexit._run_exitfuncs()
        wind_up_process()
