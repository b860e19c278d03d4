"""Turns a loader's arguments, as they stand at iter(), into a job and a kind of pool."""

import multiprocessing
import multiprocessing.context
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, default_collate

from fastloader.compat import cpython, torch_internals
from fastloader.epoch.autotune import MAX_WORKERS, AutoWorkers
from fastloader.pool.base import Spec
from fastloader.pool.job import Job
from fastloader.pool.native import NativeJob
from fastloader.readers import ImagePlanner, plan_native
from fastloader.reuse.origin import only_seeds
from fastloader.shortcuts.frozen import Freezer
from fastloader.transport.structure import numpy_collate

if TYPE_CHECKING:
    from fastloader.loader import DataLoader

WORKER_MODES = ("auto", "process", "thread")
_INIT_IS_PYTHON = "worker_init_fn is Python code"


def plain_job(loader: "DataLoader") -> Job:
    return Job(
        loader.dataset,
        loader.collate_fn,
        loader.worker_init_fn,
        batched=loader.batch_sampler is not None,
        drop_last=loader.drop_last,
        iterable=isinstance(loader.dataset, IterableDataset),
    )


def left_to_torch(loader: "DataLoader") -> str | None:
    """Why torch's own iterator must do this pass, if it must."""
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "the dataset is a DataPipe"
    if torch_internals.pins_for_another_device(loader):
        return "pin_memory_device is not a CUDA device"
    context = loader.multiprocessing_context
    if loader.num_workers and context and type(context).__module__ != "multiprocessing.context":
        return "multiprocessing_context is not one of Python's own"
    obstacle = torch_internals.hook_obstacle() or torch_internals.loader_obstacle()
    if loader.num_workers and loader.worker_mode != "thread":
        obstacle = obstacle or cpython.process_obstacle()
    return obstacle or None


def is_tuned(loader: "DataLoader") -> bool:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return isinstance(loader.num_workers, AutoWorkers) and not is_stream


def is_promised(loader: "DataLoader") -> bool:
    """Persistent workers are torch's own kind of promise, and keep their state."""
    return loader.reuse_workers == "always" and not loader.persistent_workers


@dataclass
class Lane:
    job: Job
    spec: Spec
    description: str


def choose_lane(loader: "DataLoader", images: ImagePlanner | str, freezer: Freezer) -> Lane:
    job = plain_job(loader)
    name: str = loader.worker_mode
    remark = ""
    if name == "auto":
        freezer.begin(_would_fork(loader), is_promised(loader))
        native = _native_job(job, images, freezer)
        freezer.end()
        if isinstance(native, NativeJob):
            name, job, remark = "native", native, native.native.remark
        else:
            name, remark = "process", native
    if name == "process":
        name = (loader.multiprocessing_context or multiprocessing).get_start_method()
        remark = f"{name}; not native: {remark}" if remark else name
    capacity = MAX_WORKERS if is_tuned(loader) else int(loader.num_workers)
    pins = bool(loader.pin_memory) or loader.device is not None
    spec = Spec(name, capacity, bool(loader.reuse_workers), is_promised(loader), pins)
    return Lane(job, spec, remark)


def _would_fork(loader: "DataLoader") -> bool:
    """It does not fix the program's start method, as asking for that plainly would."""
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True)
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


def _native_job(job: Job, images: ImagePlanner | str, freezer: Freezer) -> NativeJob | str:
    """The job for the native lane, or what stands in the way: nothing, for a foreign dataset."""
    obstacle = _obstacle(job)
    # Seeding matters to images alone, whose transforms draw from the global generators.
    image_obstacle = obstacle or (job.worker_init_fn is not None and _INIT_IS_PYTHON)
    plan = plan_native(job.dataset, images, image_obstacle or None, None if obstacle else freezer)
    if isinstance(plan, str):
        return plan
    gives_arrays = job.collate_fn is numpy_collate
    return obstacle or NativeJob(**vars(job), native=plan, gives_arrays=gives_arrays, images=images)


def _obstacle(job: Job) -> str | None:
    if not job.batched:
        return "batch_size is None"
    if job.collate_fn not in (default_collate, numpy_collate):
        return "collate_fn is Python code"
    if not torch_internals.collates_arrays_as_stock():
        return "default_collate_fn_map has been changed"
    if job.worker_init_fn is not None and not only_seeds(job.worker_init_fn):
        return _INIT_IS_PYTHON
    return None
