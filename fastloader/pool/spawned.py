"""Workers under spawn and forkserver. Each pass's job is sent anew, to kept workers or spares."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from fastloader import system
from fastloader._core import Kind
from fastloader.compat import cpython
from fastloader.pool.base import Spec
from fastloader.pool.job import Job, JobIdentity, PassPlan
from fastloader.pool.process import Crew, ProcessPool
from fastloader.pool.shipment import Shipment, main_script, ship
from fastloader.pool.spawned_host import Extras, Imported, SpawnedHost, Started
from fastloader.reuse import imports, settings
from fastloader.stats.recorder import Recorder


class SpawnedPool(ProcessPool):
    def __init__(self, spec: Spec, recorder: Recorder) -> None:
        super().__init__(spec, recorder)
        self._settings: settings.Settings = {}
        self._shipments: list[Shipment] = []
        self._shipped: JobIdentity | None = None  # The promise keeps the shipments.
        self._libraries: dict[str, None] = {}  # Those that workers have imported, in order.
        self._sources: dict[str, imports.Stamp] = {}  # The user's files that these workers have.

    def start(self, job: Job, size: int, wait: bool) -> None:
        self._dismiss_if_outdated()
        self._libraries = self._libraries or dict.fromkeys(imports.likely_libraries())
        super().start(job, size, wait)

    def begin(self, job: Job, plan: PassPlan, size: int) -> None:
        self._plan = plan
        self._dismiss_if_outdated()
        self._launch_up_to(size)  # They import torch while the job is being pickled.
        super().begin(job, plan, size)

    def has_begun(self, worker: int) -> bool:
        return worker not in self._starting and super().has_begun(worker)

    def _hear(self, note: Any) -> None:
        if isinstance(note, Imported):
            self._libraries |= dict.fromkeys(note.libraries)
            self._sources = note.sources | self._sources
        elif isinstance(note, Started):
            self._starting.discard(note.worker)
        else:
            super()._hear(note)

    def _dismiss_if_outdated(self) -> None:
        now = settings.inherited_by_spawn()
        changed = settings.first_difference(self._settings, now)
        edited = (path for path, stamp in self._sources.items() if imports.stamp_of(path) != stamp)
        if changed := changed or (None if self._is_promised else next(edited, None)):
            self.dismiss(f"{changed} changed")
            self._drop_spares()
            self._doubted_passes = 0
        self._settings = now
        for worker in self._dispatcher.dead_workers():
            self._recorder.note_start("an idle worker had died")
            self._launch(worker)

    def _start_over(self, reason: str) -> None:
        super()._start_over(reason)
        self._sources = {}

    def _take_job(self, job: Job, size: int) -> None:
        if not self._shipments or self._shipped != JobIdentity(job):
            self._shipments = job.shipments or ship(job, size)
            self._shipped = JobIdentity(job) if self._is_promised else None
        self.known_definitions = self._shipments[0].by_value

    def _drop_job(self) -> None:
        super()._drop_job()
        if self.closed or not self._is_promised:
            self._shipments, self.known_definitions = [], ()

    def resume(self, job: Job) -> bool:
        return (
            self._shipped == JobIdentity(job)
            and self._settings == settings.inherited_by_spawn()
            and not self._dispatcher.dead_workers()
        )

    def _launch(self, worker: int) -> None:
        self._starting.add(worker)
        self._spawn(self._crew(), worker, self._doubt_at_start())

    def _start_spares(self, crew: Crew, count: int, doubt: str | None) -> None:
        if self._settings == settings.inherited_by_spawn():
            for worker in range(count):
                self._spawn(crew, worker, doubt)

    def _take_on(self, spares: Crew) -> None:
        super()._take_on(spares)
        self._starting = set(self._workers)

    def _spawn(self, crew: Crew, worker: int, doubt: str | None) -> None:
        system.start_helpers()
        if self._context.get_start_method() == "forkserver":
            from multiprocessing import forkserver

            with _without_unreadable_main():
                forkserver.ensure_running()  # Here, so that it inherits no signal mask either.
        # A worker whose pass has begun imports everything in the user's own order.
        libraries = list(self._libraries) if crew is self._spares or not self._plan else []
        make_host = partial(SpawnedHost, worker, libraries, doubt, self._is_promised)
        prepared: Any = self._prepare_worker(crew, worker, make_host)
        with cpython.withholding_main(prepared.process.name):
            self._start_process(crew, worker, prepared)

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        shipment, main = self._shipments[worker % len(self._shipments)], {}
        if worker in self._starting:
            with _without_unreadable_main():
                main = cpython.describe_main()
        numbers = shipment.descriptors
        extras = Extras(shipment.extents, len(numbers), shipment.own_part(), shipment.named, main)
        self._send_with(worker, Kind.BEGIN, (plan, extras), numbers)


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
