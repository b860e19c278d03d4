"""Tells kept workers from fresh ones, with torch as the oracle."""

import contextlib

from loader_kit import Calls, same_as_torch


def three_epochs(make_case, starts, **ours):
    """`make_case()` gives a sample function, and what the parent does before the third epoch."""

    def program(make_loader):
        function, change = make_case()
        loader = make_loader(Calls(function, 6), batch_size=2, num_workers=2)
        epochs = [list(loader), list(loader)]
        with change() or contextlib.nullcontext():
            return [*epochs, list(loader)]

    with same_as_torch(program, **ours) as loader:
        assert loader.stats().worker_starts == starts, loader.stats().refreshes
        return " ".join(loader.stats().refreshes)


def nothing():
    return None


def changed_in_parent(make, read, change, starts=2):
    def case():
        state = make()
        return (lambda index: read(state)), (lambda: (change(state), None)[1])

    return three_epochs(case, starts)


def changed_in_worker(make, read, change, starts):
    def case():
        state = make()
        return (lambda index: (read(state), change(state))[0]), nothing

    return three_epochs(case, starts)
