"""The order of `shuffle=True`, drawn as it is needed.

torch builds the whole permutation, and a Python list of it, before the first batch: 30 ms and
40 MB for each million samples. This gives the same indices and makes the same one random draw.
"""

import copy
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


def draw_seed(generator: torch.Generator | None) -> int:
    """As torch draws that of its workers, and of a shuffle."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def iterate_indices(loader: DataLoader) -> Iterator[Any]:
    """`iter()` of the loader's batch sampler, or of its sampler if it has none."""
    return iterate(torch_internals.index_sampler(loader))


def iterate(source: Any, seeder: torch.Generator | None = None) -> Iterator[Any]:
    """`seeder` stands in for the global generator, from which a RandomSampler takes its seed."""
    sampler = unbatched(source)
    if not _takes_a_seed(sampler):
        return iter(source)
    indices = _shuffled(sampler, seeder)
    return indices if sampler is source else BatchSampler.__iter__(_Batches(source, indices))  # type: ignore[arg-type]


def unbatched(source: Any) -> Any:
    return source.sampler if type(source) is BatchSampler else source


def is_drawn_here(loader: DataLoader) -> bool:
    return _takes_a_seed(unbatched(torch_internals.index_sampler(loader)))


def _takes_a_seed(sampler: Any) -> bool:
    # With a generator of its own it draws from that, which would have to be advanced.
    return type(sampler) is RandomSampler and sampler.generator is None


class _Batches:
    """A BatchSampler with its sampler exchanged."""

    def __init__(self, original: BatchSampler, indices: Iterator[int]) -> None:
        self._original = original
        self.sampler = indices

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _shuffled(sampler: Any, seeder: torch.Generator | None) -> Iterator[int]:
    def runs() -> Iterator[Any]:  # A generator, since torch too waits for the first index.
        is_plain = not sampler.replacement and torch_internals.draws_each_sample_once(sampler)
        length = len(sampler.data_source) if is_plain else 0
        if length in _LENGTHS and _agrees_with(RandomSampler.__iter__):
            yield from _runs(length, draw_seed(seeder))
        elif seeder is None:
            yield sampler
        else:
            seeded = copy.copy(sampler)
            seeded.generator = torch.Generator().manual_seed(draw_seed(seeder))
            yield seeded

    return itertools.chain.from_iterable(runs())


def _runs(length: int, seed: int) -> Iterator[list[int]]:
    return iter(functools.partial(_core.Permutation(length, seed).take, _STEP), [])


@functools.cache
def _agrees_with(torchs_way: Any) -> bool:
    generator, outcomes = torch.default_generator, []
    saved = generator.get_state()
    orders = lambda: torchs_way(RandomSampler(range(99))), lambda: next(_runs(99, draw_seed(None)))
    try:
        for order in orders:
            generator.set_state(saved)
            outcomes.append((list(order()), generator.get_state().numpy().tobytes()))
    finally:
        generator.set_state(saved)
    return outcomes[0] == outcomes[1]
