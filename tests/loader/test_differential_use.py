"""Random programs that do things with their batches: the same results as under torch's loader, with
no more memory held and no more calls to the user's objects."""

import collections
import contextlib
import functools
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from loader_kit import StockLoader, describe, in_a_fork, ring_bytes_mapped, seed_all
from torch.utils.data import IterableDataset, Sampler, default_collate, get_worker_info

import fastloader

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
CALLS = ("sample", "len", "iter", "collate", "init", "sampler iter", "sampler next", "sampler len")
MODES = (contextlib.nullcontext, contextlib.nullcontext, torch.no_grad, torch.inference_mode)
LENGTH = 24


class Counts:
    """In shared memory, a row for each worker and one for the parent."""

    def __init__(self):
        self.table = multiprocessing.RawArray("q", 4 * len(CALLS))

    def add(self, name):
        info = get_worker_info()
        self.table[(info.id + 1 if info else 0) * len(CALLS) + CALLS.index(name)] += 1

    def totals(self):
        columns = np.frombuffer(self.table, np.int64).reshape(4, -1).sum(axis=0)
        return collections.Counter(dict(zip(CALLS, columns.tolist(), strict=True)))


class Samples:
    def __init__(self, counts, sizes):
        self.counts, self.sizes = counts, sizes

    def sample(self, index):
        self.counts.add("sample")
        return [torch.full((size,), float(index)) for size in self.sizes]

    def init(self, worker):
        self.counts.add("init")

    def collate(self, samples):
        self.counts.add("collate")
        stacked = default_collate(samples)
        return [
            {
                "stacked": lambda leaf: leaf,
                "computed": lambda leaf: leaf + 1,
                "array": lambda leaf: leaf.numpy(),
                "computed array": lambda leaf: leaf.numpy() + 1,
                "view": lambda leaf: (leaf + 1)[:, ::5],
            }[kind](leaf)
            for kind, leaf in zip(self.kinds, stacked, strict=True)
        ]


class Indexed(Samples):
    def __len__(self):
        self.counts.add("len")
        return LENGTH

    def __getitem__(self, index):
        return self.sample(index)


class Stream(Samples, IterableDataset):
    def __iter__(self):
        self.counts.add("iter")
        info = get_worker_info()
        return map(self.sample, range(info.id, LENGTH, info.num_workers) if info else range(LENGTH))


class Counted(Sampler):
    def __init__(self, counts):
        self.counts = counts

    def __len__(self):
        self.counts.add("sampler len")
        return LENGTH

    def __iter__(self):
        self.counts.add("sampler iter")
        for index in torch.randperm(LENGTH).tolist():
            self.counts.add("sampler next")
            yield index


def make_loader(kind, rng):
    counts, sizes = Counts(), [rng.choice((3, 5_000, 5_000, 200_000)) for _ in range(3)]
    dataset = rng.choice((Indexed, Indexed, Stream))(counts, sizes)
    dataset.kinds = rng.choices(("stacked", "computed", "array", "computed array", "view"), k=3)
    options = {"num_workers": rng.choice((0, 1, 2, 3)), "worker_init_fn": dataset.init}
    options["collate_fn"] = rng.choice((None, dataset.collate, dataset.collate))
    options["persistent_workers"] = bool(options["num_workers"]) and rng.random() < 0.3
    if isinstance(dataset, Indexed):
        options.update(rng.choice(({}, {"shuffle": True}, {"sampler": Counted(counts)})))
    return kind(dataset, 2, **options), counts


def edit(leaf):
    with torch.inference_mode(torch.is_tensor(leaf) and leaf.is_inference()):
        leaf[...] = 7


def edit_arrays(leaves):
    """A tensor from a worker is shared with a fork under both loaders, and one made here is not."""
    for leaf in leaves:
        if not torch.is_tensor(leaf):
            leaf += 100


def use(loader, rng, checks_training):
    kept = []
    for _ in range(3):
        iterator = iter(loader)
        while True:
            with (mode := rng.choice(MODES))():
                batch = next(iterator, None)
            if batch is None:
                break
            leaf, action = rng.choice(batch), rng.choice(("keep", "keep", "edit", "drop", "drop"))
            # torch's batch has the mode of whichever next() happened to receive it.
            if checks_training and mode is not torch.inference_mode and torch.is_tensor(leaf):
                (torch.ones(1, requires_grad=True) * leaf).sum().backward()
            if action == "edit":
                edit(leaf)
            kept += [leaf] * (action != "drop")
            if rng.random() < 0.04:
                in_a_fork(functools.partial(edit_arrays, kept))
    return kept


def bytes_behind(leaf):
    return leaf.untyped_storage().nbytes() if torch.is_tensor(leaf) else leaf.nbytes


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(it, marks=pytest.mark.slow) for it in range(6, 24 * ROUNDS))]
)
def test_same_results_with_no_more_memory_or_calls(seed):
    def play(kind):
        seed_all(seed)
        loader, counts = make_loader(kind, rng := random.Random(seed))
        return loader, use(loader, rng, kind is not StockLoader), counts.totals()

    _, expected, torchs_calls = play(StockLoader)
    before = ring_bytes_mapped()
    loader, kept, calls = play(fastloader.DataLoader)
    loader.close()
    assert describe(kept) == describe(expected)
    assert calls - torchs_calls == {} and calls["sample"] == 3 * LENGTH
    assert ring_bytes_mapped() - before <= 2.25 * sum(map(bytes_behind, expected))
