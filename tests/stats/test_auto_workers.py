"""num_workers="auto"."""

import copy
import os
import pickle
import random
import time

import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader, describe, seed_all
from torch.utils.data import IterableDataset, get_worker_info

import fastloader
from fastloader import resources
from fastloader.epoch import autotune


def waiting(index):
    time.sleep(0.02)
    return index


def augmented(index):
    time.sleep(0.002)
    return index, random.random(), np.random.rand(), torch.rand(())


@pytest.mark.parametrize("mode", ["process", "thread"])
def test_it_goes_above_the_cpus_when_workers_wait_and_keeps_the_count(mode):
    with fastloader.DataLoader(Calls(waiting, 400), num_workers="auto", worker_mode=mode) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(400))
        found = loader.stats().num_workers
        assert found > int(loader.num_workers)
        iterator = iter(loader)
        assert loader.stats().num_workers >= min(found, 8) and next(iterator) == 0


def test_it_lets_workers_rest_when_the_consumer_is_slow(monkeypatch):
    monkeypatch.setattr(resources, "cpus_per_rank", lambda: 4)
    with fastloader.DataLoader(range(200), num_workers="auto") as loader:
        for _ in range(5):  # On a busy machine, the first passes may really wait for their workers.
            for _ in loader:
                time.sleep(0.01)
            if loader.stats().num_workers < 4:
                break
        assert loader.stats().num_workers < 4


def test_it_stays_within_the_memory(monkeypatch):
    monkeypatch.setattr(resources, "free_memory_bytes", lambda: 1 << 20)
    with fastloader.DataLoader(Calls(waiting, 80), num_workers="auto") as loader:
        assert len(list(loader)) == 80 and loader.stats().num_workers <= loader.num_workers


@pytest.mark.parametrize("persistent", [False, True])
def test_neither_order_nor_augmentation_depends_on_the_count(monkeypatch, persistent):
    def run(first_guess):
        monkeypatch.setattr(resources, "cpus_per_rank", lambda: first_guess)
        seed_all(0)
        options = {"shuffle": True, "num_workers": "auto", "persistent_workers": persistent}
        with fastloader.DataLoader(Calls(augmented, 300), 2, **options) as loader:
            return [list(loader), list(loader)], torch.get_rng_state()

    few, many = run(1), run(5)
    assert describe(few) == describe(many)
    draws = torch.cat([column for epoch in few[0] for batch in epoch for column in batch[1:3]])
    assert len(draws.unique()) == 1200


def test_the_order_is_torchs():
    def order(make, num_workers):
        seed_all(0)
        loader = make(range(500), 3, shuffle=True, num_workers=num_workers)
        return describe([list(loader), list(loader), torch.get_rng_state()])

    assert order(fastloader.DataLoader, "auto") == order(StockLoader, 2)


def test_the_sampler_is_read_a_fixed_distance_ahead(monkeypatch):
    def drawn_at_each_batch(first_guess):
        monkeypatch.setattr(resources, "cpus_per_rank", lambda: first_guess)
        drawn = []
        sampler = (drawn.append(index) or index for index in range(300))
        with fastloader.DataLoader(range(300), sampler=sampler, num_workers="auto") as loader:
            return [len(drawn) for _ in loader]

    assert drawn_at_each_batch(1) == drawn_at_each_batch(6)
    assert drawn_at_each_batch(2)[0] <= autotune.LOOKAHEAD + 1


class Stream(IterableDataset):
    def __iter__(self):
        return (waiting(get_worker_info().num_workers) for _ in range(30))


def test_a_stream_gets_a_fixed_count():
    with fastloader.DataLoader(Stream(), None, num_workers="auto") as loader:
        assert list(loader) == [loader.num_workers] * 30 * loader.num_workers


def test_the_attribute_acts_as_an_int_and_stays_auto_in_a_copy():
    loader = fastloader.DataLoader(range(4), num_workers="auto")
    assert isinstance(loader.num_workers, int) and 0 < loader.num_workers <= os.cpu_count()
    rebuilt = fastloader.DataLoader(range(4), num_workers=loader.num_workers)
    for twin in (rebuilt, copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert isinstance(twin.num_workers, autotune.AutoWorkers)


def test_the_cpus_are_shared_with_the_other_local_ranks(monkeypatch):
    monkeypatch.setattr(resources.system, "affinity", lambda pid=0: set(range(12)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert fastloader.DataLoader(range(4), num_workers="auto").num_workers == 3
