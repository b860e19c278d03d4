"""Probes the loader itself."""

import importlib
import multiprocessing
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, DistributedSampler, TensorDataset

from fastloader.cli.probes.comparing import Slower, compared, require_shortcut
from fastloader.compat import cpython, thread_pools, torch_internals
from fastloader.stats.recorder import CACHE


class _Noise(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.rand(20_000) + index


class _Ramps(_Noise):
    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.arange(20_000.0) % 200 + index


def internals(_: Path) -> str:
    importlib.import_module("concurrent.futures.thread")  # Its check is of the imported module.
    checks = [torch_internals.hook_obstacle, torch_internals.loader_obstacle]
    checks += [cpython.process_obstacle, cpython.fork_helper_obstacle, thread_pools.obstacle]
    if obstacles := [why for check in checks if (why := check())]:
        raise Slower("; ".join(obstacles))
    return "torch and Python are as fastloader expects"


def _kept_workers(**options: Any) -> str:
    stats = compared(_Noise(), **options)
    if stats.refreshes:
        raise Slower(f"workers start again for each epoch: {next(iter(stats.refreshes))}")
    if stats.copied_batches or not stats.ring_bytes:
        why = next(iter(stats.copied_batches), "there is none")
        raise Slower(f"batches do not stay in shared memory: {why}")
    return "workers are kept between epochs, and batches come through shared memory"


def workers(_: Path) -> str:
    return f"{multiprocessing.get_start_method()}: {_kept_workers()}"


def spawned_workers(_: Path) -> str:
    return _kept_workers(multiprocessing_context="spawn", num_workers=1)


def shuffles(_: Path) -> str:
    indices: Any = range(5000)
    compared(indices, batch_size=500, num_workers=0)
    sampler: Any = DistributedSampler(indices, 2, 1)
    compared(indices, batch_size=500, num_workers=0, shuffle=False, sampler=sampler)
    return "RandomSampler and DistributedSampler give torch's order without building all of it"


def tensor_dataset(_: Path) -> str:
    dataset = TensorDataset(torch.rand(64, 4), torch.arange(64))
    require_shortcut(compared(dataset, num_workers=0), "TensorDataset")
    return "a batch is gathered at once"


def kept_samples(_: Path) -> str:
    stats = compared(dataset := _Ramps(), cache="16MiB")
    require_shortcut(stats, CACHE)
    if stats.cache_hits != len(dataset):
        raise Slower(f"only {stats.cache_hits} of {len(dataset)} samples were kept")
    return "with cache=, the second epoch loads nothing anew"
