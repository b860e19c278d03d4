"""A stream is let go with the iterator that reads it, so its files close when they do in torch."""

import pytest
from loader_kit import same_as_torch
from torch.utils.data import IterableDataset

import fastloader


class Logged(IterableDataset):
    def __init__(self):
        self.events = []

    def __iter__(self):
        try:
            yield from range(6)
        finally:
            self.events.append("closed")


class Rewinding(Logged):
    start = 0

    def __iter__(self):
        try:
            for number in range(self.start, 6):
                self.start = number + 1
                yield number
        finally:
            self.start = 0
            self.events.append("closed")

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class Reader:
    def __init__(self, events):
        self.events, self.numbers = events, iter(range(6))

    def __next__(self):
        return next(self.numbers)

    def __del__(self):
        self.events.append("closed")


class WithReader(Logged):
    def __iter__(self):
        return Reader(self.events)


@pytest.mark.parametrize("kind", [Logged, Rewinding, WithReader])
@pytest.mark.parametrize("last", [1, None])
def test_it_is_closed_after_the_loop(kind, last):
    def program(make):
        loader = make(dataset := kind(), batch_size=2)
        for number, _ in enumerate(loader):
            if number == last:
                break
        return list(dataset.events)

    assert same_as_torch(program).dataset.events == ["closed"]


@pytest.mark.parametrize("kind", [Logged, Rewinding, WithReader])
def test_a_state_that_is_asked_for_after_a_break_resumes_there(kind):
    loader, resumed = (fastloader.DataLoader(kind(), batch_size=2) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in resumed] == [[2, 3], [4, 5]]
