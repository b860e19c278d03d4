"""Workers under spawn and forkserver: the interpreters are kept, and the job is sent anew."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastloader import system
from fastloader._core import Kind
from fastloader.compat import cpython
from fastloader.pool.base import Listener
from fastloader.pool.job import Job, Likeness, PassPlan
from fastloader.pool.process import ProcessPool, flush_streams, wind_up_process
from fastloader.pool.shipment import Shipment, main_script, unship
from fastloader.pool.worker import Host, Tell
from fastloader.reuse import entropy, settings, unpickled
from fastloader.reuse.leftovers import Baseline, note_users_exit_hooks
from fastloader.reuse.snapshot import Scope, Snapshot, Uncomparable
from fastloader.reuse.walk import take_snapshot

# For the user's globals in a worker. A new interpreter costs seconds, so look far.
_BUDGET_S = 0.5


class _JobExtras(NamedTuple):
    extents: Sequence[tuple[int, int]]
    descriptor_count: int
    own_part: bytes
    named: list[unpickled.Name]
    unseeded: set[str]
    is_promised: bool


class _Started(NamedTuple):
    worker: int


class SpawnedPool(ProcessPool):
    def __init__(self, capacity: int, listener: Listener, context: Any, is_promised: bool) -> None:
        super().__init__(capacity, listener, context)
        self._is_promised = is_promised
        self._settings: settings.Settings = {}
        self._shipment: Shipment | None = None
        self._shipped: Likeness | None = None  # Only under the promise, which keeps the shipment.
        self._verdicts = entropy.Verdicts()

    def start(self, job: Job, size: int, wait: bool) -> None:
        self._dismiss_if_outdated()
        super().start(job, size, wait)

    def begin(self, job: Job, plan: PassPlan, size: int) -> None:
        self.start(job, size, wait=False)  # They import torch while the job is being pickled.
        super().begin(job, plan, size)

    def end(self) -> None:
        super().end()
        if objection := self._verdicts.objection():
            self.dismiss(objection)

    def _hear(self, note: Any) -> None:
        if isinstance(note, entropy.Report):
            self._verdicts.add(note)
        elif isinstance(note, _Started):
            self._starting.discard(note.worker)
        else:
            super()._hear(note)

    def _dismiss_if_outdated(self) -> None:
        now = settings.inherited_by_spawn()
        if self._settings and (changed := settings.first_difference(self._settings, now)):
            self.dismiss(f"{changed} changed")
            self._verdicts = entropy.Verdicts()  # An import may rightly give other values now.
        self._settings = now
        for worker in self._dispatcher.dead_workers():
            self._listener.note_start("an idle worker had died")
            self._launch(worker)

    def _take_job(self, job: Job, size: int) -> None:
        if self._shipment is None or self._shipped != Likeness(job):
            self._shipment = job.shipment or Shipment(job)
            self._shipped = Likeness(job) if self._is_promised else None
        self.known_definitions = self._shipment.by_value

    def _drop_job(self) -> None:
        super()._drop_job()
        if self.closed or not self._is_promised:
            self._shipment, self.known_definitions = None, ()

    def _resume(self, job: Job) -> bool:
        return (
            self._shipped == Likeness(job)
            and self._settings == settings.inherited_by_spawn()
            and not self._dispatcher.dead_workers()
        )

    def _launch(self, worker: int) -> None:
        system.start_helpers()
        with _without_unreadable_main():
            if self._context.get_start_method() == "forkserver":
                from multiprocessing import forkserver

                forkserver.ensure_running()  # Here, so that it inherits no signal mask either.
            self._starting.add(worker)
            self._start_process(worker, partial(_SpawnedHost, worker))

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        shipment = self._shipment
        assert shipment is not None
        named, numbers = [*shipment.named, *self._unpickled], shipment.descriptors
        unseeded = self._verdicts.unseeded
        extras = _JobExtras(
            shipment.extents, len(numbers), shipment.own_part(), named, unseeded, self._is_promised
        )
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


class _SpawnedHost(Host):
    def __init__(self, worker: int, link: system.WorkersEnd) -> None:
        self._link = link
        self._news: _Started | None = _Started(worker)
        self._open_numbers = set(system.open_files())
        self._named: list[unpickled.Name] | None = None
        # The user's modules as their imports left them, and then what came with the job.
        self._undo: list[Snapshot] = []
        self._why_uncomparable: str | None = None
        note_users_exit_hooks()
        gc.freeze()

    def enter(self, extras: _JobExtras, tell: Tell) -> tuple[Job, Sequence[Any]]:
        numbers = list(self._link.receive(extras.descriptor_count))
        scope = Scope(_BUDGET_S, refuses_libraries=False, is_lenient=extras.is_promised)
        # Unpickling runs the user's code too, so the imports come first, and then the snapshot.
        if extras.named != self._named:
            self._named, self._undo = extras.named, []
            if self._watch([_import(name) for name in extras.named], scope):
                self._imported = entropy.Imported(self._undo[0])
                tell(entropy.Report(self._imported.draws, []))
        if not self._why_uncomparable:
            self._imported.draw_again(extras.unseeded)
        self._baseline = Baseline(self._open_numbers)
        try:
            job, by_value, imported = unship(extras.extents, numbers, extras.own_part)
        except BaseException:
            self._why_uncomparable = "a worker could not unpickle the dataset"
            raise
        # The job's own objects need no watching, since they are dropped.
        if not self._why_uncomparable:
            known = self._undo[0].tape.contains
            if unwatched := [each for each in [*imported, *by_value] if not known(each)]:
                self._watch(unwatched, scope)
        if self._news:
            tell(self._news)
            self._news = None
        return job, by_value

    def _watch(self, definitions: list[Any], scope: Scope) -> bool:
        try:
            self._undo.append(take_snapshot({"the code of the dataset": definitions}, scope))
        except Uncomparable as uncomparable:
            self._why_uncomparable = str(uncomparable)
        return not self._why_uncomparable

    def leave(self, tell: Tell) -> str | None:
        if self._why_uncomparable:
            return self._why_uncomparable
        try:
            problem = unpickled.report(self._undo, tell) or self._restore(tell)
        except Exception as error:
            return f"a worker could not undo its pass: {error!r}"
        gc.freeze()  # What the pass imported, so that the next collection need not walk it.
        return problem

    def _restore(self, tell: Tell) -> str | None:
        libraries = {name for snapshot in self._undo for name in snapshot.libraries}
        packages = {name for snapshot in self._undo for name in snapshot.user_packages}
        for snapshot in reversed(self._undo):
            restored: list[int] = []
            if changed := snapshot.restore(restored) or snapshot.slow_change():
                return f"a worker changed {changed}"
        del self._undo[1:]
        if used := self._imported.generators_among(restored):
            tell(entropy.Report([], used))
        flush_streams()
        return self._baseline.restore(libraries, packages, tolerates_libraries=True)

    def wind_up(self) -> None:
        self._undo = []
        gc.collect()  # A file that the dataset opened is flushed when it goes.
        cpython.run_exit_hooks()
        wind_up_process()


def _import(name: unpickled.Name) -> Any:
    with contextlib.suppress(Exception):  # Unpickling will raise it again, where torch does.
        importlib.import_module(name[0])
    return unpickled.look_up(name)
