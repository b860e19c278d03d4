"""Sees through torch's `Subset` and `ConcatDataset`, to the datasets that have the samples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from fastloader import _core
from fastloader.compat.checks import patched_method
from fastloader.contract.indices import in_range

_MAX_DEPTH = 64


class Share(NamedTuple):
    """Lists the samples of a batch that one unwrapped dataset has."""

    dataset: Any
    rows: np.ndarray  # These are their indices in it.
    places: np.ndarray | None  # These are their places in the batch, or None for all of it.


class Nest(NamedTuple):
    """Holds a dataset and those that it wraps, as they were at `unwrap`."""

    dataset: Any
    members: tuple["Nest", ...] = ()  # None for a dataset that is no wrapper.
    chosen: Any = None  # A Subset's indices.
    firsts: np.ndarray | None = None  # Where each member of a ConcatDataset starts, and the end.

    def all(self) -> Iterator["Nest"]:
        yield self
        for member in self.members:
            yield from member.all()

    def leaves(self) -> list[Any]:
        return [nest.dataset for nest in self.all() if not nest.members]

    def split(self, rows: np.ndarray, places: np.ndarray | None = None) -> Iterator[Share]:
        """Raises TypeError or LookupError for indices that are best left to torch."""
        if not self.members:
            yield Share(self.dataset, rows, places)
        elif self.firsts is None:
            yield from self.members[0].split(_picked(self.chosen, rows), places)
        else:
            rows = in_range(rows, int(self.firsts[-1]))
            numbers = np.searchsorted(self.firsts, rows, "right") - 1
            for number in dict.fromkeys(numbers.tolist()):  # They come in the order of first need.
                at = np.flatnonzero(numbers == number)
                inner = at if places is None else places[at]
                yield from self.members[number].split(rows[at] - self.firsts[number], inner)

    def override(self) -> str | None:
        """Says why `split` may not tell where the samples really come from, if so."""
        wrappers = (nest for nest in self.all() if nest.members)
        found = (
            override(w.dataset, Subset if w.firsts is None else ConcatDataset) for w in wrappers
        )
        return next(filter(None, found), None)


def unwrap(dataset: Any, depth: int = 0) -> Nest:
    # A subclass need not have called its base's constructor.
    held = (
        vars(dataset) if isinstance(dataset, Subset | ConcatDataset) and depth < _MAX_DEPTH else {}
    )
    if isinstance(dataset, Subset) and "dataset" in held and "indices" in held:
        return Nest(dataset, (unwrap(dataset.dataset, depth + 1),), chosen=dataset.indices)
    if isinstance(dataset, ConcatDataset) and "datasets" in held and "cumulative_sizes" in held:
        members = tuple(unwrap(member, depth + 1) for member in dataset.datasets)
        return Nest(dataset, members, firsts=np.array([0, *dataset.cumulative_sizes]))
    return Nest(dataset)


def inside_subsets(dataset: Any) -> tuple[Any, list[Any]]:
    """Gives what is inside any `Subset`s that work as torch's do, and those, outermost first."""
    subsets: list[Any] = []
    while (
        isinstance(dataset, Subset) and "indices" in vars(dataset) and not override(dataset, Subset)
    ):
        subsets.append(dataset)
        dataset = dataset.dataset
    return dataset, subsets


def override(dataset: object, base: type) -> str | None:
    """Says how a dataset's samples may differ from those of its class `base`, if they may."""
    for name in ("__getitem__", "__getitems__"):
        is_inherited = getattr(type(dataset), name, None) is getattr(base, name, None)
        if not is_inherited or name in vars(dataset):
            return f"{type(dataset).__name__} overrides {name}"
    return patched_method(base, "__getitem__", "__getitems__")


def as_rows(indices: Any) -> np.ndarray:
    """Gives indices as int64. Raises TypeError for any that a dataset might not take as ints."""
    if type(indices) is list and (packed := _core.as_int64(indices)) is not None:
        return np.frombuffer(packed, np.int64)
    if _is_index_tensor(indices):
        indices = np.from_dlpack(indices)  # After numpy(), a tensor cannot be resized.
    elif type(indices) in (list, tuple, range) and all(map(_is_integer, indices)):
        indices = np.array([int(index) for index in indices])
    if type(indices) is not np.ndarray or indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise TypeError("its indices are not plain integers")
    if indices.size and int(indices.max()) >> 63 > 0:
        raise IndexError("an index is out of range")
    return indices.astype(np.int64)


def _is_index_tensor(value: Any) -> bool:
    """It is False for uint8, which torch takes for a mask."""
    is_tensor = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    return is_tensor and value.dtype in (torch.int32, torch.int64)


def _is_integer(index: Any) -> bool:
    is_number = type(index) is int or isinstance(index, np.integer)
    return is_number or (_is_index_tensor(index) and index.ndim == 0)


def _picked(chosen: Any, rows: np.ndarray) -> np.ndarray:
    values = np.from_dlpack(chosen) if _is_index_tensor(chosen) else chosen
    if type(values) is np.ndarray:
        return as_rows(values[rows])
    return as_rows(list(map(chosen.__getitem__, rows.tolist())))
