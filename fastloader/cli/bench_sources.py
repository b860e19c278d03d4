"""Finds what `fastloader bench` loads: the user's own dataset, or a file."""

import bisect
import functools
import importlib
import itertools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch.utils.data

import fastloader
from fastloader.readers.datasets.array import Array
from fastloader.readers.formats import array_sources
from fastloader.readers.formats.part import Part
from fastloader.readers.formats.registry import HoldsRecords
from fastloader.readers.storage.names import expand

_FUNCTION = re.compile(r"(?P<module>[\w.]+|[^:]+\.py):(?P<name>[\w.]+)")
_MAX_OPEN_FILES = 256
_KEPT_OF_A_LOADER = (
    *("collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Data(NamedTuple):
    dataset: Any
    options: dict[str, Any] | None = None  # A loader that was given had these.


class Source(NamedTuple):
    """Each call makes the data anew, so that no run gains from another's cache."""

    description: str
    for_torch: Callable[[], Data]
    for_fastloader: Callable[[], Data]


def find_source(target: Any, key: str | None) -> Source:
    if (match := _FUNCTION.fullmatch(str(target))) and not os.path.exists(target):
        if key is not None:
            raise ValueError(f"KEY is for files, and {target!r} names a function.")
        make = functools.partial(_call, target, _import(match["module"], match["name"]))
        return Source("the same dataset under both loaders", make, make)
    try:
        if key is None:
            array_sources.list_keys(*expand(target)[0])
    except OSError as not_arrays:
        return _records_or_files(target, not_arrays)
    array = fastloader.open(target, key)
    if not array.ndim or array.dtype.kind not in "biufc":
        raise ValueError(
            f"{array.dtype} {array.shape} cannot be batched: it needs rows of numbers."
        )
    return Source(
        f"rows of {array.dtype} {array.shape}: the format's library, against ArrayDataset",
        lambda: Data(LibraryRows(fastloader.open(target, key))),
        lambda: Data(fastloader.ArrayDataset(fastloader.open(target, key))),
    )


def _records_or_files(target: Any, not_arrays: OSError) -> Source:
    first = target if isinstance(target, str) else target[0]
    for kind in (fastloader.RecordDataset, fastloader.FileDataset):
        if kind is fastloader.FileDataset and not os.path.isdir(first):
            break
        try:
            kind(target)
        except (OSError, ValueError):
            if isinstance(not_arrays, HoldsRecords):
                raise
            continue

        def make(kind: Any = kind) -> Data:
            return Data(kind(target))

        return Source(f"{kind.__name__} under both loaders", make, make)
    raise not_arrays


def _import(module: str, name: str) -> Any:
    folder = os.getcwd()
    if module.endswith(".py"):
        os.stat(module)
        folder, module = os.path.split(os.path.abspath(module).removesuffix(".py"))
    sys.path.insert(0, folder)
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _call(target: str, function: Any) -> Data:
    made = function() if callable(function) else function
    if isinstance(made, torch.utils.data.DataLoader):
        options = {name: getattr(made, name) for name in _KEPT_OF_A_LOADER}
        if isinstance(made.dataset, torch.utils.data.IterableDataset):
            options.update(batch_size=made.batch_size, drop_last=made.drop_last)
        elif made.batch_sampler is None:
            options.update(batch_size=None, sampler=made.sampler)
        else:
            options.update(batch_sampler=made.batch_sampler)
        return Data(made.dataset, options)
    if not hasattr(made, "__getitem__") and not isinstance(made, torch.utils.data.IterableDataset):
        raise ValueError(f"{target} must return a dataset or a DataLoader, not {made!r:.80}.")
    return Data(made)


class LibraryRows(torch.utils.data.Dataset[Any]):
    """Reads rows as a hand-written dataset would, with h5py, zarr or NumPy."""

    def __init__(self, array: Array) -> None:
        self._parts, self._dtype = array._parts, array.dtype
        self._ends = list(itertools.accumulate(part.shape[0] for part in self._parts))
        self._opened: dict[tuple[int, int], Any] = {}

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> tuple[np.ndarray]:
        number = bisect.bisect_right(self._ends, index)
        part, key = self._parts[number], (os.getpid(), number)
        if key not in self._opened:
            if len(self._opened) >= _MAX_OPEN_FILES:
                del self._opened[next(iter(self._opened))]
            self._opened[key] = _open_with_library(part)
        row = index - self._ends[number] + part.shape[0]
        return (np.array(self._opened[key][row], self._dtype),)


def _open_with_library(part: Any) -> Any:
    is_local = part.store is not None and part.store.is_local
    if part.format == "npy" and is_local:
        return np.load(part.file, mmap_mode="r")
    if part.format in ("npy", "npz"):  # NumPy can only read these whole.
        with part.store.open(part.file) as file:
            loaded = np.load(file)
            return loaded if part.format == "npy" else loaded[part.key]
    if part.format == "HDF5" and is_local and not part.obstacle:
        import h5py

        part._load_plugins()
        return h5py.File(part.file, "r")[part.key]
    return _PartRows(part)


class _PartRows:
    def __init__(self, part: Part) -> None:
        self._part = part

    def __getitem__(self, row: int) -> np.ndarray:
        rest = (slice(0, extent) for extent in self._part.shape[1:])
        return self._part.read_box((slice(row, row + 1), *rest))[0]
