"""What workers are told at the start of a pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from fastloader.pool.stream_states import Saved
from fastloader.reuse.snapshot import Identity

# Makes a whole batch from its indices, or returns None to leave it to the dataset and collate_fn.
BatchMaker = Callable[[Any], Any]


class Shortcuts(Protocol):
    """Forked workers are kept only while these stay equal."""

    def patches(self, tell: Callable[[Any], None]) -> AbstractContextManager[Any]:
        """For the length of a pass, in a worker process. What it tells reaches the loader."""

    def batch_maker(
        self, job: "Job", tell: Callable[[Any], None], allocate: Callable[..., Any] | None
    ) -> BatchMaker | None:
        """`allocate(shape, dtype)` gives a tensor in the ring, if the batch is bound for it."""

    def stand_in(self, job: "Job", tell: Callable[[Any], None]) -> Any:
        """Without workers: what to take the samples from. It may be the dataset itself."""


@dataclass
class Job:
    """What to load. Its parts travel together, so references between them survive."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    batched: bool
    drop_last: bool
    iterable: bool
    shortcuts: Shortcuts | None = None
    make_batch: BatchMaker | None = None  # From the shortcuts, once they are applied.
    # The job as it was pickled earlier, if its pass had to wait for a pool.
    shipments: Any = None

    def parts(self) -> tuple[Any, Any, Any]:
        return self.dataset, self.collate_fn, self.worker_init_fn

    def named_parts(self) -> dict[str, Any]:
        return dict(zip(("dataset", "collate_fn", "worker_init_fn"), self.parts(), strict=True))

    def flags(self) -> tuple[bool, bool, bool]:
        return self.batched, self.drop_last, self.iterable


class Likeness:
    """Equal for jobs that are made of the same objects, which it does not keep alive."""

    def __init__(self, job: Job) -> None:
        self._key = [*map(Identity, job.parts())], job.flags(), job.shortcuts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Likeness) and self._key == other._key

    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True)
class StreamPosition:
    """How far one worker's copy of an iterable dataset has got."""

    batches: int = 0
    ended: bool = False
    saved: Saved | None = None  # If the dataset or its iterator has a state_dict.


@dataclass
class PassPlan:
    num_workers: int
    base_seed: int
    pass_seed: int
    is_stream: bool
    seeds_by_batch: bool = False
    streams: dict[int, StreamPosition] = field(default_factory=dict)  # Where to resume.
    # How many workers can run at once, if they are to take turns over the first batches.
    cpus: int | None = None
    watches_for_repetition: bool = field(default=False, compare=False)
    is_persistent: bool = False
    task_cpu_s: float = field(default=0.0, compare=False)  # As the workers before these found it.


def derive_seed(seed: int, salt: int) -> int:
    """Another seed in [0, 2**63), unrelated to those of other salts (SplitMix64's mixer)."""
    mixed = (seed + (salt + 1) * 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return (mixed ^ mixed >> 31) >> 1
