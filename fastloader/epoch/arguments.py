"""Shows the code below a loader as torch's with fastloader's arguments, and checks those."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch.utils.data import IterableDataset, dataloader

from fastloader.epoch.autotune import AutoWorkers

T_co = TypeVar("T_co", covariant=True)

_WORKER_MODES = ("auto", "process", "thread")


class Options(NamedTuple):
    """Lists fastloader's own arguments. Read them by `options_of`, and never from the loader."""

    reuse_workers: bool | Literal["always"] = True
    worker_mode: Literal["auto", "process", "thread"] = "auto"
    device: torch.device | str | int | None = None
    max_restarts: int = 0
    shortcuts: bool = True
    cache: Any = None


class Loader(dataloader.DataLoader[T_co]):
    """Keeps each argument as an attribute of its name, by which Lightning rebuilds a loader."""

    in_order = True
    reuse_workers: bool | Literal["always"]
    worker_mode: Literal["auto", "process", "thread"]
    device: torch.device | str | int | None
    max_restarts: int
    # A loader that an earlier release pickled has no values of its own for these.
    shortcuts = True
    cache: Any = None

    # Under patch(), a subclass may mean something else by an option's name. That option is here.
    _options_apart: Mapping[str, Any] = {}
    _has_own_checkpoints = False  # Under patch(), `load_state_dict` is the subclass's.
    _newer_arguments: Mapping[str, Any] = {}  # Those given that torch has, and we do not know.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "cache" in names_used_by(cls):  # It is a common name, and came after the others.
            cls._options_apart = {"cache": None, **cls._options_apart}

    @property
    def _is_tuned(self) -> bool:
        is_stream = isinstance(self.dataset, IterableDataset)
        return isinstance(self.num_workers, AutoWorkers) and not is_stream

    @property
    def _is_promised(self) -> bool:
        """Persistent workers are torch's own kind of promise, and keep their state."""
        return options_of(self).reuse_workers == "always" and not self.persistent_workers


def names_used_by(kind: type) -> set[str]:
    """Lists every name that its methods mention, since one too many does little harm."""
    names: set[str] = set()
    for base in set(kind.__mro__) - set(dataloader.DataLoader.__mro__):
        if base.__module__.startswith("fastloader."):
            continue
        names.update(vars(base), vars(base).get("__annotations__", ()))
        members = (it.fget if type(it) is property else it for it in vars(base).values())
        for member in filter(inspect.isfunction, members):
            code = getattr(inspect.unwrap(member), "__code__", member.__code__)
            texts = (it for it in code.co_consts if type(it) is str)
            names.update(code.co_names, code.co_varnames, code.co_cellvars, texts)
    return names


def options_of(loader: Loader[Any]) -> Options:
    apart = loader._options_apart
    return Options._make(
        apart[name] if name in apart else getattr(loader, name, default)
        for name, default in Options._field_defaults.items()
    )


def checked(loader: Loader[Any] | None, name: str, value: Any) -> Any:
    """Returns what to store when that attribute is assigned to, or raises ValueError."""
    if name == "num_workers" and isinstance(value, str):
        if value != "auto":
            raise ValueError(f'num_workers must be a number or "auto", not {value!r}')
        return AutoWorkers.first_guess()
    if name == "worker_mode" and value not in _WORKER_MODES:
        raise ValueError(f"worker_mode must be one of {_WORKER_MODES}, not {value!r}")
    if (
        name == "worker_mode"
        and value == "thread"
        and loader is not None
        and isinstance(loader.dataset, IterableDataset)
    ):
        raise ValueError(
            'worker_mode="thread" needs a map-style dataset: threads share one dataset, and each '
            'worker of an IterableDataset needs its own copy. Use worker_mode="process".'
        )
    if name == "reuse_workers" and isinstance(value, str) and value != "always":
        raise ValueError(f'reuse_workers must be True, False or "always", not {value!r}')
    if name == "max_restarts" and (not hasattr(value, "__index__") or operator.index(value) < 0):
        raise ValueError(f"max_restarts must be a whole number, 0 or more, not {value!r}")
    if name == "cache" and value is not None:
        from fastloader.readers.storage.shelf import cache_for

        cache_for(value)
    if name == "device" and value is not None and not isinstance(value, int):
        try:
            torch.device(value)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device={value!r} is not a torch device: {error}") from None
    return value
