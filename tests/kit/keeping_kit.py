"""What the tests of `cache=` share. Spawned workers can import it."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from loader_kit import describe, same_as_torch

import fastloader

LENGTH = 24
# Each worker loads its first hit of a pass again, and one in 200 of the others.
MOST_CHECKS = 4


def slow_cases(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def noise(index, shape=(8, 8)):
    return torch.from_numpy(np.random.default_rng(int(index)).random(shape, "f4"))


class Logged:
    """Sample i is `make(self, i)`. It counts its loads in a file, which is no part of it."""

    def __init__(self, folder, make=None, /, length=LENGTH, **members):
        self.log, self.make, self.length = str(Path(folder, "loads")), make or plain, length
        vars(self).update(members)
        Path(self.log).write_bytes(b"")

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with open(self.log, "ab") as file:
            file.write(b".")
        return self.make(self, index)

    def take_loads(self):
        count = Path(self.log).stat().st_size
        Path(self.log).write_bytes(b"")
        return count


def plain(dataset, index):
    return noise(index), index


def cached_as_torch(build, epochs=3, between=None, cache=None, **options):
    """Compares some epochs with torch's. Returns our stats after each, and its loads if logged.

    `build()` makes the dataset, and `between(dataset, epoch)` runs before each epoch but the first.
    """
    stats, loads = [], []

    def program(make_loader):
        dataset, batches = build(), []
        loader = make_loader(dataset, **{"batch_size": 4, "num_workers": 2, **options})
        for epoch in range(epochs):
            if between and epoch:
                between(dataset, epoch)
            batches.append(describe(list(loader)))
            if isinstance(loader, fastloader.DataLoader):
                stats.append(loader.stats())
                logged = getattr(dataset, "dataset", dataset)
                loads.append(logged.take_loads() if isinstance(logged, Logged) else None)
        return batches

    ours = {name: options.pop(name) for name in _OURS if name in options}
    same_as_torch(program, cache=cache or fastloader.Cache("256MiB"), **ours).close()
    return stats, loads


_OURS = ("worker_mode", "reuse_workers", "shortcuts")


def in_each_epoch(stats, field):
    totals = [0, *(each[field] or 0 for each in stats)]
    return [after - before for before, after in itertools.pairwise(totals)]


def hits(stats):
    return in_each_epoch(stats, "cache_hits")


def misses(stats):
    return in_each_epoch(stats, "cache_misses")


def advice_on(dataset, **options):
    loader = fastloader.DataLoader(dataset, **{"batch_size": 4, **options})
    for _ in range(3):
        for _ in loader:
            pass
    return next((it for it in loader.stats().remedies if it.line.startswith("cache=")), None)
