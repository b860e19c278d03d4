"""The state of a torch, NumPy or Python random generator, as plain data."""

import random
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

GLOBAL_GENERATORS = {"torch": torch.default_generator, "numpy": np.random, "random": random}
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state.copy()))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))  # JSON has made lists of them.


def capture_globals(names: Collection[str] = GLOBAL_GENERATORS.keys()) -> dict[str, Any]:
    return {name: get_state(each) for name, each in GLOBAL_GENERATORS.items() if name in names}


def restore_globals(states: Mapping[str, Any]) -> None:
    for name in states.keys() & GLOBAL_GENERATORS.keys():
        set_state(GLOBAL_GENERATORS[name], states[name])
