"""What workers are told at the start of a pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from fastloader.contract.source import NativeSource
from fastloader.resume.streams import StreamPosition
from fastloader.reuse.snapshot import Identity

Tell = Callable[[Any], None]  # Sends the loader a note, from wherever its batches are made.
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]  # In a worker it uses the ring.


class KeyedStream(NamedTuple):
    """A stream with its last work left undone: each key stands for a sample, as an index does."""

    keys: Iterator[Any]
    samples: Callable[[list[Any]], list[Any]]


class Steps(NamedTuple):
    """Faster ways to do parts of a batch's work. Each may return NotImplemented for any batch."""

    begin: Callable[[], None] | None = None  # A persistent worker has the same steps in each pass.
    batch: Callable[[Any], Any] | None = None  # It makes the whole batch from its indices.
    # It gives the samples for `(indices, as_torch)`. `as_torch()` fetches them in the usual way,
    # and `as_torch(load)` with `load(index)` in place of the dataset's own methods.
    fetch: Callable[[Any, Callable[..., Any]], Any] | None = None
    # It gives the samples for `(indices, as_torch, load=None)`, in the place of `as_torch(load)`.
    keep: Callable[..., Any] | None = None
    unkept: Callable[[Any], Any] | None = None  # It gives those of some indices that `keep` lacks.
    collate: Callable[[Any], Any] | None = None  # It takes the place of `collate_fn`.
    # It gives a KeyedStream in place of `iter(dataset)`. `batch` is then given its keys, and is
    # otherwise not used for a stream. `fetch` never is.
    stream: Callable[[], Any] | None = None
    # It gives the result of `load()` for `(indices, load, upcoming, unkept)`, and is left out while
    # batches are quick. `upcoming()` gives the indices of the worker's next batch, once sent.
    around: Callable[..., Any] | None = None


class Shortcuts(Protocol):
    """Forked workers are kept only while these stay equal."""

    def patches(self, tell: Tell) -> AbstractContextManager[Any]:
        """A worker process enters this for the length of a pass."""

    def steps(self, job: "Job", tell: Tell, allocate: Allocate) -> Steps: ...


@dataclass
class Job:
    """What to load. Its parts travel together, so references between them survive."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    batched: bool
    drop_last: bool
    iterable: bool
    source: NativeSource | None = None  # With one, the job runs on the native lane.
    shortcuts: Shortcuts | None = None
    steps: Steps = Steps()  # The shortcuts give these, where the batches are made.  # noqa: RUF009
    # The job as it was pickled earlier, if its pass had to wait for a pool.
    shipments: Any = None

    def parts(self) -> tuple[Any, Any, Any]:
        return self.dataset, self.collate_fn, self.worker_init_fn

    def named_parts(self) -> dict[str, Any]:
        return dict(zip(("dataset", "collate_fn", "worker_init_fn"), self.parts(), strict=True))

    def flags(self) -> tuple[bool, bool, bool]:
        return self.batched, self.drop_last, self.iterable


class JobIdentity:
    """It is equal for jobs that are made of the same objects, which it does not keep alive."""

    def __init__(self, job: Job) -> None:
        self._key = [*map(Identity, job.parts())], job.flags(), job.shortcuts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobIdentity) and self._key == other._key

    __hash__ = None  # type: ignore[assignment]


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
    fetcher: Any = None  # A class that Python workers use in place of the usual fetchers.
    task_cpu_s: float = field(default=0.0, compare=False)  # As the workers before these found it.
