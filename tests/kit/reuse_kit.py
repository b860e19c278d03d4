"""Tells kept workers from fresh ones, with torch as the oracle."""

import contextlib

from loader_kit import Calls, same_as_torch

# The ways in which the second and the third of three epochs begin.
KEPT, CHANGED, SPARES, UNSEEN = "kept kept", "kept new", "spares spares", "new new"


def ways_of(loader):
    return [start.way for start in loader.stats().pass_starts]


def three_epochs(make_case, ways, **ours):
    """`make_case()` gives a sample function, and what the parent does before the third epoch."""

    def program(make_loader):
        function, change = make_case()
        loader = make_loader(Calls(function, 6), batch_size=2, num_workers=2)
        epochs = [list(loader), list(loader)]
        with change() or contextlib.nullcontext():
            return [*epochs, list(loader)]

    with same_as_torch(program, **ours) as loader:
        stats = loader.stats()
        assert ways_of(loader) == ["new", *ways.split()], stats.pass_starts
        assert stats.worker_starts == 3 - ways.count("kept")
        return " ".join(stats.refreshes)


def nothing():
    return None


def changed_in_parent(make, read, change, ways=CHANGED):
    def case():
        state = make()
        return (lambda index: read(state)), (lambda: (change(state), None)[1])

    return three_epochs(case, ways)


def changed_in_worker(make, read, change, ways):
    def case():
        state = make()
        return (lambda index: (read(state), change(state))[0]), nothing

    return three_epochs(case, ways)
