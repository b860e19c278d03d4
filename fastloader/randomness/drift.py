"""Learns how a generator moves between the end of one pass and the next `iter()`.

A training loop does much the same in each epoch: so many draws for dropout, one for a validation
loader's seed, perhaps `manual_seed(epoch)`. Only copies of the user's generators are drawn from.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# Counting this many takes about 10 ms.
_MOST_DRAWS = 1 << 21
_SIGNATURE = 4  # Numbers in a row, which tell a place in the stream from every other.


class Drift(NamedTuple):
    reseeded_by: int | None  # The new seed less the old, if the generator was seeded again.
    draws: int  # It counts the 32-bit words that were drawn since then.


STILL = Drift(None, 0)


def _at(state: torch.Tensor) -> torch.Generator:
    return torch.Generator().set_state(state)


def _draw(generator: torch.Generator, count: int) -> np.ndarray:
    numbers = torch.empty(count, dtype=torch.int32, device="cpu")
    return numbers.random_(generator=generator).numpy()


def apply(drift: Drift, state: torch.Tensor) -> torch.Generator:
    generator = _at(state)
    if drift.reseeded_by is not None:
        generator.manual_seed((generator.initial_seed() + drift.reseeded_by) % 2**64)
    _draw(generator, drift.draws)
    return generator


def measure(before: torch.Tensor, after: torch.Tensor) -> Drift | None:
    """Finds the drift between two states, or None if the draws are too many to count."""
    wanted, step = (
        _draw(_at(after), _SIGNATURE),
        _at(after).initial_seed() - _at(before).initial_seed(),
    )
    ways = [step] if step else [None, 0]
    count = 256
    while count <= _MOST_DRAWS:
        for reseeded_by in ways:
            stream = _draw(apply(Drift(reseeded_by, 0), before), count)
            for place in np.flatnonzero(stream == wanted[0]):
                if np.array_equal(stream[place : place + _SIGNATURE], wanted):
                    return Drift(reseeded_by, int(place))
        # Whoever seeds anew for each epoch does so just before it.
        count, ways = count * 8 if count < 1 << 17 else count * 16, ways[:1]
    return None


def next_of(history: Sequence[T], default: T) -> T:
    """Finds what last followed the latest entries, since validation may skip epochs."""
    best, best_run = history[-1] if history else default, 0
    for end in range(len(history) - 1, 0, -1):
        run = 0
        while run < end and history[end - 1 - run] == history[-1 - run]:
            run += 1
        if run > best_run:
            best, best_run = history[end], run
    return best
