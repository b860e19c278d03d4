"""Compares an ordinary program under both loaders."""

import random

import numpy as np
import torch
from loader_kit import StockLoader, describe, seed_all
from ordinary import Setting, Watcher
from requirements import require

import fastloader

EPOCHS = 4
# The projects that need more than the extra "ordinary". tests/projects has their tests.
LARGE_PROJECTS = {"mmengine", "torchdata", "torchgeo", "ultralytics"}


class Recording(Watcher):
    def __init__(self):
        self.batches = []

    def epochs(self):
        # Again, since a library draws when it is first imported.
        np.random.seed(0)
        random.seed(0)
        yield from range(EPOCHS)

    def step(self, batch):
        self.batches.append(batch)
        return True


def run(program, folder, kind, **defaults):
    """Returns the training loader, and all that the program saw of it."""
    require(*program.needs)
    seed_all(0)
    setting = Setting(kind, folder, Recording(), {"num_workers": 2}, defaults=defaults)
    loader = program.run(setting)
    assert len(setting.watcher.batches) >= 3 * EPOCHS
    generators = torch.get_rng_state(), np.random.get_state(), random.getstate()
    return loader, describe([setting.watcher.batches, generators])


def compare(program, folder, kind=fastloader.DataLoader, expected=None, **defaults):
    """Returns the stats of fastloader's training loader. `expected` is from a run under torch."""
    expected = expected or run(program, folder, StockLoader)[1]
    loader, found = run(program, folder, kind, **defaults)
    assert found == expected
    stats = loader.stats()
    fastloader.DataLoader.close(loader)
    return stats


def later_ways(stats):
    return [start.way for start in stats.pass_starts[1:]]
