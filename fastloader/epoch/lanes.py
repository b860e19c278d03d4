"""Turns a loader's arguments, as they stand at iter(), into a job and a kind of pool."""

import multiprocessing
from typing import Any, NamedTuple

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    SequentialSampler,
)

from fastloader.compat import cpython, torch_internals
from fastloader.epoch.arguments import Loader, options_of
from fastloader.epoch.autotune import MAX_WORKERS
from fastloader.pool.base import Spec
from fastloader.pool.job import Job
from fastloader.shortcuts.decision import Where

_PLAIN = (int, float, str)


def job_of(loader: Loader[Any]) -> Job:
    return Job(
        loader.dataset,
        loader.collate_fn,
        loader.worker_init_fn,
        batched=loader.batch_sampler is not None,
        drop_last=loader.drop_last,
        iterable=isinstance(loader.dataset, IterableDataset),
    )


def left_to_torch(loader: Loader[Any]) -> str | None:
    """Says why torch's own iterator must do this pass, if it must."""
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "the dataset is a DataPipe"
    if torch_internals.pins_for_another_device(loader):
        return "pin_memory_device is not a CUDA device"
    context = loader.multiprocessing_context
    if loader.num_workers and context and type(context).__module__ != "multiprocessing.context":
        return "multiprocessing_context is not one of Python's own"
    for name, value in loader._newer_arguments.items():
        default = torch_internals.DEFAULTS.get(name, NotImplemented)
        if value is not default and not (type(value) in _PLAIN and value == default):
            return f"fastloader does not know torch's argument {name!r}"
    obstacle = (
        torch_internals.hook_obstacle()
        or torch_internals.patched_iterator(bool(loader.num_workers))
        or torch_internals.loader_obstacle()
    )
    if loader.num_workers and options_of(loader).worker_mode != "thread":
        obstacle = obstacle or cpython.process_obstacle()
    return obstacle or None


def repeats_batches(loader: Loader[Any]) -> bool:
    sampler = torch_internals.index_sampler(loader)
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    is_unshuffled = type(sampler) is DistributedSampler and not sampler.shuffle
    return is_unshuffled or type(sampler) in (SequentialSampler, list, tuple, range)


def where_of(loader: Loader[Any]) -> Where:
    mode = options_of(loader).worker_mode
    if not loader.num_workers or mode == "thread":
        return Where("thread" if loader.num_workers else "inline", loader._is_promised)
    # Asking for the start method plainly would fix it for the whole program.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    would_fork = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    return Where("process", loader._is_promised, mode == "auto", would_fork)


class Lane(NamedTuple):
    job: Job
    spec: Spec
    description: str


def lane_for(loader: Loader[Any], job: Job, not_native: str) -> Lane:
    options = options_of(loader)
    if job.source:
        name, remark = "native", job.source.remark
    elif options.worker_mode == "thread":
        name, remark = "thread", ""
    else:
        name = (loader.multiprocessing_context or multiprocessing).get_start_method()
        remark = f"{name}; not native: {not_native}" if not_native else name
    capacity = MAX_WORKERS if loader._is_tuned else int(loader.num_workers)
    pins = bool(loader.pin_memory) or options.device is not None
    return Lane(
        job, Spec(name, capacity, bool(options.reuse_workers), loader._is_promised, pins), remark
    )
