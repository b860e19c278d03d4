"""Forked workers: kept while a snapshot proves that a new fork would be the same, else replaced."""

import gc
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastloader import torch_internals
from fastloader.handles import hdf5
from fastloader.pool import thread_pools
from fastloader.pool.job import Job, PassPlan
from fastloader.pool.process import ProcessPool, flush_streams, wind_up_process
from fastloader.reuse import descriptors, settings, snapshot
from fastloader.reuse.leftovers import Baseline
from fastloader.reuse.walk import take_snapshot

# An idle fork keeps alive memory that the parent has freed, and forking again is cheap.
_IDLE_LIMIT_S = 30.0
# A doubt that took this long a walk to find is not looked for again.
_COSTLY_REFERENCES = 5000


@dataclass
class _Origin:
    """The parent as the workers were forked from it."""

    fingerprint: snapshot.Fingerprint
    settings: settings.Settings
    context: object
    flags: tuple[bool, bool, bool]


class ForkedPool(ProcessPool):
    def __init__(
        self, capacity: int, note_start: Callable[[str], None], context: Any, keeps: bool
    ) -> None:
        super().__init__(capacity, note_start, context)
        self._standing_doubt = None if keeps else "reuse_workers=False"
        self._origin: _Origin | None = None
        self._inherited: descriptors.Table = {}
        # For the workers forked next: how to undo a pass, or why they must exit after it.
        self._undo: list[snapshot.Watch] | str = ""
        self._to_send_back: dict[int, list[int]] = {}

    def start(self, job: Job, size: int, wait: bool) -> None:
        try:
            self._take_job(job)
            if self._origin:  # Otherwise the pass must fork for itself.
                super().start(job, size, wait)
        finally:
            self._drop_job()

    def begin(self, job: Job, plan: PassPlan, size: int) -> None:
        try:
            super().begin(job, plan, size)
        finally:
            self._undo = "a worker was added or replaced during a pass"

    def _drop_job(self) -> None:
        super()._drop_job()
        self._undo = ""

    def _take_job(self, job: Job) -> None:
        super()._take_job(job)
        now: _Origin | None = None
        try:
            now, self._undo = self._examine(job)
            change = self._change_since_fork(now) if self.size else None
        except snapshot.Doubt as doubt:
            change = self._undo = str(doubt)
            if doubt.references > _COSTLY_REFERENCES:
                self._standing_doubt = change
        if change:
            self.dismiss(change)
        if self.size == 0:
            self._origin, self._to_send_back = now, {}
            self._inherited = descriptors.describe(descriptors.open_numbers())

    def _examine(self, job: Job) -> tuple[_Origin, list[snapshot.Watch]]:
        if self._standing_doubt:
            raise snapshot.Doubt(self._standing_doubt)
        if hdf5.writable_files():
            raise snapshot.Doubt("an HDF5 file is open for writing")
        roots = {
            "dataset": job.dataset,
            "collate_fn": job.collate_fn,
            "worker_init_fn": job.worker_init_fn,
            "default_collate_fn_map": torch_internals.collate_registry,
        }
        taken = take_snapshot(roots, snapshot.FORKED)
        flags = job.batched, job.drop_last, job.iterable
        inherited = settings.inherited_by_fork() | settings.of_pillow()
        return _Origin(taken.fingerprint, inherited, job.context, flags), taken.watches

    def _change_since_fork(self, now: _Origin) -> str | None:
        before = self._origin
        if before is None or before.flags != now.flags:
            return "the workers were forked for another job"
        if self._dispatcher.dead_workers():
            return "idle workers had exited"
        changed = snapshot.first_difference(before.fingerprint, now.fingerprint)
        changed = changed or settings.first_difference(before.settings, now.settings)
        if changed:
            return f"{changed} changed"
        shared = descriptors.still_shared(self._inherited)
        if isinstance(shared, str):
            return shared
        self._to_send_back = dict.fromkeys(range(self.size), shared)
        return None if before.context == now.context else "the dataset's files changed"

    def _launch(self, worker: int) -> None:
        assert self._job is not None
        writable = hdf5.writable_files()
        hdf5.flush(writable)
        self._to_send_back.pop(worker, None)
        host = partial(
            _ForkedHost, self._job, self._undo, self._inherited, writable, self._plan is None
        )
        # A collection in the child would copy every page that holds an object of the parent's, and
        # could close what the parent merely has not collected yet. So it starts with none due.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            self._start_process(worker, partial(host, was_collecting))
        finally:
            if was_collecting:
                gc.enable()

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        numbers = self._to_send_back.pop(worker, [])
        self._send_begin(worker, plan, numbers, numbers)


class _ForkedHost:
    is_thread = False
    idle_limit_s = _IDLE_LIMIT_S

    def __init__(
        self,
        job: Job,
        undo: list[snapshot.Watch] | str,
        inherited: descriptors.Table,
        writable_hdf5: list[Any],
        starts_idle: bool,
        collects: bool,
        channel: socket.socket,
    ) -> None:
        gc.freeze()
        if collects:
            gc.enable()
        self._job, self._undo, self._channel = job, undo, channel
        hdf5.shield(writable_hdf5)
        thread_pools.revive_after_fork()
        self._inherited = descriptors.Inherited(inherited)
        self._open_numbers = set(descriptors.describe(descriptors.open_numbers()))
        if starts_idle:
            self._inherited.park()

    def enter(self, parcel: list[int]) -> tuple[Job, Sequence[Any]]:
        self._inherited.take_back(self._channel, parcel)
        self._baseline = Baseline(self._open_numbers, tolerates_libraries=False)
        return self._job, ()

    def leave(self) -> str | None:
        if isinstance(self._undo, str):
            return self._undo
        try:
            if changed := snapshot.restore(self._undo):
                return f"a worker changed {changed}"
            flush_streams()
            return self._baseline.restore() or self._inherited.park()
        except Exception:
            return f"a worker could not undo its pass: {sys.exc_info()[1]!r}"

    def wind_up(self) -> None:
        wind_up_process()
