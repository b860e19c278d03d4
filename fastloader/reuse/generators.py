"""Snapshots of random generators."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from fastloader.reuse.snapshot import Identity, Spot

TYPES = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_RESEEDED = (
    random.random.__self__,  # type: ignore[attr-defined]
    np.random.get_state.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        state: Any = random.Random.getstate(generator)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.state
    return pickle.dumps(state)


def _set_state(generator: Any, saved: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        random.Random.setstate(generator, pickle.loads(saved))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(saved))
    else:
        generator.state = pickle.loads(saved)


def seed_from_entropy(generator: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)().state
    else:
        generator.seed()


def visit(spot: Spot, generator: Any) -> None:
    if any(generator is reseeded for reseeded in _RESEEDED):
        spot.probe(Identity)
        return
    spot.probe(_state, _set_state, drawn="generator")
    if isinstance(generator, np.random.BitGenerator):
        spot.probe(lambda it: repr(it.seed_seq))  # spawn() counts its children there.


def visit_numpy_generator(spot: Spot, _: np.random.Generator) -> None:
    spot.track(lambda it: [it.bit_generator])
