"""What workers are told at the start of a pass."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Job:
    """What to load. Its parts travel together, so references between them survive."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    batched: bool
    drop_last: bool
    iterable: bool
    # Entered by each worker process for the pass. Forked workers are kept only while it is equal.
    context: AbstractContextManager[Any] | None = None
    # The job as it was pickled earlier, if its pass had to wait for a pool.
    shipment: Any = None


@dataclass(frozen=True)
class StreamPosition:
    """How far one worker's copy of an iterable dataset has got."""

    batches: int = 0
    ended: bool = False
    state: bytes | None = None  # Pickled, if the dataset or its iterator has a state_dict.


@dataclass
class PassPlan:
    num_workers: int
    base_seed: int
    pass_seed: int
    is_stream: bool
    seeds_by_batch: bool = False
    streams: dict[int, StreamPosition] = field(default_factory=dict)  # Where to resume.


def derive_seed(seed: int, salt: int) -> int:
    """Another seed in [0, 2**63), unrelated to those of other salts (SplitMix64's mixer)."""
    mixed = (seed + (salt + 1) * 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return (mixed ^ mixed >> 31) >> 1
