"""The order of `shuffle=True`, drawn as it is needed.

torch builds the whole permutation, and a Python list of it, before the first batch: 30 ms and
40 MB for each million samples. This gives the same indices and makes the same one random draw.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from fastloader import _core, torch_internals

# Below, torch's way costs nothing. Some way above, torch.randperm changes its method.
_LENGTHS = range(4096, 100_000_001)
_STEP = 512


def iterate_indices(loader: DataLoader) -> Iterator[Any]:
    """`iter()` of the loader's batch sampler, or of its sampler if it has none."""
    source = torch_internals.index_sampler(loader)
    if type(source) is BatchSampler and _is_plain_shuffle(source.sampler):
        return BatchSampler.__iter__(_Batches(source))  # type: ignore[arg-type]
    return _shuffled(source) if _is_plain_shuffle(source) else iter(source)


def is_drawn_here(loader: DataLoader) -> bool:
    source = torch_internals.index_sampler(loader)
    return _is_plain_shuffle(source.sampler if type(source) is BatchSampler else source)


def _is_plain_shuffle(sampler: Any) -> bool:
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and sampler.generator is None  # The user's own would have to be advanced.
        and torch_internals.draws_each_sample_once(sampler)
    )


class _Batches:
    """A BatchSampler with its sampler exchanged."""

    def __init__(self, original: BatchSampler) -> None:
        self._original = original
        self.sampler = _shuffled(original.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _shuffled(sampler: Any) -> Iterator[int]:
    def runs() -> Iterator[Any]:  # A generator, since torch too waits for the first index.
        length = len(sampler.data_source)
        if length in _LENGTHS and _agrees_with(RandomSampler.__iter__):
            yield from _runs(length)
        else:
            yield sampler

    return itertools.chain.from_iterable(runs())


def _runs(length: int) -> Iterator[list[int]]:
    seed = int(torch.empty((), dtype=torch.int64).random_())
    return iter(functools.partial(_core.Permutation(length, seed).take, _STEP), [])


@functools.cache
def _agrees_with(torchs_way: Any) -> bool:
    generator, outcomes = torch.default_generator, []
    saved = generator.get_state()
    try:
        for order in (lambda: torchs_way(RandomSampler(range(99))), lambda: next(_runs(99))):
            generator.set_state(saved)
            outcomes.append((list(order()), generator.get_state().numpy().tobytes()))
    finally:
        generator.set_state(saved)
    return outcomes[0] == outcomes[1]
