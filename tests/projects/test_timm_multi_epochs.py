"""timm's MultiEpochsDataLoader, which has one iterator over an endless sampler."""

import gc

import pytest
import torch
from loader_kit import Calls, describe, eventually, is_running, seed_all
from timm.data.loader import MultiEpochsDataLoader

import fastloader

pytestmark = pytest.mark.imports("timm")


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_it_gives_torchs_batches_and_its_workers_go_with_it(is_sharded, workers):
    def epochs():
        seed_all(0)
        dataset = Calls(lambda index: index + torch.rand(()), 21)
        sampler = torch.utils.data.DistributedSampler(dataset, 2, 1) if is_sharded else None
        loader = MultiEpochsDataLoader(dataset, 4, not is_sharded, sampler, **workers)
        return loader, describe([[*loader, torch.rand(())] for _ in range(3)])

    expected = epochs()[1]
    fastloader.patch()
    try:
        loader, found = epochs()
    finally:
        fastloader.unpatch()
    assert found == expected and loader.stats().lane == ("process" if workers else "inline")
    pids = [worker.pid for worker in getattr(loader.iterator, "_workers", ())]
    del loader
    gc.collect()
    assert eventually(lambda: not any(map(is_running, pids)))
