"""Keeps the seed of the pass that the calling thread loads for, and how far that has got.

A dataset that draws from these gives the same samples in every lane and with any number of
workers, which the global generators cannot offer.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from fastloader.randomness.seeds import draw_seed


class Turn(NamedTuple):
    """Says when a sample is asked for. An index that comes twice in a pass has two turns."""

    seed: int = 0
    batch: int = 0
    place: int = 0


class _Current(threading.local):
    # It is in [0, 2**63) and new for each pass, or None outside fastloader's DataLoader.
    value: int | None = None
    # The batch's position, and how many of its turns have been taken.
    progress: tuple[int, int] = (0, 0)
    uses = 0  # It tells that a sample was random.


current = _Current()


def seed() -> int:
    """Returns the pass's seed. Outside our loader one is drawn, as by any random transform."""
    current.uses += 1
    return draw_seed(None) if current.value is None else current.value


def take_turns(count: int) -> Turn:
    """Takes the next `count` turns, and returns the first."""
    if current.value is None:
        return Turn(seed())
    current.uses += 1
    batch, place = current.progress
    current.progress = batch, place + count
    return Turn(current.value, batch, place)


@contextlib.contextmanager
def using(seed: int, batch: int = 0) -> Iterator[None]:
    before = current.value, current.progress
    current.value, current.progress = seed, (batch, 0)
    try:
        yield
    finally:
        current.value, current.progress = before
