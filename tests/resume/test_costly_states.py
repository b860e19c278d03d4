"""A state that is costly to take is not taken for every batch, and resumes exactly all the same."""

import copy
import itertools
import multiprocessing
import random
import time

import pytest
import resume_kit as kit
import torch
from loader_kit import peak_bytes, seed_all
from resume_kit import listed, through_a_file
from torch.utils.data import IterableDataset, Sampler, get_worker_info

from fastloader import DataLoader
from fastloader.resume import streams as stream_states


class ShuffleBuffer(IterableDataset):
    """It draws from the global generator, and its state grows as its buffer fills."""

    def __init__(self, ballast=0, delay_s=0.0):
        self.ballast, self.delay_s = ballast, delay_s
        self.buffer, self.read, self.epoch = [], 0, 0
        self.asked = multiprocessing.RawArray("q", 2)

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        while self.buffer or self.read < 15 + 6 * worker:
            while len(self.buffer) < min(5, 1 + self.read) and self.read < 15 + 6 * worker:
                self.buffer.append(1000 * self.epoch + 100 * worker + self.read)
                self.read += 1
            yield self.buffer.pop(random.randrange(len(self.buffer)))
        self.read, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        self.asked[get_worker_info().id if get_worker_info() else 0] += 1
        started = time.thread_time()
        while time.thread_time() - started < self.delay_s:
            pass
        ballast = torch.zeros(self.ballast * len(self.buffer), dtype=torch.uint8)
        return {"at": (self.read, self.epoch), "buffer": list(self.buffer), "ballast": ballast}

    def load_state_dict(self, state):
        (self.read, self.epoch), self.buffer = state["at"], list(state["buffer"])


@pytest.mark.parametrize(
    ("options", "most"), [({"ballast": 1 << 20}, 1), ({"delay_s": 0.005}, 2)], ids=["large", "slow"]
)
def test_a_streams_costly_state_is_hardly_asked_for(options, most):
    dataset = ShuffleBuffer(**options)
    assert len(listed(DataLoader(dataset, 3, num_workers=2))) == 12
    assert list(dataset.asked) == [most, most]


def test_without_workers_it_is_asked_for_only_by_a_checkpoint():
    loader = DataLoader(dataset := ShuffleBuffer(1 << 20), 2)
    batches = iter(loader)
    next(batches), next(batches)
    assert dataset.asked[0] == 0
    assert loader.state_dict()["in_pass"]["streams"][0][3]["dataset"]["at"] == (dataset.read, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("work_s", "most_replayed"), [(30, 11), (3, 2)], ids=["never taken", "taken now and then"]
)
def test_a_stream_with_a_costly_state_resumes_anywhere(
    monkeypatch, work_s, most_replayed, persistent
):
    monkeypatch.setattr(stream_states, "_LEAST_WORK_S", work_s)
    monkeypatch.setattr(stream_states, "_WORK_PER_COST", 0)
    add_work = stream_states.StateKeeper.add_work  # Each batch will count as a second.
    monkeypatch.setattr(stream_states.StateKeeper, "add_work", lambda it, _: add_work(it, 1))

    def make():
        return DataLoader(ShuffleBuffer(100_000), 2, num_workers=2, persistent_workers=persistent)

    whole, states = [], []
    with make() as loader:
        listed(loader)
        for batch in loader:
            whole.append(batch.tolist())
            states.append(through_a_file(loader.state_dict()))
    assert 2 in {state["version"] for state in states}
    # The longer stream has 11 batches. A resumed pass replays those since its state was taken.
    replays = [dict(state["in_pass"].get("replays", ())).get(1, 0) for state in states]
    assert max(replays) == most_replayed
    with make() as resumed:
        # What persistent workers carry over is known only once each has given a batch.
        for received, state in list(enumerate(states, 1))[persistent:]:
            resumed.load_state_dict(state)
            batches = iter(resumed)
            first = listed(itertools.islice(batches, 2))
            resumed.load_state_dict(through_a_file(resumed.state_dict()))
            del batches
            assert first + (listed(resumed) if len(first) == 2 else []) == whole[received:], (
                received
            )
            resumed.close()


class Priorities(Sampler):
    """Its state is long, and the training loop changes what it will draw."""

    def __init__(self):
        self.priorities, self.drawn, self.asked = [[1.0] for _ in range(2000)], 0, 0

    def __iter__(self):
        try:
            while self.drawn < kit.LENGTH:
                self.drawn += 1
                yield int(self.priorities[0][0] * self.drawn) % kit.LENGTH
        finally:
            self.drawn = 0

    def state_dict(self):
        self.asked += 1
        return {"priorities": self.priorities, "drawn": self.drawn}

    def load_state_dict(self, state):
        vars(self).update(copy.deepcopy(state))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_costly_state_is_hardly_asked_for(workers):
    loader = DataLoader(range(kit.LENGTH), sampler=Priorities(), num_workers=workers)
    assert len(listed(loader)) == kit.LENGTH and loader.sampler.asked <= 4


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("breaks", [False, True])
def test_a_sampler_that_reacts_to_training_resumes_exactly(workers, breaks):
    def train(loader, steps=None):
        seen, batches = [], iter(loader)
        for batch in itertools.islice(batches, steps):
            seen.append(batch.tolist())
            loader.sampler.priorities[0][0] += batch.sum().item() + 1
        if breaks:
            del batches
        return seen, through_a_file(loader.state_dict())

    def make():
        options = {"num_workers": workers, "worker_mode": "thread"}
        return DataLoader(range(kit.LENGTH), 2, sampler=Priorities(), **options)

    whole, _ = train(make())
    for steps in range(2, len(whole)):
        seen, state = train(make(), steps)
        for more in (1, None):
            (resumed := make()).load_state_dict(state)
            rest, state = train(resumed, more)
            seen += rest
        assert seen == whole, steps


def test_resuming_a_shuffle_of_millions_builds_no_list():
    seed_all(0)
    loader = DataLoader(range(3_000_000), 1000, shuffle=True)
    next(batches := iter(loader))
    (resumed := DataLoader(range(3_000_000), 1000, shuffle=True)).load_state_dict(
        loader.state_dict()
    )

    def go_on():
        assert torch.equal(next(iter(resumed)), next(batches))

    assert peak_bytes(go_on) < 2 << 20
