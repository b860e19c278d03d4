"""Draws the orders of `shuffle=True` and of DistributedSampler as they are needed.

torch builds the whole permutation, and a Python list of it, before the first batch: 30 ms and
40 MB for each million samples. This gives the same indices and makes the same random draws.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.compat.checks import Unexpected, self_check
from fastloader.compat.once import once
from fastloader.randomness.seeds import draw_seed

# Below, torch's way costs nothing. Some way above, torch.randperm changes its method.
_LENGTHS = range(4096, 100_000_001)
_CHECKED_LENGTH = _LENGTHS[3]
_STEP = 512
_TORCHS_WAY = "a sampler builds its whole order before the first batch, as in torch"


def iterate_indices(loader: DataLoader) -> Iterator[Any]:
    """Stands for `iter()` of the loader's batch sampler, or of its sampler if it has none."""
    return iterate(torch_internals.index_sampler(loader))


def iterate(source: Any, seeder: torch.Generator | None = None) -> Iterator[Any]:
    """Stands for `iter(source)`. A RandomSampler takes its seed from `seeder`, if one is given."""
    sampler = unbatched(source)
    if not _is_known(sampler):
        return iter(source)
    start = functools.partial(_shuffled, sampler, seeder)
    if type(sampler) is DistributedSampler:
        start = functools.partial(_share, sampler)
    if sampler is source:
        return start()
    return BatchSampler.__iter__(_Batches(source, start))  # type: ignore[arg-type]


def unbatched(source: Any) -> Any:
    return source.sampler if type(source) is BatchSampler else source


def is_drawn_here(loader: DataLoader) -> bool:
    return _is_known(unbatched(torch_internals.index_sampler(loader)))


def _is_known(sampler: Any) -> bool:
    # With a generator of its own a RandomSampler draws from that, which would have to be advanced.
    takes_a_seed = type(sampler) is RandomSampler and sampler.generator is None
    return takes_a_seed or type(sampler) is DistributedSampler


class _Batches:
    """Stands for a BatchSampler, with its sampler exchanged."""

    def __init__(self, original: BatchSampler, start: Callable[[], Iterator[int]]) -> None:
        self._original, self._start = original, start

    @once
    def sampler(self) -> Iterator[int]:
        """It starts when the original would have, which decides the epoch that it shuffles."""
        return self._start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _Measured:
    """Stands for a dataset that has told its length, to ask it no more often than torch does."""

    def __init__(self, dataset: Any, length: int) -> None:
        self._dataset, self._known = dataset, [length]

    def __len__(self) -> int:
        return self._known.pop() if self._known else len(self._dataset)


def _shuffled(sampler: Any, seeder: torch.Generator | None) -> Iterator[int]:
    def runs() -> Iterator[Any]:  # A generator, since torch too waits for the first index.
        length = 0 if sampler.replacement else len(sampler.data_source)
        is_plain = _is_served(length) and sampler.num_samples == length
        if is_plain and not _random_sampler_obstacle(RandomSampler.__iter__):
            yield from _runs(_core.Permutation(length, draw_seed(seeder)))
            return
        twin = copy.copy(sampler)
        twin.data_source = _Measured(sampler.data_source, length) if length else sampler.data_source
        if seeder is not None:
            twin.generator = torch.Generator().manual_seed(draw_seed(seeder))
        yield twin

    return itertools.chain.from_iterable(runs())


def _share(sampler: Any) -> Iterator[int]:
    if sampler.total_size not in _LENGTHS:
        return iter(sampler)
    length, ranks, count = len(sampler.dataset), sampler.num_replicas, sampler.num_samples
    # Anything unusual, such as a dataset that has changed its length, gets torch's own result.
    is_plain = (
        sampler.total_size == count * ranks
        and count == (length // ranks if sampler.drop_last else -(-length // ranks))
        and 0 <= sampler.rank < ranks <= length
        and type(seed := sampler.seed + sampler.epoch) is int
        and -(2**63) <= seed < 2**64
    )
    if is_plain and _is_served(length) and not _share_obstacle(DistributedSampler.__iter__):
        return _lazy_share(sampler, length)
    return iter(sampler)


def _lazy_share(sampler: Any, length: int) -> Iterator[int]:
    rank, ranks = sampler.rank, sampler.num_replicas
    head: Any = range(ranks)
    rest: Any = range(ranks + rank, length, ranks)
    if sampler.shuffle:
        order = _core.Permutation(length, (sampler.seed + sampler.epoch) % 2**64)
        head = order.take(ranks + rank)
        rest = itertools.chain.from_iterable(_runs(order, ranks))
    padding = head[(rank - length) % ranks]  # The order goes on from its start again.
    return itertools.islice(itertools.chain([head[rank]], rest, [padding]), sampler.num_samples)


def _runs(order: _core.Permutation, step: int = 1) -> Iterator[list[int]]:
    return iter(functools.partial(order.take, _STEP, step), [])


def _is_served(length: int) -> bool:
    """Tells whether we shuffle this length. A torch that is new to us is checked at each length."""
    return length in _LENGTHS and (
        torch_internals.is_tested_version() or not _permutation_obstacle(torch.randperm, length)
    )


@self_check("torch", _TORCHS_WAY)
def _permutation_obstacle(randperm: Any, length: int) -> None:
    theirs = randperm(length, generator=torch.Generator().manual_seed(1), device="cpu")
    if theirs[:_CHECKED_LENGTH].tolist() != _core.Permutation(length, 1).take(_CHECKED_LENGTH):
        raise Unexpected(f"randperm({length}) gives another order")


@self_check("torch", _TORCHS_WAY)
def _random_sampler_obstacle(torchs_way: Any) -> None:
    def ours(_: object) -> list[int]:
        return _core.Permutation(_CHECKED_LENGTH, draw_seed(None)).take(_CHECKED_LENGTH)

    generator, outcomes = torch.default_generator, []
    saved = generator.get_state()
    try:
        for way in (torchs_way, ours):
            generator.set_state(saved)
            order = list(way(RandomSampler(range(_CHECKED_LENGTH))))
            outcomes.append((order, generator.get_state().numpy().tobytes()))
    finally:
        generator.set_state(saved)
    if outcomes[0] != outcomes[1]:
        raise Unexpected("RandomSampler gives another order")


@self_check("torch", _TORCHS_WAY)
def _share_obstacle(torchs_way: Any) -> None:
    for shuffle, drop_last in itertools.product((True, False), repeat=2):
        indices: Any = range(_CHECKED_LENGTH)
        sampler: Any = DistributedSampler(indices, 5, 4, shuffle, 7, drop_last)
        sampler.set_epoch(2)
        if list(torchs_way(sampler)) != list(_lazy_share(sampler, _CHECKED_LENGTH)):
            raise Unexpected("DistributedSampler gives another order")
