"""What a state costs, what it may be loaded into, and what happens when it does not fit."""

import json
import pickle
import random
from pathlib import Path

import pytest
import resume_kit as kit
import torch
from loader_kit import Calls
from resume_kit import LENGTH, listed, seeded, through_a_file
from torch.utils.data import DistributedSampler

import fastloader
from fastloader import DataLoader

MISFIT = "saved position cannot be used"


def stopped(loader, received):
    """The state after some batches, and the batches that were left."""
    batches = iter(loader)
    for _ in range(received):
        next(batches)
    return through_a_file(loader.state_dict()), listed(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_read(workers):
    read = []
    state, rest = stopped(DataLoader(range(LENGTH), 2, shuffle=True, num_workers=3), 8)
    dataset = Calls(lambda index: read.append(index) or index, LENGTH)
    loader = DataLoader(dataset, 2, shuffle=True, num_workers=workers, worker_mode="thread")
    loader.load_state_dict(state)
    assert listed(loader) == rest
    assert sorted(read) == sorted(index for batch in rest for index in batch)


@pytest.mark.parametrize("workers", [2, "auto"])
def test_the_native_lane_resumes(workers):
    def make():
        dataset = fastloader.ArrayDataset(torch.arange(LENGTH).numpy())
        return DataLoader(dataset, 2, shuffle=True, num_workers=workers)

    first, second = make(), make()
    batches = iter(first)
    next(batches)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert [x.tolist() for (x,) in second] == [x.tolist() for (x,) in batches]
    assert second.stats().lane == "native"


def test_its_size_does_not_grow_with_the_dataset():
    loader = DataLoader(range(1_000_000), 100, shuffle=True)
    next(iter(loader))
    assert len(pickle.dumps(loader.state_dict())) < 10_000


def test_a_large_shuffle_resumes():
    state, rest = stopped(DataLoader(range(20_000), 1000, shuffle=True), 7)
    loader = DataLoader(range(20_000), 1000, shuffle=True, num_workers=1)
    loader.load_state_dict(state)
    assert listed(loader) == rest


def test_taking_and_loading_it_draw_no_random_number():
    loader = DataLoader(range(LENGTH), 2, shuffle=True)
    next(iter(loader))
    before = torch.get_rng_state()
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 10
    assert torch.equal(torch.get_rng_state(), before)


def noise(index):
    return torch.rand(())


def test_augmentation_is_exact_with_auto_workers_and_new_with_a_fixed_count():
    for workers in ("auto", 2):
        loader = DataLoader(Calls(noise, 12), num_workers=workers)
        batches = iter(loader)
        received = listed([next(batches) for _ in range(4)])
        resumed = DataLoader(Calls(noise, 12), num_workers=workers)
        resumed.load_state_dict(loader.state_dict())
        rest = listed(resumed)
        assert not any(value in received for value in rest)
        assert (rest == listed(batches)) == (workers == "auto")


def test_random_windows_are_those_of_the_unbroken_pass(tmp_path):
    module = pytest.importorskip("array_record.python.array_record_module")
    writer = module.ArrayRecordWriter(path := str(tmp_path / "a.array_record"), "group_size:1")
    for _ in range(8):
        writer.write(torch.arange(500).numpy().tobytes())
    writer.close()
    dataset = fastloader.RecordDataset(path, dtype="int64", shape=(500,), random_window=2)
    state, rest = stopped(DataLoader(dataset, 2, shuffle=True, num_workers=2), 1)
    resumed = DataLoader(dataset, 2, shuffle=True)
    resumed.load_state_dict(state)
    assert listed(resumed) == rest


def ranked(rank, ranks=2):
    return {"sampler": DistributedSampler(range(LENGTH), num_replicas=ranks, rank=rank)}


def test_the_state_of_rank_0_serves_every_rank():
    first, second = (DataLoader(range(LENGTH), 2, **ranked(rank)) for rank in range(2))
    for loader in (first, second):
        loader.sampler.set_epoch(3)
    resumed = DataLoader(range(LENGTH), 2, **ranked(1))
    resumed.load_state_dict(stopped(first, 2)[0])
    assert listed(resumed) == stopped(second, 2)[1]


class Unseeded(kit.Shuffled):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(LENGTH), LENGTH))


@pytest.mark.parametrize(
    ("saved", "loaded", "cause"),
    [
        ({}, {"dataset": range(30)}, "dataset length is 22, and this loader's is 30"),
        ({}, {"batch_size": 3}, "batch_size is 2, and this loader's is 3"),
        ({}, {"shuffle": True}, "sampler is SequentialSampler"),
        (ranked(0), ranked(0, 3), "number of ranks is 2"),
        ({"sampler": Unseeded(), "batch_size": 7}, None, "does not repeat its order"),
        (
            {"dataset": kit.StatefulStream(), "num_workers": 3},
            {"dataset": kit.StatefulStream()},
            "num_workers=3, not 0",
        ),
    ],
)
def test_a_misfit_warns_and_starts_a_new_epoch(saved, loaded, cause):
    usual = {"dataset": range(LENGTH), "batch_size": 2}
    state, _ = stopped(DataLoader(**usual | saved), 2)
    loader = DataLoader(**usual | (loaded or saved))
    with pytest.warns(UserWarning, match=f"{MISFIT}.*{cause}"):
        loader.load_state_dict(state)
        count = len(list(loader))
    assert count == len(list(loader))


def test_another_ranks_stream_is_a_misfit():
    state, _ = stopped(DataLoader(kit.StatefulStream()), 2)
    loader = DataLoader(kit.StatefulStream())
    with pytest.warns(UserWarning, match=f"{MISFIT}.*rank 1"):
        loader.load_state_dict({**state, "rank": 1})
    assert len(list(loader)) == 7


def test_a_stream_without_a_state_is_skipped_with_a_warning():
    state, rest = stopped(DataLoader(kit.Stream(), num_workers=3), 5)
    loader = DataLoader(kit.Stream(), num_workers=3)
    with pytest.warns(UserWarning, match="Stream has no state_dict.*skipping"):
        loader.load_state_dict(state)
    assert listed(loader) == rest


def damaged_copies(state):
    for key, value in state.items():
        yield {name: kept for name, kept in state.items() if name != key}
        for wrong in (None, "text", -1, [1]):
            yield {**state, key: wrong}
        if isinstance(value, dict):
            yield from ({**state, key: inner} for inner in damaged_copies(value))


@pytest.mark.parametrize("received", [2, 11, None])
def test_a_damaged_state_never_stops_the_loader(received, recwarn):
    def make():
        return DataLoader(range(LENGTH), 2, shuffle=True, generator=seeded(1))

    loader = make()
    state = loader.state_dict() if received is None else stopped(loader, received)[0]
    for damaged in damaged_copies(state):
        loader = make()
        loader.load_state_dict(damaged)
        list(loader)
        assert len(list(loader)) == 11, damaged
    assert any("it is damaged" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize(
    ("state", "cause"),
    [({}, "not saved by fastloader"), ({"format": "fastloader", "version": 99}, "version is 99")],
)
def test_a_foreign_state_is_named(state, cause):
    with pytest.warns(UserWarning, match=cause):
        DataLoader([1]).load_state_dict(state)
    with pytest.raises(TypeError, match="needs a dict"):
        DataLoader([1]).load_state_dict("loader.pt")


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(
    "name", ["in order", "torchdata distributed", "StatefulStream", "StreamWithStatefulIterator"]
)
def test_it_resumes_where_torchdatas_loader_does(name, workers):
    theirs = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def rest_after(kind, received):
        def make():
            if name in kit.ORDERS:
                return kind(range(LENGTH), 2, num_workers=workers, **kit.ORDERS[name](0))
            return kind(getattr(kit, name)(), 2, num_workers=workers)

        first, second = make(), make()
        batches = iter(first)
        for _ in range(received):
            next(batches)
        second.load_state_dict(first.state_dict())
        return listed(second)

    assert rest_after(DataLoader, 3) == rest_after(theirs, 3) != []


# Saved by the first release. Never write this file again: later releases must open it as it is.
VERSION_1 = Path(__file__).with_name("states_of_version_1.json")
STORED = {
    "shuffle": lambda: DataLoader(range(LENGTH), 2, shuffle=True),
    "between epochs": lambda: DataLoader(range(LENGTH), 2, shuffle=True, generator=seeded(7)),
    "distributed": lambda: DataLoader(range(LENGTH), 2, **ranked(1)),
    "chunk shuffle": lambda: DataLoader(range(LENGTH), 2, **kit.ORDERS["chunk shuffle"](0)),
    "stateful sampler": lambda: DataLoader(range(LENGTH), 2, sampler=kit.RewindsAtItsStart(4)),
    "stream": lambda: DataLoader(kit.StreamWithStatefulIterator(), 2, num_workers=3),
}


@pytest.mark.filterwarnings("error:The DataLoader's saved position")
@pytest.mark.parametrize("name", STORED)
def test_a_state_of_version_1_still_loads(name):
    stored, loader = json.loads(VERSION_1.read_text())[name], STORED[name]()
    loader.load_state_dict(stored["state"])
    assert listed(loader) == stored["rest"]
