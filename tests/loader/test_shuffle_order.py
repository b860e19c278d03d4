"""`shuffle=True` on datasets long enough for its order to be drawn piece by piece."""

import itertools
import os
import random

import pytest
import torch
from loader_kit import peak_bytes, same_as_torch
from torch.utils.data import DistributedSampler, RandomSampler

import fastloader
from fastloader.compat import checks
from fastloader.randomness.shuffle import _LENGTHS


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
    monkeypatch.setattr(checks, "_warned", set())
    monkeypatch.setattr(RandomSampler, "__iter__", lambda self: reversed(range(self.num_samples)))
    with pytest.warns(UserWarning, match="RandomSampler gives another order"):
        assert next(iter(fastloader.DataLoader(range(5000), 2, shuffle=True))).tolist() == [
            4999,
            4998,
        ]


def assert_torchs_with_no_list(first_batch):
    same_as_torch(first_batch)
    assert peak_bytes(lambda: first_batch(fastloader.DataLoader)) < 2 << 20


def test_the_first_batch_of_millions_is_torchs_and_builds_no_list():
    def first_batch(make):
        return next(iter(make(range(3_000_000), 5000, shuffle=True)))

    assert_torchs_with_no_list(first_batch)


@pytest.mark.parametrize("seed", range(16))
def test_a_ranks_share_is_torchs(seed):
    rng = random.Random(seed)
    length, ranks = (
        rng.choice([4096, 4099, rng.randrange(5000, 20_000)]),
        rng.choice([1, 2, 7, 600]),
    )
    arguments = (
        ranks,
        rng.choice([0, ranks - 1]),
        seed % 4 > 0,
        rng.choice([0, -5, 2**40]),
        seed % 3 == 0,
    )
    batch_size, workers = rng.choice([(None, 0), (100, 0), (100, 2)])

    def program(make):
        sampler = DistributedSampler(range(length), *arguments)
        loader = make(range(length), batch_size, sampler=sampler, num_workers=workers)
        iterator = iter(loader)
        sampler.set_epoch(3)  # Too late for some of these loaders, and not for others.
        return list(iterator), list(loader)

    same_as_torch(program).close()


def test_a_share_of_a_dataset_that_has_grown_is_torchs():
    def program(make):
        sampler = DistributedSampler(rows := list(range(5000)), 3, 1, drop_last=True)
        rows += range(5000, 6000)
        return list(make(rows, 500, sampler=sampler))

    same_as_torch(program)


@pytest.mark.parametrize("batch_size", [None, 5000])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_first_batch_of_a_share_of_millions_builds_no_list(batch_size, shuffle):
    def first_batch(make):
        sampler = DistributedSampler(range(3_000_000), 8, 5, shuffle)
        return next(iter(make(range(3_000_000), batch_size, sampler=sampler)))

    assert_torchs_with_no_list(first_batch)


def test_the_largest_order_that_is_served_is_torchs():
    """What `is_tested_version` vouches for."""
    length = _LENGTHS[-1]
    if not os.environ.get("FASTLOADER_TEST_LARGEST"):
        length //= 20
    order = torch.randperm(length, generator=torch.Generator().manual_seed(1), dtype=torch.int64)
    assert order[:5000].tolist() == fastloader._core.Permutation(length, 1).take(5000)
