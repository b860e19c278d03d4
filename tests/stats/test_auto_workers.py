"""num_workers="auto". The tuner is judged on a made-up clock, and the loader on obeying it."""

import copy
import gc
import itertools
import os
import pickle
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader, describe, seed_all
from torch.utils.data import IterableDataset, get_worker_info

import fastloader
from fastloader.epoch import autotune
from fastloader.system import resources


def waiting(index):
    time.sleep(0.02)
    return index


def augmented(index):
    time.sleep(0.002)
    return index, random.random(), np.random.rand(), torch.rand(())


class MadeUpPool:
    """Its batches take the times that it is told, on a clock of its own."""

    def __init__(self, monkeypatch, *, cpus, free_bytes=1 << 40):
        self.cpus, self.size, self.now_s, self.used_cpu_s = cpus, cpus, 0.0, 0.0
        self.receiver = SimpleNamespace(ring=SimpleNamespace(size_bytes=0))
        monkeypatch.setattr(autotune, "perf_counter", lambda: self.now_s)
        monkeypatch.setattr(resources, "rank_cpus", lambda: cpus)
        monkeypatch.setattr(resources, "local_ranks", lambda: 1)
        monkeypatch.setattr(
            resources, "free_memory_bytes", lambda: free_bytes - (self.size - cpus) * (100 << 20)
        )
        self.tuner = autotune.Tuner(cpus)

    def cpu_s(self):
        return self.used_cpu_s

    def worker_bytes(self):
        return 100 << 20

    def run_pass(self, batches, *, work_s, cpu_s=0.0, step_s=0.0, storage_s=0.0):
        """Returns the count for each batch. Storage serves one batch at a time, for `storage_s`."""
        counts = []
        for _ in range(batches):
            counts.append(active := self.tuner.workers)
            self.size = max(self.size, active)
            took_s = max(step_s, work_s / active, cpu_s / self.cpus, storage_s)
            self.now_s += took_s
            self.used_cpu_s += cpu_s
            # A worker that queues for a CPU or for storage counts as working.
            busy_s = work_s if took_s == step_s else took_s * active
            self.tuner.observe(self, active, took_s - step_s, busy_s)
        self.tuner.pause()
        self.now_s += 60  # As for validation, which must not count as a slow batch.
        return counts


@pytest.mark.slow
def test_it_goes_above_the_cpus_when_workers_wait_and_keeps_the_count(monkeypatch):
    pool = MadeUpPool(monkeypatch, cpus=2)
    first, second = (pool.run_pass(4000, work_s=0.02, cpu_s=0.0001) for _ in range(2))
    assert first[0] == 2 and first[-1] == autotune.MAX_WORKERS and set(second) == {first[-1]}


def test_it_stays_at_the_cpus_when_workers_compute(monkeypatch):
    assert set(MadeUpPool(monkeypatch, cpus=4).run_pass(1000, work_s=0.02, cpu_s=0.02)) == {4}


def test_it_lets_workers_rest_when_the_consumer_is_slow(monkeypatch):
    counts = MadeUpPool(monkeypatch, cpus=4).run_pass(200, work_s=0.001, step_s=0.01)
    assert (counts[0], counts[-1]) == (4, 1)


def test_a_trial_that_does_not_pay_is_undone_and_not_repeated(monkeypatch):
    counts = MadeUpPool(monkeypatch, cpus=2).run_pass(1000, work_s=0.02, storage_s=0.01)
    assert [count for count, _ in itertools.groupby(counts)] == [2, 8, 2]


def test_passes_shorter_than_a_window_add_up_to_one(monkeypatch):
    pool = MadeUpPool(monkeypatch, cpus=2)
    assert [pool.run_pass(12, work_s=0.02)[0] for _ in range(4)] == [2, 2, 2, 8]


@pytest.mark.parametrize(("free_bytes", "most"), [(1 << 20, 2), (200 << 20, 3)])
def test_it_adds_no_more_workers_than_fit_in_half_the_memory(monkeypatch, free_bytes, most):
    pool = MadeUpPool(monkeypatch, cpus=2, free_bytes=free_bytes)
    assert max(pool.run_pass(1000, work_s=0.02)) == most


@pytest.mark.parametrize("mode", ["process", "thread"])
@pytest.mark.parametrize("wanted", [3, 8])
def test_the_loader_takes_the_tuners_count_and_keeps_it(request, monkeypatch, mode, wanted):
    gc.disable()  # A collection on one thread is taken off the time for which another sleeps.
    request.addfinalizer(gc.enable)
    told = []

    def observe(tuner, pool, active, wait_s, work_s):
        told.append((pool.cpu_s(), wait_s, work_s))
        tuner.workers = wanted

    monkeypatch.setattr(resources, "cpus_per_rank", lambda: 4)
    monkeypatch.setattr(autotune.Tuner, "observe", observe)
    with fastloader.DataLoader(Calls(waiting, 200), num_workers="auto", worker_mode=mode) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(200))
        assert (loader.num_workers, loader.stats().num_workers) == (4, wanted)
        iterator = iter(loader)
        assert loader.stats().num_workers == wanted and next(iterator) == 0
    cpu_s, wait_s, work_s = zip(*told, strict=True)
    assert max(cpu_s) > 0 and max(wait_s) > 0 and min(work_s) >= 0.015


def test_it_stays_within_the_memory(monkeypatch):
    monkeypatch.setattr(resources, "free_memory_bytes", lambda: 1 << 20)
    with fastloader.DataLoader(Calls(waiting, 80), num_workers="auto") as loader:
        assert len(list(loader)) == 80 and loader.stats().num_workers <= loader.num_workers


@pytest.mark.slow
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
