"""Loaders for the simulated GPU. Every number in batch i is i."""

import numpy as np
import pytest
import torch
from loader_kit import Calls, eventually
from simulated_cuda import SimulatedGpu, Stream

import fastloader

LENGTH, LARGE = 60, 10_000
STEP_S = 0.001
lanes = pytest.mark.parametrize("lane", ["process", "thread", "native"])


@pytest.fixture
def gpu(monkeypatch, request):
    gpu, threads = SimulatedGpu(seed=request.node.name), torch.get_num_threads()
    gpu.install(monkeypatch)
    yield gpu
    gpu.synchronize()
    torch.set_num_threads(threads)
    assert gpu.faults == [] and gpu.thread.contexts == []


def sample(index):
    return torch.full((LARGE,), index), index


def make_loader(lane="process", folder=None, **options):
    dataset, mode = Calls(sample, LENGTH), lane
    if lane == "native":
        np.save(folder / "x.npy", np.arange(LENGTH).repeat(LARGE).reshape(LENGTH, LARGE))
        np.save(folder / "y.npy", np.arange(LENGTH))
        dataset, mode = fastloader.ArrayDataset(folder / "x.npy", folder / "y.npy"), "auto"
    return fastloader.DataLoader(dataset, **{"num_workers": 2, "worker_mode": mode, **options})


def prefetch_fully(iterator):
    """Let the workers get as far ahead, and rewrite as many free slots, as they may."""

    def has_all_come():
        iterator.release_if_complete()
        return not iterator._schedule.awaited

    assert eventually(has_all_come)


def spoiled_copies(gpu, loader, leaf=lambda batch: batch[0], devices=(0,), step=None):
    """Queues a copy of each batch on some stream, drops the batch, and counts the wrong copies."""
    streams = [Stream(gpu, device) for device in devices for _ in range(3)]
    copies, iterator = [], iter(loader)
    for batch in iterator:
        copies.append(gpu.copy(leaf(batch), gpu.rng.choice(streams)))
        del batch
        step(iterator) if step else gpu.sleep(STEP_S)
    waited_s = gpu.waited_s
    gpu.synchronize()
    gpu.waited_s = waited_s
    assert len(copies) == LENGTH
    return sum(not (copy == index).all() for index, copy in enumerate(copies))


def large_copies_by(gpu):
    """The threads that copied a large leaf into torch's pinned allocator."""
    return {thread for thread, _, size_bytes in gpu.pinned_by if size_bytes >= LARGE}
