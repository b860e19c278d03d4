"""A run that is stopped and resumed anywhere, any number of times, is the run that never was."""

import contextlib
import random
import warnings

import numpy as np
import pytest
import resume_kit as kit
import torch
from loader_kit import StockLoader, seed_all
from resume_kit import LENGTH, ORDERS, listed, through_a_file

import fastloader

EPOCHS = 3


def set_epoch(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)


def uninterrupted(loader):
    epochs = []
    for epoch in range(EPOCHS):
        set_epoch(loader, epoch)
        epochs.append(listed(loader))
    return epochs


def interrupted(make, order_state, stop_rate=0.2):
    """A script that saves its global generators too, and may die before or after any step."""
    loader, epochs = make(0), [[]]

    def restart():
        state = through_a_file(loader.state_dict())
        generators = torch.get_rng_state(), np.random.get_state()
        loader.close()
        seed_all(order_state.randrange(1000))
        resumed = make(order_state.randrange(1, 1000))
        resumed.load_state_dict(state)
        torch.set_rng_state(generators[0])
        np.random.set_state(generators[1])
        return resumed

    for epoch in range(EPOCHS):
        while order_state.random() < 0.4:
            loader = restart()
        set_epoch(loader, epoch)
        batches = iter(loader)
        while True:
            if order_state.random() < stop_rate:
                loader = restart()
                if order_state.random() < 0.3:
                    loader = restart()  # From a loader that has only loaded a state.
                batches = iter(loader)
            elif (batch := next(batches, None)) is None:
                break
            else:
                epochs[-1] += listed([batch])
        epochs.append([])
    loader.close()
    return epochs[:-1]


@contextlib.contextmanager
def no_misfit():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The DataLoader's saved position")
        yield


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_every_epoch_is_torchs(order):
    if order.startswith("torchdata"):
        pytest.importorskip("torchdata")
    for trial in range(16):
        order_state = random.Random(f"{order} {trial}")
        batching = {"batch_size": order_state.choice([None, 2, 4, 11, 30])}
        batching["drop_last"] = batching["batch_size"] == 4 and order_state.random() < 0.5
        is_eager = "batch_sampler" in ORDERS[order](0) or batching["batch_size"] is None
        if "batch_sampler" in ORDERS[order](0):
            batching = {}
        has_workers, persistent = trial % 2 == 0, trial % 4 == 0
        # torch itself treats an eager sampler differently with workers and without.
        counts = [1, 2, 3] if persistent or (is_eager and has_workers) else [0, 1, 3]
        counts = counts if has_workers else [0]
        mode = "process" if trial == 0 else "thread"

        def arguments(seed, workers, batching=batching, persistent=persistent):
            given = {**ORDERS[order](seed), **batching}
            return {**given, "num_workers": workers, "persistent_workers": persistent}

        def make(seed, order_state=order_state, counts=counts, mode=mode, arguments=arguments):
            given = arguments(seed, order_state.choice(counts))
            return fastloader.DataLoader(range(LENGTH), worker_mode=mode, **given)

        seed_all(trial)
        oracle = StockLoader if trial == 0 or not has_workers else fastloader.DataLoader
        extra = {} if oracle is StockLoader else {"worker_mode": "thread"}
        expected = uninterrupted(oracle(range(LENGTH), **arguments(0, min(counts)), **extra))
        afterwards = torch.get_rng_state()
        seed_all(trial)
        with no_misfit():
            found = interrupted(make, order_state, 0.03 if mode == "process" else 0.2)
        assert found == expected, (trial, batching)
        assert torch.equal(torch.get_rng_state(), afterwards), (trial, batching)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Stream has no state_dict")
@pytest.mark.parametrize("stream", [kit.Stream, kit.StatefulStream, kit.StreamWithStatefulIterator])
@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {"batch_size": 2}),
        (0, {"batch_size": None}),
        (3, {"batch_size": 2}),
        (3, {"batch_size": 3, "drop_last": True, "persistent_workers": True}),
    ],
)
def test_streams_go_on_where_each_worker_was(stream, workers, options):
    expected = uninterrupted(StockLoader(stream(), num_workers=workers, **options))
    for trial in range(1 if workers else 20):
        with no_misfit():
            found = interrupted(
                lambda seed: fastloader.DataLoader(stream(), num_workers=workers, **options),
                random.Random(trial),
                0.3,
            )
        assert found == expected


class Uneven:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        import time

        time.sleep(0.01 if index % 5 == 0 else 0)
        return int(index)


@pytest.mark.parametrize("order", ["shuffle", "rewinds at its end", "chunk shuffle"])
def test_out_of_order_batches_come_exactly_once(order):
    states = []

    class Watched(fastloader.DataLoader):
        def load_state_dict(self, state):
            states.append(state)
            super().load_state_dict(state)

    def make(seed):
        options = {"num_workers": 3, "in_order": False, "worker_mode": "thread"}
        return Watched(Uneven(), 2, **options, **ORDERS[order](seed))

    for trial in range(4):
        seed_all(trial)
        expected = uninterrupted(StockLoader(range(LENGTH), 2, **ORDERS[order](0)))
        seed_all(trial)
        with no_misfit():
            found = interrupted(make, random.Random(trial), 0.3)
        assert [sorted(epoch) for epoch in found] == [sorted(epoch) for epoch in expected]
    assert any(state.get("in_pass", {}).get("also_received") for state in states)
