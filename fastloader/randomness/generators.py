"""Saves, restores and lends out the random generators of torch, NumPy and Python."""

import contextlib
import pickle
import random
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fastloader.compat.first_calls import Listening
from fastloader.randomness import pass_seed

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


def quick_states(others: Iterable[Any] = ()) -> tuple[object, ...]:
    """Gives what changes with any draw: for the global generators, and then for each other."""
    with Listening(False):  # It is none of the dataset's doing.
        whole: Any = np.random.get_state(legacy=False)
        state = whole["state"]
        numpys = (state["key"].tobytes(), state["pos"]) if "pos" in state else repr(state)
        torchs = torch.default_generator.get_state().numpy().tobytes()
        shared = torchs, numpys, whole["has_gauss"], random.getstate(), pass_seed.current.uses
        return shared, *(pickle.dumps(get_state(each)) for each in others)


def capture_globals(names: Collection[str] = GLOBAL_GENERATORS.keys()) -> dict[str, Any]:
    return {name: get_state(each) for name, each in GLOBAL_GENERATORS.items() if name in names}


def restore_globals(states: Mapping[str, Any]) -> None:
    for name in states.keys() & GLOBAL_GENERATORS.keys():
        set_state(GLOBAL_GENERATORS[name], states[name])


@contextlib.contextmanager
def sparing_generators(*others: torch.Generator | None) -> Iterator[None]:
    """Undoes what is drawn meanwhile, since a resumed pass made its draws before the checkpoint."""
    generators = [*GLOBAL_GENERATORS.values(), *(other for other in others if other is not None)]
    states = [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


class _ThisThreadsRandom(threading.local):
    """Stands for the module `random`, except within `Generators.as_globals`."""

    generator: Any = random

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generator, name)


this_threads_random = _ThisThreadsRandom()

_DRAWING = {"rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal", "poisson"}
_DRAWING |= {"random_", "uniform_", "normal_", "bernoulli_", "exponential_", "log_normal_"}


class _DrawingFrom(TorchFunctionMode):
    """Gives torch's random functions a generator. As any mode, it holds for one thread."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _DRAWING and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


class Generators(NamedTuple):
    """Holds the generators that image transforms draw from: torch's on the CPU, and Python's."""

    torchs: torch.Generator
    pythons: Any

    @classmethod
    def seeded(cls, seed: int, torch_words: int = 0, python_words: int = 0) -> "Generators":
        """Makes new generators, which have given so many words since their seeding."""
        made = cls(torch.Generator("cpu").manual_seed(seed), random.Random(seed))
        for done in range(0, max(torch_words, python_words), _WORDS_AT_ONCE):
            made.take(*(min(_WORDS_AT_ONCE, max(0, n - done)) for n in (torch_words, python_words)))
        return made

    def copy(self) -> "Generators":
        made = Generators.seeded(0)
        made.torchs.set_state(self.torchs.get_state())
        made.pythons.setstate(self.pythons.getstate())
        return made

    def states(self) -> object:
        return self.torchs.get_state().numpy().tobytes(), self.pythons.getstate()

    def take(self, torch_words: int, python_words: int) -> tuple[bytes, bytes]:
        """Draws that many 32-bit words of each, in one step. torch's lack their top bit."""
        torchs = pythons = b""
        if torch_words:
            words = torch.empty(torch_words, dtype=torch.int32, device="cpu")
            torchs = words.random_(generator=self.torchs).numpy().tobytes()
        if python_words:
            pythons = self.pythons.getrandbits(32 * python_words).to_bytes(
                4 * python_words, "little"
            )
        return torchs, pythons

    def words_until(self, later: "Generators") -> tuple[int, int]:
        """Counts the words that a copy of these generators has given since it was made."""
        marks, count = later.copy().take(3, 3), 1024
        while min(found := [*map(bytes.find, self.copy().take(count, count), marks)]) < 0:
            if (count := 8 * count) > 16 * _WORDS_AT_ONCE:
                raise RuntimeError("A transform has seeded the generator that it was lent.")
        return found[0] // 4, found[1] // 4

    @contextlib.contextmanager
    def as_globals(self) -> Iterator[None]:
        """Meanwhile torch and `this_threads_random` draw from these, on this thread alone."""
        before, this_threads_random.generator = this_threads_random.generator, self.pythons
        try:
            with _DrawingFrom(self.torchs):
                yield
        finally:
            this_threads_random.generator = before


GLOBALS = Generators(torch.default_generator, random)
