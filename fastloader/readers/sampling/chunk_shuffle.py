"""Defines a shuffle that reads each chunk once."""

import itertools
import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from torch.utils.data import DistributedSampler, IterableDataset

from fastloader.compat import accelerate_internals
from fastloader.compat.frames import users_stack_level
from fastloader.contract.pickles import storable
from fastloader.readers.sampling import sharing
from fastloader.readers.sampling.held_arrays import (
    chunkings_of,
    chunkings_of_version_1,
    keep_shared_chunks,
)
from fastloader.readers.sampling.layout import ChunkGroups, group_by_chunk
from fastloader.readers.sampling.order import (
    BlockMix,
    Mix,
    Pieces,
    PieceShuffle,
    derive_key,
    offsets_in_chunks,
)
from fastloader.readers.sampling.read_ahead import read_ahead
from fastloader.survey.wrappers import unwrap

# Add one with any change to the order: a checkpoint is only a position in it.
# A state is of version 2 only if it has a turn, which a reader of 1 would pass over.
_STATE_VERSIONS = (1, 2)
_CHUNK_ORDER, _SAMPLE_ORDER, _MIXING, _PIECE_ORDER = range(4)


@storable
class _Leg(NamedTuple):
    ranks: int
    buffer_chunks: int
    consumed: int
    in_blocks: int = 0

    def mix(self, share: Pieces, key: int) -> Mix:
        return (BlockMix if self.in_blocks else Mix)(share, self.buffer_chunks, key)


@storable
@dataclass(frozen=True)
class _Position:
    epoch: int
    legs: tuple[_Leg, ...]  # The last one is under way.
    turn: int = 0  # It changes the order within each rank's share, and not the shares.


@storable
class ChunkShuffleSampler(DistributedSampler[int]):
    """Shuffles the chunks, and mixes the samples of a few of them at a time.

    Each sample comes once an epoch and each chunk is decoded once. After `set_epoch` the order
    depends only on the arguments and the epoch. Until then each pass has a new order, and each
    rank keeps its share of the samples.

    Args:
        dataset: One of fastloader's datasets, also inside `Subset` or `ConcatDataset`, or your own
            that holds arrays of fastloader, h5py, zarr or xarray, of its length or a little
            longer. Any other gets a plain shuffle, and a warning.
        seed: The same on every rank.
        buffer_chunks: How many chunks are mixed at a time. By default, what the dataset's cache
            holds beside its read-ahead, and beside the chunks of other samplers in mid-pass.
        num_replicas, rank: By default those of `torch.distributed` when the pass begins, or a
            single rank. Each rank gets `ceil(len(dataset) / num_replicas)` samples.
    """

    # Here, since a sampler that an earlier release pickled has none.
    _is_steered = False  # Somebody calls set_epoch.
    _unsteered_passes = 0
    _peeks = 0  # Only the first in a row is taken back, or a loop would never move on.

    def __init__(
        self,
        dataset: Any,
        *,
        seed: int = 0,
        buffer_chunks: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        # The base class would ask for the ranks now, and Lightning starts its process group later.
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                "ChunkShuffleSampler needs a map-style dataset with a length, "
                f"not {type(dataset).__name__}."
            )
        self.dataset = dataset
        self.seed = _integer("seed", seed)
        self.epoch = self._unsteered_passes = 0
        self.shuffle = True
        self.drop_last = False
        self._num_replicas = _optional("num_replicas", num_replicas, minimum=1)
        self._rank = _optional("rank", rank, minimum=0)
        self._given_buffer = _optional("buffer_chunks", buffer_chunks, minimum=1)
        if num_replicas is not None and rank is not None:
            _check_rank(rank, num_replicas)
        keep_shared_chunks(unwrap(dataset).leaves())  # Workers must get it in this state.
        self._groups = group_by_chunk(dataset)
        if self._groups.unknown:
            warnings.warn(
                f"ChunkShuffleSampler can only give a plain shuffle of "
                f"{' and '.join(self._groups.unknown)}: it finds no array there with a row for "
                "each sample. If the data is in chunks, open it in __init__, as with "
                "self.data = fastloader.open(path, key).",
                stacklevel=users_stack_level(),
            )
        self._resumed: _Position | None = None
        self._running: _Position | None = None
        accelerate_internals.leave_unsharded(_settle_sharding)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._ranks()[0]

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._ranks()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return -(-len(self.dataset) // self.num_replicas)  # type: ignore[arg-type]

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self.num_samples * self.num_replicas

    @property
    def buffer_chunks(self) -> int:
        return self._buffer_in(self._groups.chunks_in_budget)

    def _buffer_in(self, held: int | None) -> int:
        if self._given_buffer is not None:
            return self._given_buffer
        chunks = len(self._groups.edges) - 1
        if held is None or held >= chunks:
            return max(1, chunks)
        # The rest of the budget takes the chunks that are being read ahead.
        return max(1, held - (max(1, held // 4) if held > 2 else 0))

    def __iter__(self) -> Iterator[int]:
        # A generator, so that an iterator that is made and dropped unread resumes nothing.
        self._check_accelerate()
        position = self._running = self._next_position()
        self._resumed = None
        self._unsteered_passes += not self._is_steered
        leg = position.legs[-1]
        indices = read_ahead(self.dataset, self._blocks(position))
        yield from sharing.claiming(self, self._groups.room, leg.buffer_chunks, leg.ranks, indices)

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._is_steered, self._unsteered_passes = epoch, True, 0

    def _count_pass(self, counts: bool) -> None:
        """The loader takes a pass back until it is more than a look at one batch. One rank may
        take such a look alone, and its checkpoint must still serve the others."""
        self._peeks += not counts
        if not self._is_steered and self.num_replicas > 1 and self._peeks <= 1:
            self._unsteered_passes += 1 if counts else -1
        self._peeks = 0 if counts else self._peeks

    def _resume_state(self, consumed: int) -> dict[str, Any]:
        """Gives the position after `consumed` samples of the latest pass, equal on all ranks."""
        return self._state_in(self._running, consumed)

    def _state_in(self, running: _Position | None, consumed: int) -> dict[str, Any]:
        """`running` is what `_running` was in the pass, or None if it has drawn nothing."""
        has_moved = running and self._is_steered and running.epoch != self.epoch
        if running is None or (consumed == 0 and (self._resumed or has_moved)):
            running = self._next_position()
        *earlier, last = running.legs
        legs = [*earlier, last._replace(consumed=last.consumed + consumed)]
        return {
            **({"version": 2, "turn": running.turn} if running.turn else {"version": 1}),
            **self._identity(self._groups),
            "epoch": running.epoch,
            "buffer_chunks": last.buffer_chunks,
            "widths": list(self._groups.widths),
            "legs": [list(leg) for leg in legs],
        }

    def _resume_from(self, state: dict[str, Any]) -> None:
        """Makes the next pass go on from `state`, unless `set_epoch` first moves to another."""
        if not isinstance(state, dict) or state.get("version") not in _STATE_VERSIONS:
            raise ValueError(
                f"Cannot resume: the state is not one of ChunkShuffleSampler's versions "
                f"{_STATE_VERSIONS}."
            )
        groups = self._groups_of(state)
        for name, value in self._identity(groups).items():
            if state.get(name) != value:
                raise ValueError(
                    f"Cannot resume: the checkpoint was made with {name}={state.get(name)}, but "
                    f"this ChunkShuffleSampler has {name}={value}. Its seed, and the length and "
                    "the chunks of its dataset, must stay the same."
                )
        try:
            epoch, turn = operator.index(state["epoch"]), operator.index(state.get("turn", 0))
            legs = tuple(_Leg(*map(operator.index, leg)) for leg in state["legs"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"Cannot resume: the sampler's state is damaged ({error}).") from None
        if not legs or any(min(ranks, width) < 1 or done < 0 for ranks, width, done, _ in legs):
            raise ValueError(f"Cannot resume: the sampler's state is damaged (legs={legs}).")
        self.epoch, self._unsteered_passes, self._groups = epoch, turn, groups
        self._resumed, self._running = _Position(epoch, legs, turn), None

    def _groups_of(self, state: dict[str, Any]) -> ChunkGroups:
        """Finds a state's groups, which another cache or the first release chose otherwise."""
        widths: Any = state.get("widths")
        if self._identity(self._groups).items() <= state.items():
            return self._groups
        are_sound = isinstance(widths, list) and all(type(n) is int and n > 0 for n in widths)
        widths = widths if are_sound else itertools.repeat(1)
        for find in (chunkings_of, chunkings_of_version_1):
            groups = group_by_chunk(self.dataset, find, widths)
            if self._identity(groups).items() <= state.items():
                return groups
        return self._groups

    def _identity(self, groups: ChunkGroups) -> dict[str, int]:
        edges = groups.edges
        return {
            "seed": self.seed,
            "samples": int(edges[-1]),
            "chunks": len(edges) - 1,
            "layout_checksum": groups.checksum,
        }

    def _ranks(self) -> tuple[int, int]:
        ranks, rank = self._num_replicas, self._rank
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        if ranks is None:
            ranks = torch.distributed.get_world_size() if grouped else 1
        if rank is None and ranks > 1 and not grouped:
            raise ValueError(
                f"num_replicas={ranks} needs rank too, as torch.distributed is not initialized."
            )
        if rank is None:
            rank = torch.distributed.get_rank() if ranks > 1 else 0
        _check_rank(rank, ranks)
        return ranks, rank

    def _check_accelerate(self) -> None:
        if self.num_replicas > 1 and accelerate_internals.shards_around_caller() > 1:
            raise RuntimeError(
                "accelerate is sharding this ChunkShuffleSampler a second time, which would leave "
                "most samples out. Import accelerate before the sampler is made and prepare its "
                "loader with Accelerator.prepare, or pass num_replicas=1, rank=0."
            )

    def _next_position(self) -> _Position:
        if len(self.dataset) != self._groups.edges[-1]:  # type: ignore[arg-type]
            self._groups, self._resumed = group_by_chunk(self.dataset), None
        held = self._groups.chunks_in_budget
        left = sharing.chunks_left(self, self._groups.room, self.num_replicas)
        held = held if held is None or left is None else min(held, left)
        is_tight = self._given_buffer is None and held == 2
        fresh = _Leg(self.num_replicas, self._buffer_in(held), 0, int(is_tight))
        if self._resumed is None or self._resumed.epoch != self.epoch:
            passes = 0 if self._is_steered else self._unsteered_passes
            # Ranks may count differently, so the count must not decide who gets which samples.
            turn = passes if fresh.ranks > 1 else 0
            return _Position(self.epoch + passes - turn, (fresh,), turn)
        if self._resumed.legs[-1].ranks == fresh.ranks:
            return self._resumed
        return _Position(self.epoch, (*self._resumed.legs, fresh), self._resumed.turn)

    def _first_line(self, position: _Position) -> Pieces:
        key = derive_key(self.seed, position.epoch, _CHUNK_ORDER)
        return Pieces.shuffled(np.diff(self._groups.edges), key)

    def _line(self, position: _Position) -> Pieces:
        line = self._first_line(position)
        for number, leg in enumerate(position.legs[:-1]):
            mixes = (
                self._mix_of(position, number, rank, share)
                for rank, share in enumerate(line.shares(leg.ranks, range(leg.ranks)))
            )
            line = Pieces.joined([mix.left_after(leg.consumed) for mix in mixes])
        return line

    def _mix_of(self, position: _Position, leg_number: int, rank: int, share: Pieces) -> Mix:
        key = derive_key(self.seed, position.epoch, _MIXING, leg_number, rank)
        if position.turn:
            key = derive_key(key, position.turn)
            share = share.reordered(derive_key(key, _CHUNK_ORDER))
        return position.legs[leg_number].mix(share, key)

    def _mix(self, position: _Position, line: Pieces) -> Mix:
        (share,) = line.shares(position.legs[-1].ranks, range(self.rank, self.rank + 1))
        return self._mix_of(position, len(position.legs) - 1, self.rank, share)

    def _blocks(self, position: _Position) -> Iterator[np.ndarray]:
        groups, leg, line = self._groups, position.legs[-1], self._line(position)
        mix = self._mix(position, line)
        blocks = mix.positions(leg.consumed)
        length = -(-int(line.count.sum()) // leg.ranks)
        if length > max(mix.size, leg.consumed):
            # The padding repeats a sample of the last chunk, which is still in the cache.
            last = mix.pieces if mix.size else line
            blocks = itertools.chain(blocks, [(last.chunk[-1:], last.first[-1:])])
        if position.turn:
            key = derive_key(self.seed, position.epoch, _PIECE_ORDER, position.turn)
            shuffle = PieceShuffle(self._first_line(position), position.legs[0].ranks, key)
            blocks = ((chunks, shuffle(chunks, positions)) for chunks, positions in blocks)
        sizes = np.diff(groups.edges)
        key = derive_key(self.seed, position.epoch, _SAMPLE_ORDER)
        for chunks, positions in blocks:
            yield groups.samples(chunks, offsets_in_chunks(chunks, positions, sizes, key))


def _check_rank(rank: int, ranks: int) -> None:
    if rank >= ranks:
        raise ValueError(f"rank must be below num_replicas={ranks}, but is {rank}.")


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    return operator.index(value)


def _optional(name: str, value: Any, *, minimum: int) -> int | None:
    if value is None:
        return None
    if _integer(name, value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return operator.index(value)


def _settle_sharding(sampler: Any, splits_batches: bool, has_mesh: bool) -> bool:
    """Decides who shards, and returns True if the sampler does. Both would drop most samples."""
    if not isinstance(sampler, ChunkShuffleSampler):
        return False
    if sampler._num_replicas is None and (splits_batches or has_mesh):
        # Only accelerate knows which processes must see the same batch, so it gets every sample.
        sampler._num_replicas, sampler._rank = 1, 0
    if splits_batches and sampler.num_replicas > 1:
        raise ValueError(
            "With split_batches or dispatch_batches, accelerate divides each batch itself, but "
            f"this ChunkShuffleSampler has num_replicas={sampler.num_replicas}. Leave that unset."
        )
    return sampler.num_replicas > 1
