"""Shows the code below a loader as torch's with fastloader's arguments, and checks those."""

import operator
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import IterableDataset, dataloader

from fastloader.epoch.autotune import AutoWorkers

T_co = TypeVar("T_co", covariant=True)

_WORKER_MODES = ("auto", "process", "thread")


class Loader(dataloader.DataLoader[T_co]):
    """Keeps each argument as an attribute of its name, by which Lightning rebuilds a loader."""

    reuse_workers: bool | Literal["always"]
    worker_mode: Literal["auto", "process", "thread"]
    device: torch.device | str | int | None
    max_restarts: int
    shortcuts = True  # A loader that the first release pickled has no value of its own.

    @property
    def _is_tuned(self) -> bool:
        is_stream = isinstance(self.dataset, IterableDataset)
        return isinstance(self.num_workers, AutoWorkers) and not is_stream

    @property
    def _is_promised(self) -> bool:
        """Persistent workers are torch's own kind of promise, and keep their state."""
        return self.reuse_workers == "always" and not self.persistent_workers


def checked(loader: Loader[Any], name: str, value: Any) -> Any:
    """Returns what to store when that attribute is assigned to, or raises ValueError."""
    if name == "num_workers" and isinstance(value, str):
        if value != "auto":
            raise ValueError(f'num_workers must be a number or "auto", not {value!r}')
        return AutoWorkers.first_guess()
    if name == "worker_mode" and value not in _WORKER_MODES:
        raise ValueError(f"worker_mode must be one of {_WORKER_MODES}, not {value!r}")
    if name == "worker_mode" and value == "thread" and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            'worker_mode="thread" needs a map-style dataset: threads share one dataset, and each '
            'worker of an IterableDataset needs its own copy. Use worker_mode="process".'
        )
    if name == "reuse_workers" and isinstance(value, str) and value != "always":
        raise ValueError(f'reuse_workers must be True, False or "always", not {value!r}')
    if name == "max_restarts" and (not hasattr(value, "__index__") or operator.index(value) < 0):
        raise ValueError(f"max_restarts must be a whole number, 0 or more, not {value!r}")
    if name == "device" and value is not None and not isinstance(value, int):
        try:
            torch.device(value)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device={value!r} is not a torch device: {error}") from None
    return value
