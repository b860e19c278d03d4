"""The native lane: C++ threads that fill whole batches, with no Python and no other process."""

import ctypes
import dataclasses
import itertools
import math
import threading
import time
from typing import Any

from fastloader import _core, pass_seed
from fastloader._core import Kind
from fastloader.pool.base import Listener, Pool
from fastloader.pool.failures import Failure
from fastloader.pool.fetch import Fetcher
from fastloader.pool.job import Job, Likeness, PassPlan
from fastloader.readers import NativePlan
from fastloader.transport.stacking import TORCH_DTYPES
from fastloader.transport.structure import to_numpy
from fastloader.transport.unpack import Slots, copied_tensor, tensor_on


@dataclasses.dataclass(kw_only=True)
class NativeJob(Job):
    native: NativePlan
    gives_arrays: bool = False  # Its collate_fn is numpy_collate.


class NativePool(Pool):
    lane = "native"
    has_state = False

    def __init__(self, capacity: int, listener: Listener) -> None:
        super().__init__(capacity, listener)
        self.first_batch = _core.SharedBatch.create()
        self._awaits_first_task = False
        self._workers: list[_core.NativeWorker] = []
        self._current: tuple[NativeJob, NativePlan] | None = None

    def _take_job(self, job: Job, size: int) -> None:
        assert isinstance(job, NativeJob)
        self._current, self._awaits_first_task = (job, job.native), True

    def _resume(self, job: Job) -> bool:
        assert self._current is not None
        return Likeness(job) == Likeness(self._current[0])

    def _drop_job(self) -> None:
        super()._drop_job()
        self._current = None

    def _launch(self, worker: int) -> None:
        self._workers.append(_core.NativeWorker(self._dispatcher, worker, self.first_batch))

    def _begin_worker(self, worker: int, plan: PassPlan) -> None:
        assert self._current is not None
        self._workers[worker].set_source(self._current[1].source)
        self._dispatcher.send(worker, Kind.BEGIN, plan.pass_seed, b"")

    def send(self, worker: int, position: int, indices: Any) -> None:
        assert self._current is not None
        try:
            body = self._current[1].locate(indices).tobytes()
        except Exception:
            body = b""  # The worker refuses an empty task, and recover() takes it from there.
        helpers = set(range(self.size)) - {worker} if self._awaits_first_task else ()
        if self._awaits_first_task:
            self._awaits_first_task = False
            self.first_batch.expect(position, self.size)
        self._dispatcher.send(worker, Kind.TASK, position, body)
        for helper in helpers:
            self._dispatcher.send(helper, Kind.HELP, position, b"")

    def unpack(self, body: bytes, indices: Any, slots: Slots) -> Any:
        assert self._current is not None
        job, native = self._current
        large = map(slots.for_array if job.gives_arrays else slots.for_tensor, itertools.count())
        small, tensors = memoryview(body), []
        for dtype, sample_shape in native.fields:
            shape = (len(indices), *sample_shape)
            size_bytes = math.prod(shape) * dtype.itemsize
            if size_bytes < _core.SMALL_LEAF_BYTES:
                tensors.append(copied_tensor(small[:size_bytes], TORCH_DTYPES[dtype], shape))
                small = small[size_bytes:]
            else:
                tensors.append(tensor_on(next(large), 0, TORCH_DTYPES[dtype], shape))
        batch = native.assemble(tensors)
        return to_numpy(batch) if job.gives_arrays else batch

    def recover(self, message: _core.Message, indices: Any) -> Any:
        """Fetch the batch through Python, which has the same values and the exact errors."""
        assert self._current is not None and self._plan is not None
        previous, pass_seed.current.value = pass_seed.current.value, self._plan.pass_seed
        try:
            return Fetcher(self._current[0], None).fetch(indices, _core.Timing())
        except Exception:
            where = f"in DataLoader worker thread {message.worker}"
            failure = Failure(where)
        finally:
            pass_seed.current.value = previous
        failure.reraise()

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
