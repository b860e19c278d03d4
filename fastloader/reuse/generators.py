"""Snapshots of random generators."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from fastloader.randomness.generators import get_state, set_state
from fastloader.reuse.snapshot import Identity, Spot

TYPES = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
RESEEDED = (
    random.random.__self__,  # type: ignore[attr-defined]
    np.random.get_state.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)


def _state(generator: Any) -> bytes:
    return pickle.dumps(get_state(generator))


def _set_state(generator: Any, saved: bytes) -> None:
    set_state(generator, pickle.loads(saved))


def visit(spot: Spot, generator: Any) -> None:
    if any(generator is reseeded for reseeded in RESEEDED):
        spot.probe(Identity)
        return
    # A library's import is not watched, and in a new interpreter may seed it from entropy.
    is_repeatable = not spot.scope.is_spawned or spot.snapshot.is_for_user
    spot.probe(_state, _set_state if is_repeatable else None)
    if isinstance(generator, np.random.BitGenerator):
        spot.probe(lambda it: repr(it.seed_seq))  # spawn() counts its children there.


def visit_numpy_generator(spot: Spot, _: np.random.Generator) -> None:
    spot.track(lambda it: [it.bit_generator])
