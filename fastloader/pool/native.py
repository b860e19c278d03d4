"""The native lane: C++ threads that fill whole batches, with no Python and no other process."""

import contextlib
import ctypes
import dataclasses
import struct
import threading
import time
from collections import Counter
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from fastloader import _core, system
from fastloader._core import Kind
from fastloader.contract.declined import Declined
from fastloader.contract.source import Form, NativeSource, Varying
from fastloader.pool.base import Pool, Spec
from fastloader.pool.failures import Failure
from fastloader.pool.fetch import Fetcher
from fastloader.pool.job import Job, JobIdentity, PassPlan
from fastloader.randomness import pass_seed
from fastloader.randomness.generators import Generators
from fastloader.randomness.seeds import derive_seed
from fastloader.stats.recorder import Recorder
from fastloader.transport import compact
from fastloader.transport.stacking import TORCH_DTYPES
from fastloader.transport.structure import numpy_collate, to_numpy
from fastloader.transport.unpack import Slots

_PLACES = Form(np.dtype(np.int64), (3,))  # A VaryingValue of csrc/pool/batch_source.h.
_DRAWN_SO_FAR = struct.Struct("=3Qq")  # Of csrc/pool/native_worker.h.


def _values(places: list[list[int]], field: Varying, slots: Slots, first_slot: int) -> Any:
    blocks = {block: slots.for_copying(first_slot + block) for block, _, _ in places}
    values = [bytes(blocks[block][offset : offset + size]) for block, offset, size in places]
    values = list(map(field.decode, values)) if field.decode else values
    return default_collate(values) if field.is_collated else values


class NativePool(Pool):
    """Its threads read `job.source.dataset`, which is frozen, and never `job.dataset`."""

    lane = "native"
    sees_a_copy = True

    def __init__(self, spec: Spec, recorder: Recorder) -> None:
        super().__init__(spec, recorder)
        self.first_batch = _core.SharedBatch.create()
        self._draws = self._awaits_first_task = False
        # For workers that draw: by position, the worker and body of each task that is yet to be
        # unpacked. And by worker, how many of its next answers have drawn the wrong numbers.
        self._unanswered: dict[int, tuple[int, bytes]] = {}
        self._spoilt: Counter[int] = Counter()
        self._workers: list[_core.NativeWorker] = []
        self._current: tuple[Job, NativeSource] | None = None

    def _take_job(self, job: Job, size: int) -> None:
        assert job.source is not None
        self._current, self._awaits_first_task = (job, job.source), True
        self._draws = job.source.draws
        self._forget_tasks()

    def _forget_tasks(self) -> None:
        self._unanswered.clear()
        self._spoilt.clear()

    def resume(self, job: Job) -> bool:
        assert self._current is not None
        return JobIdentity(job) == JobIdentity(self._current[0])

    def _drop_job(self) -> None:
        super()._drop_job()
        self._current = None

    def _launch(self, worker: int) -> None:
        self._workers.append(_core.NativeWorker(self._dispatcher, worker, self.first_batch))

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        assert self._current is not None
        self._workers[worker].set_source(self._current[1].core)
        self._dispatcher.send(worker, Kind.BEGIN, plan.pass_seed, b"")
        self._seed(worker, plan.base_seed + worker)

    def _seed(self, worker: int, seed: int, torch_words: int = 0, python_words: int = 0) -> None:
        if self._draws:
            body = _DRAWN_SO_FAR.pack(seed, torch_words, python_words, 0)
            self._dispatcher.send(worker, Kind.SEED, 0, body)

    def rewind(self, plan: PassPlan, timeout_s: float | None) -> str | None:
        if problem := super().rewind(plan, timeout_s):
            return problem
        assert self._current is not None
        job, self._awaits_first_task = self._current[0], True
        self._forget_tasks()
        if job.source and job.source.renew:
            with contextlib.suppress(Declined):
                source = job.source.renew()
                for worker in self._workers:
                    worker.set_source(source.core)
                self._current = job, source
        return None

    def send(self, worker: int, position: int, indices: Any) -> None:
        assert self._current is not None and self._plan is not None
        if self._plan.seeds_by_batch:
            self._seed(worker, derive_seed(self._plan.pass_seed, position))
        try:
            body = self._current[1].locate(indices).tobytes()
        except Exception:
            body = b""  # The worker refuses an empty task, and recover() takes it from there.
        if self._draws and not self._plan.seeds_by_batch:
            self._unanswered[position] = worker, body
        helpers = set(range(self.size)) - {worker} if self._awaits_first_task else ()
        if self._awaits_first_task:
            self._awaits_first_task = False
            self.first_batch.expect(position, self.size)
        self._dispatcher.send(worker, Kind.TASK, position, body)
        for helper in helpers:
            self._dispatcher.send(helper, Kind.HELP, position, b"")

    def collect(self, timeout_s: float) -> list[int]:
        known = len(self.inbox)
        dead = super().collect(timeout_s)
        self._drop_spoilt(known)
        return dead

    def _drop_spoilt(self, first: int) -> None:
        for message in self.inbox[first:] if self._spoilt else ():
            if message.kind is not Kind.DONE and self._spoilt[message.worker]:
                self._spoilt -= Counter([message.worker])
                self.inbox.remove(message)

    def unpack(self, body: bytes, indices: Any, slots: Slots) -> Any:
        assert self._current is not None
        job, source = self._current
        gives_arrays = job.collate_fn is numpy_collate
        forms = (field if isinstance(field, Form) else _PLACES for field in source.fields)
        leaves = tuple((TORCH_DTYPES[dtype], (len(indices), *shape)) for dtype, shape in forms)
        layout = compact.layout_of(leaves)
        columns: list[Any] = layout.tensors(
            body, 0, slots.for_array if gives_arrays else slots.for_tensor
        )
        drawn = _DRAWN_SO_FAR.unpack(body[-_DRAWN_SO_FAR.size :]) if self._draws else (0, 0, 0, 0)
        try:
            for number, field in enumerate(source.fields):
                if isinstance(field, Varying):
                    columns[number] = _values(
                        columns[number].tolist(), field, slots, len(layout.large)
                    )
        except ValueError:
            return self._fetch_in_python(indices, 0, *drawn)  # For the error that names the record.
        self._unanswered.pop(drawn[-1], None)
        batch = source.assemble(columns)
        return to_numpy(batch) if gives_arrays else batch

    def recover(self, message: _core.Message, indices: Any) -> Any:
        drawn = _DRAWN_SO_FAR.unpack_from(message.body)
        return self._fetch_in_python(indices, message.worker, *drawn)

    def cause_of(self, message: _core.Message) -> str:
        return system.decode_name(message.body[_DRAWN_SO_FAR.size :])

    def _fetch_in_python(self, indices: Any, worker: int, *drawn: int) -> Any:
        """Loads a batch with the exact errors, and draws what the worker would have."""
        assert self._current is not None and self._plan is not None
        (job, source), (seed, torch_words, python_words, position) = self._current, drawn
        before = Generators.seeded(seed, torch_words, python_words)
        generators = before.copy()
        fetcher = Fetcher(dataclasses.replace(job, dataset=source.dataset), None)
        try:
            with pass_seed.using(self._plan.pass_seed, position), self._lending(generators):
                return fetcher.fetch(indices, _core.Timing())
        except Exception:
            failure = Failure(f"in DataLoader worker thread {worker}")
        finally:
            if position in self._unanswered:
                more = before.words_until(generators)
                self._go_on_from(position, seed, torch_words + more[0], python_words + more[1])
        failure.reraise()

    def _lending(self, generators: Generators) -> contextlib.AbstractContextManager[None]:
        return generators.as_globals() if self._draws else contextlib.nullcontext()

    def _go_on_from(self, position: int, seed: int, torch_words: int, python_words: int) -> None:
        """Has a worker redo its tasks after that one, with its generators where Python left them.

        C++ cannot know how far Python gets in a batch, and so how much torch's worker had drawn.
        """
        worker, _ = self._unanswered.pop(position)
        tasks = self._unanswered.items()
        later = {at: body for at, (whose, body) in tasks if whose == worker and at > position}
        self._spoilt += Counter({worker: len(later)})
        self._drop_spoilt(1)  # The first is the answer in hand.
        self._seed(worker, seed, torch_words, python_words)
        for at, body in later.items():
            self._dispatcher.send(worker, Kind.TASK, at, body)

    def _stop_workers(self, wait_s: float) -> None:
        workers, self._workers = self._workers, []

        def join(in_use: object) -> None:
            for worker in workers:
                worker.join()

        if self._current is None:
            join(None)
            return
        # One may be stuck reading a network drive. The thread keeps its source alive meanwhile.
        waiter = threading.Thread(target=join, args=(self._current,), daemon=True)
        try:
            waiter.start()
        except RuntimeError:  # The interpreter is exiting, and dropping a worker would join it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((workers, self._current)))
            time.sleep(wait_s)
        else:
            waiter.join(wait_s)
