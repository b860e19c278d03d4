"""The state of a torch, NumPy or Python random generator, as plain data."""

import contextlib
import random
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

GLOBAL_GENERATORS = {"torch": torch.default_generator, "numpy": np.random, "random": random}
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_WORDS_AT_ONCE = 1 << 20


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


@contextlib.contextmanager
def sparing_globals() -> Iterator[None]:
    """Afterwards torch's and Python's generators are as they were."""
    before = capture_globals(("torch", "random"))
    try:
        yield
    finally:
        restore_globals(before)


def seed_globals(seed: int) -> None:
    """torch's on the CPU, and Python's."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)


def skip_words(torch_words: int, python_words: int) -> None:
    """Move those two past so many of their 32-bit words, which C++ has drawn from a copy."""
    for done in range(0, torch_words, _WORDS_AT_ONCE):
        count = min(_WORDS_AT_ONCE, torch_words - done)
        torch.empty(count, dtype=torch.int32, device="cpu").random_()
    for done in range(0, python_words, _WORDS_AT_ONCE):
        random.getrandbits(32 * min(_WORDS_AT_ONCE, python_words - done))
