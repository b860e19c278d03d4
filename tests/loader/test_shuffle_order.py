"""`shuffle=True` on datasets long enough for its order to be drawn piece by piece."""

import itertools
import random
import tracemalloc

import pytest
import torch
from loader_kit import same_as_torch
from torch.utils.data import RandomSampler

import fastloader


@pytest.mark.parametrize("seed", range(12))
def test_the_order_and_the_draws_are_torchs(seed):
    rng = random.Random(seed)
    length = rng.choice([4095, 4096, 4097, rng.randrange(5000, 40_000)])
    batch_size = rng.choice([None, 511, 512, 3000])
    options = {"num_workers": rng.choice([0, 2]), "drop_last": bool(batch_size and seed % 2)}

    def program(make):
        torch.manual_seed(seed)
        loader = make(range(length), batch_size, shuffle=True, **options)
        iterator, between = iter(loader), torch.rand(1)
        count = None if batch_size else 600
        return between, [list(itertools.islice(each, count)) for each in (iterator, loader)]

    same_as_torch(program).close()


@pytest.mark.parametrize("options", [{"num_samples": 7000}, {"replacement": True}, "generator"])
def test_other_kinds_of_random_sampler_are_torchs(options):
    def program(make):
        given = {"generator": torch.Generator()} if options == "generator" else options
        loader = make(range(5000), 1000, sampler=RandomSampler(range(5000), **given))
        return [list(loader), list(loader)]

    same_as_torch(program)


def test_a_torch_that_shuffles_otherwise_is_followed(monkeypatch):
    monkeypatch.setattr(RandomSampler, "__iter__", lambda self: reversed(self.data_source))
    assert next(iter(fastloader.DataLoader(range(5000), 2, shuffle=True))).tolist() == [4999, 4998]


def test_the_first_batch_of_millions_is_torchs_and_builds_no_list():
    def first_batch(make):
        return next(iter(make(range(3_000_000), 5000, shuffle=True)))

    same_as_torch(first_batch)
    tracemalloc.start()
    try:
        first_batch(fastloader.DataLoader)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
