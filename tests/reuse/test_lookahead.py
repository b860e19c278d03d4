"""reuse_workers="always": the next pass is loaded on a guess, and the batches stay torch's."""

import multiprocessing
import random
import subprocess
import threading
import time

import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader, describe, eventually, own_pid, pids_of, seed_all
from torch.utils import data

import fastloader
from fastloader.randomness import drift

EPOCHS = 7


def augmented(index):
    return index, random.random(), np.random.rand(), torch.rand(())


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(augmented, range(9))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


DATASET = Calls(augmented, 30)
ORDERS = {
    "in order": dict,
    "shuffle": lambda: {"shuffle": True},
    "long shuffle": lambda: {"shuffle": True, "dataset": Calls(int, 5000), "batch_size": 500},
    "no batches": lambda: {"shuffle": True, "batch_size": None},
    "fewer batches than the prefetch": lambda: {"shuffle": True, "batch_size": 12},
    "generator": lambda: {"shuffle": True, "generator": seeded(3)},
    "two generators": lambda: {
        "sampler": data.RandomSampler(DATASET, True, 24, seeded(4)),
        "generator": seeded(5),
    },
    "replacement": lambda: {"sampler": data.RandomSampler(DATASET, True, 24)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 31), 24)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(3, 27))},
    "distributed": lambda: {"sampler": data.DistributedSampler(DATASET, 2, 1, seed=9)},
    "stream": lambda: {"dataset": Stream()},
}


def compare(options, before_epoch=None, step=None, validates=lambda epoch: False, **ours):
    """Returns the stats of fastloader's training loader."""
    results = []
    for kind, extra in (
        (StockLoader, {}),
        (fastloader.DataLoader, {"reuse_workers": "always", **ours}),
    ):
        seed_all(0)
        loader = kind(
            **{"dataset": DATASET, "batch_size": 3, "num_workers": 2, **options(), **extra}
        )
        validation, log = kind(Calls(augmented, 4), num_workers=1, **extra), []
        for epoch in range(EPOCHS):
            if before_epoch:
                before_epoch(epoch, loader)
            for batch in loader:
                log.append(batch)
                if step and step(epoch) == "break":
                    break
            log += list(validation) if validates(epoch) else []
            log += [torch.get_rng_state(), loader.generator and loader.generator.get_state()]
            log.append(getattr(loader.sampler, "epoch", None))
        results.append(describe(log))
    stats = loader.stats()
    loader.close()
    validation.close()
    assert results[1] == results[0]
    assert stats.worker_starts == 1, stats.refreshes
    return stats


def set_epoch(epoch, loader):
    getattr(loader.sampler, "set_epoch", int)(epoch)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_every_later_pass_is_loaded_ahead(order):
    assert compare(ORDERS[order], set_epoch).passes_loaded_ahead == EPOCHS - 1


def test_also_after_a_pass_that_was_left_early():
    assert compare(ORDERS["shuffle"], step=lambda epoch: "break").passes_loaded_ahead == EPOCHS - 1


@pytest.mark.slow
def test_under_a_fork_server_too():
    stats = compare(ORDERS["shuffle"], multiprocessing_context="forkserver")
    assert stats.passes_loaded_ahead == EPOCHS - 1


HABITS = {
    "validation": {"validates": lambda epoch: True},
    "dropout": {"step": lambda epoch: torch.nn.functional.dropout(torch.ones(999)).sum() is None},
    "a seed for each epoch": {"before_epoch": lambda epoch, _: torch.manual_seed(100 + epoch)},
    "one seed for every epoch": {"before_epoch": lambda *_: torch.manual_seed(7)},
}


@pytest.mark.slow
@pytest.mark.parametrize("habit", HABITS)
def test_what_the_loop_does_between_passes_is_learnt_from_one_wrong_guess(habit):
    stats = compare(ORDERS["shuffle"], **HABITS[habit])
    assert stats.lookahead == f"{EPOCHS - 2} of {EPOCHS - 1} guesses were right"


@pytest.mark.slow
def test_so_is_a_sampler_whose_epoch_is_never_set():
    assert compare(ORDERS["distributed"]).passes_loaded_ahead == EPOCHS - 2


@pytest.mark.slow
def test_and_validation_in_every_other_epoch():
    stats = compare(ORDERS["shuffle"], validates=lambda epoch: epoch % 2)
    assert stats.passes_loaded_ahead >= EPOCHS - 3


@pytest.mark.slow
def test_guesses_that_keep_failing_stop():
    stats = compare(ORDERS["shuffle"], lambda epoch, _: torch.rand(epoch**2 + 1))
    assert stats.lookahead.startswith("0 of 3 guesses were right; not now: the loop's draws")


@pytest.mark.slow
def test_a_right_seed_with_another_order_is_a_wrong_guess():
    stats = compare(ORDERS["distributed"], lambda epoch, loader: loader.sampler.set_epoch(epoch**2))
    assert stats.passes_loaded_ahead == 1


class Counting(data.Sampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from range(self.passes, 12 + self.passes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"sampler": Counting()}, "the order of a Counting cannot be drawn"),
        (lambda: {"shuffle": True, "persistent_workers": True}, "state of persistent workers"),
    ],
)
def test_stats_say_why_nothing_is_guessed(options, reason):
    stats = compare(options)
    assert stats.passes_loaded_ahead == 0 and reason in stats.lookahead


def always(dataset, **options):
    return fastloader.DataLoader(
        dataset, **{"num_workers": 2, "reuse_workers": "always", **options}
    )


def test_it_loads_one_prefetch_while_the_pass_ends_and_none_of_it_twice():
    loaded = multiprocessing.Value("i", 0)

    def count(index):
        with loaded.get_lock():
            loaded.value += 1
        return index

    with always(Calls(count, 20), shuffle=True) as loader:
        for epoch in (1, 2):
            batches = iter(loader)
            for _ in range(19):
                next(batches)
                time.sleep(0.02)
            assert eventually(lambda goal=20 * epoch + 4: loaded.value >= goal)
            assert len(list(batches)) == 1
            time.sleep(0.1)
            assert loaded.value == 20 * epoch + 4


def test_nothing_is_compared():
    local = threading.local()  # A doubt, but for the promise.
    with always(Calls(lambda index: own_pid(local))) as loader:
        assert pids_of(loader) == pids_of(loader) == pids_of(loader)


def test_another_collate_fn_or_mode_is_seen():
    with always(Calls(lambda index: torch.is_grad_enabled(), 4)) as loader:
        assert all(loader)
        with torch.no_grad():
            assert not any(loader)
        loader.collate_fn = len
        assert list(loader) == [1] * 4


def test_an_error_in_a_guessed_batch_comes_at_its_turn():
    with always(Calls(lambda index: 1 // (index - 1), 6)) as loader:
        for _ in range(3):
            batches = iter(loader)
            assert next(batches) == -1
            with pytest.raises(ZeroDivisionError):
                next(batches)
            assert len(list(batches)) == 4
        assert loader.stats().passes_loaded_ahead == 2


def test_waiting_workers_hold_no_pipe_and_get_their_log_back(tmp_path):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat,
        open(tmp_path / "log", "wb", buffering=0) as log,
        always(Calls(lambda index: log.write(b"x"), 10)) as loader,
    ):
        list(loader)
        assert cat.communicate(b"all", timeout=20)[0] == b"all"
        list(loader)
        assert loader.stats().passes_loaded_ahead == 1
        assert eventually(lambda: (tmp_path / "log").stat().st_size == 24)


@pytest.mark.slow
def test_the_native_lane_is_loaded_ahead():
    dataset = fastloader.ArrayDataset(np.arange(300.0).reshape(30, 10))
    stats = compare(lambda: {"dataset": dataset, "shuffle": True})
    assert (stats.lane, stats.passes_loaded_ahead) == ("native", EPOCHS - 1)


def test_a_checkpoint_is_of_the_pass_and_not_of_the_guess():
    seed_all(0)
    with (
        always(Calls(int, 12), shuffle=True) as loader,
        always(Calls(int, 12), shuffle=True) as other,
    ):
        batches = iter(loader)
        for _ in range(10):
            next(batches)
            time.sleep(0.01)
        list(other)
        other.load_state_dict(loader.state_dict())
        assert list(other) == list(batches)


def test_another_word_is_refused():
    with pytest.raises(ValueError, match='reuse_workers must be True, False or "always"'):
        fastloader.DataLoader(DATASET, reuse_workers="never")


@pytest.mark.parametrize("draws", [0, 1, 253, 624, 70_000, 2**22])
def test_draws_are_counted_up_to_a_limit(draws):
    generator = seeded(1)
    before = generator.get_state()
    torch.rand(draws, generator=generator)
    expected = drift.Drift(None, draws) if draws < 2**21 else None
    assert drift.measure(before, generator.get_state()) == expected


class ToldOfEpochs(torch.utils.data.Dataset):
    """As Hugging Face's streams are: through shared memory, which reaches running workers."""

    def __init__(self):
        self.epoch = torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return int(self.epoch)


def test_a_dataset_with_set_epoch_is_not_loaded_before_that_call():
    dataset = ToldOfEpochs()
    wrapped = torch.utils.data.Subset(dataset, range(4))
    with fastloader.DataLoader(wrapped, 2, num_workers=2, reuse_workers="always") as loader:
        for epoch in range(4):
            dataset.set_epoch(epoch)
            assert torch.cat(list(loader)).tolist() == [epoch] * 4
            time.sleep(0.1)  # Long enough to load ahead.
        assert loader.stats().worker_starts == 1 and "set_epoch" in loader.stats().lookahead
