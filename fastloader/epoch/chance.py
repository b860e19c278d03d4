"""Everything that can decide a sampler's order, captured as plain data and put back."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from fastloader import torch_internals

Chance = dict[str, Any]

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_WRAPPED = ("batch_sampler", "sampler", "dataset", "_sampler")


def sampler_chain(loader: DataLoader) -> list[Any]:
    """The loader's batch sampler and the samplers inside it, outermost first."""
    chain, sampler = [], torch_internals.index_sampler(loader)
    while sampler is not None and sampler is not loader.dataset and len(chain) < 8:
        chain.append(sampler)
        members = getattr(sampler, "__dict__", {})
        sampler = next((members[name] for name in _WRAPPED if name in members), None)
        if chain[-1] is sampler or type(chain[-1]) in (RandomSampler, SequentialSampler):
            break
    return chain


def _generators(loader: DataLoader) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if loader.generator is not None:
        found["generator"] = loader.generator
    for depth, sampler in enumerate(sampler_chain(loader)):
        for name, member in getattr(sampler, "__dict__", {}).items():
            if isinstance(member, _GENERATORS) and all(member is not g for g in found.values()):
                found[f"{depth}.{name}"] = member
    return found


def _global_generators(loader: DataLoader) -> dict[str, Any]:
    """Those that the samplers may draw from. torch's own draw from torch's alone, or from none."""
    chain = sampler_chain(loader)
    if any(not type(sampler).__module__.startswith(("torch.", "fastloader.")) for sampler in chain):
        return {"torch": torch.default_generator, "numpy": np.random, "random": random}
    draws = any(getattr(sampler, "generator", False) is None for sampler in chain)
    return {"torch": torch.default_generator} if draws else {}


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.get_state(legacy=False)
        if hasattr(generator, "get_state")
        else generator.getstate()
    )


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state.copy()))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


class Dice:
    """The generators and epoch numbers behind one loader's order."""

    def __init__(self, loader: DataLoader) -> None:
        self._own = _generators(loader)
        self._global = _global_generators(loader)
        self._counting = {
            f"{depth}.epoch": sampler
            for depth, sampler in enumerate(sampler_chain(loader))
            if type(getattr(sampler, "__dict__", {}).get("epoch")) is int
        }

    def capture(self, with_global: bool = True) -> Chance:
        generators = {**self._own, **self._global} if with_global else self._own
        chance = {name: sampler.epoch for name, sampler in self._counting.items()}
        for name, generator in generators.items():
            with contextlib.suppress(NotImplementedError):  # random.SystemRandom has no state.
                chance[name] = _get_state(generator)
        return chance

    def in_play(self, before: Chance) -> Chance:
        """`before` without the global generators that nothing has drawn from since."""
        unmoved = {
            name
            for name, generator in self._global.items()
            if pickle.dumps(before[name]) == pickle.dumps(_get_state(generator))
        }
        return {name: state for name, state in before.items() if name not in unmoved}

    def is_seeded_alike(self, chance: Chance) -> bool:
        """Whether another rank's generators can stand in for this rank's."""
        for name, generator in {**self._own, **self._global}.items():
            if name in chance:
                if not isinstance(generator, torch.Generator):
                    return False
                theirs = torch.Generator()
                _set_state(theirs, chance[name])
                if theirs.initial_seed() != generator.initial_seed():
                    return False
        return True

    def restore(self, chance: Chance) -> None:
        for name, generator in {**self._own, **self._global}.items():
            if name in chance:
                _set_state(generator, chance[name])
        for name, sampler in self._counting.items():
            if name in chance:
                sampler.epoch = chance[name]


@contextlib.contextmanager
def sparing_generators(*others: torch.Generator | None) -> Iterator[None]:
    """A resumed pass made its draws before the checkpoint, and must not make them twice."""
    generators = [torch.default_generator, np.random, random]
    generators += [generator for generator in others if generator is not None]
    states = [_get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)
