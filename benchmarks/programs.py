"""Runs one of the ordinary programs as a contender."""

import itertools

import pytest
import torch
from harness import AS_RUN, data_path
from ordinary import Setting, Watcher

import fastloader

PERSISTENT, NO_WORKERS = "torch, persistent workers", "torch, 0 workers"
CONTENDERS = ["fastloader", AS_RUN, PERSISTENT]


def setting_of(contender, watcher, size, workers):
    kind = fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader
    options = {"num_workers": 0 if contender == NO_WORKERS else workers}
    options |= {"persistent_workers": True} if contender == PERSISTENT else {}
    (folder := data_path("ordinary")).mkdir(exist_ok=True)
    return Setting(kind, folder, watcher, options, size)


def note_workers(clock, loader):
    if hasattr(loader, "stats"):
        clock.note(", ".join(sorted({start.way for start in loader.stats().pass_starts[1:]})))


class WholeEpochs(Watcher):
    """A round is two epochs in a row, so that it has all that happens between two."""

    def __init__(self, clock, in_a_round=2):
        self._clock, self._in_a_round = clock, in_a_round

    def epochs(self):
        numbers, self._batches = itertools.count(), 0
        yield next(numbers)
        for _ in self._clock.rounds():
            self._batches = 0
            self._clock.start()
            yield from itertools.islice(numbers, self._in_a_round)
            self._clock.stop(self._batches)

    def step(self, batch):
        self._batches += 1
        return True


def run_program(program, watcher, size, workers, clock, contender):
    if missing := program.missing():
        pytest.skip(f"needs {missing[0]}")
    note_workers(clock, program.run(setting_of(contender, watcher(clock), size, workers)))
