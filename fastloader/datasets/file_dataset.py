"""A dataset with one .npy file for each sample."""

from __future__ import annotations

import errno
import operator
import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from fastloader import _core
from fastloader.datasets.operations import PYTHON_TRANSFORM, is_operation, make_chain
from fastloader.formats.part import is_number, native_order
from fastloader.indices import as_indices, in_range
from fastloader.readers import Form, NativeDataset, NativePlan
from fastloader.storage.counters import SharedCounters
from fastloader.storage.names import expand, is_litter, is_location, natural_key
from fastloader.storage.stores import Store

_PROBED_FILES = 8


class FileDataset(NativeDataset):
    """Sample i is the array in the i-th .npy file.

    Args:
        paths: A list of paths, a glob, or a folder. The last two are taken in natural order.
        transform: Called with each array. A `Convert` is applied in C++, and keeps the native lane.
    """

    _OWN_STATE = ("_native", "_counters", "_stores", "paths")

    def __init__(self, paths: Any, *, transform: Any = None) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, but got {transform!r}.")
        files = expand(paths)
        kind = files[0][0].kind(files[0][1]) if is_location(paths) and len(files) == 1 else "file"
        if kind is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), files[0][1])
        if kind == "folder":
            store, folder = files[0]
            names = (
                n for n in store.children(folder) if n.lower().endswith(".npy") and not is_litter(n)
            )
            files = [(store, f"{folder}/{name}") for name in sorted(names, key=natural_key)]
            if not files:
                raise FileNotFoundError(f"There is no .npy file in {folder!r}.")
        if not files:
            raise ValueError("The list of paths is empty. Did a glob match nothing?")
        self.paths = tuple(name for _, name in files)
        self.transform = transform
        stores = tuple(store for store, _ in files)
        self._stores = stores[:1] if all(store is stores[0] for store in stores) else stores
        self._counters = SharedCounters()
        # What it was made for, and the plan or why there is none.
        self._native: tuple[Any, Any, NativePlan | str] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self._read(np.array([in_range(operator.index(index), len(self.paths))]))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not FileDataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(as_indices(indices, len(self.paths)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.paths):,} files, from {self.paths[0]!r}>"

    def _read(self, indices: np.ndarray) -> list[Any]:
        plan = self._gathering()
        transform = self.transform
        if isinstance(plan, NativePlan):
            dtype, shape = cast(Form, plan.fields[0])
            batch = np.empty((len(indices), *shape), dtype)
            try:
                plan.source.read(indices, [batch])  # type: ignore[attr-defined]
            except (ConnectionError, TimeoutError):
                raise
            except OSError:
                pass  # A file is unlike the others, or cannot be read. Find out which below.
            else:
                samples = [batch[position, ...] for position in range(len(batch))]
                is_done = transform is None or is_operation(transform)
                return samples if is_done else list(map(transform, samples))
        samples = [self._load(index) for index in indices.tolist()]
        return samples if transform is None else list(map(transform, samples))

    def _store(self, index: int) -> Store:
        return self._stores[index % len(self._stores)]

    def _open(self, index: int) -> Any:
        store, path = self._store(index), self.paths[index]
        if store.is_local and store.kind(path) == "folder":
            raise IsADirectoryError(f"Cannot read {path!r}: it is a folder, not a .npy file.")
        return store.open(path)

    def _load(self, index: int) -> np.ndarray:
        from fastloader.formats import detect, npy

        path = self.paths[index]
        with self._open(index) as file:
            if file.read(len(npy.MAGIC)) != npy.MAGIC:
                found = detect.file_format(self._store(index), path)
                raise OSError(f"Cannot read {path!r}: it is {found}, but FileDataset takes .npy.")
            size_bytes = file.seek(0, os.SEEK_END)
            file.seek(0)
            header = npy.read_header(file, repr(path))
            npy.check_size(header, size_bytes, repr(path))
            values = npy.read_values(file, header, repr(path))
        self._counters.core.add_uncached(size_bytes, values.nbytes)
        return np.asarray(values, native_order(values.dtype), order="C")

    def _common_header(self) -> Any:
        """The header of a few files from all over the list, or in words why they have none."""
        from fastloader.formats import npy

        if len(self._stores) > 1:
            return "its files are in several kinds of storage"
        headers = []
        for index in sorted(
            {i * (len(self.paths) - 1) // (_PROBED_FILES - 1) for i in range(_PROBED_FILES)}
        ):
            try:
                with self._open(index) as file:
                    headers.append(npy.read_header(file, repr(self.paths[index])))
                    npy.check_size(headers[-1], file.seek(0, os.SEEK_END), repr(self.paths[index]))
            except (OSError, ValueError) as error:
                return str(error)
        first = headers[0]
        if any(header.raw != first.raw for header in headers):
            return "its files differ in shape or dtype"
        if not is_number(first.dtype):
            return f"its elements ({first.dtype}) are not numbers"
        return "its files are in Fortran order" if first.is_fortran else first

    def _gathering(self, probe: bool = False) -> NativePlan | str:
        """Reads the files and applies a Convert, but leaves any other transform to the caller."""
        convert = self.transform if is_operation(self.transform) else None
        made = self._native
        # A list that has been put in the tuple's place may be changed in place.
        paths = self.paths if type(self.paths) is tuple else tuple(self.paths)
        is_current = made is not None and made[0][0] is convert
        is_current = (
            is_current and made is not None and (made[0][1] is paths or made[0][1] == paths)
        )
        if made is not None and is_current and not probe:
            return made[2]
        header = self._common_header()
        if made is not None and is_current and made[1] == header:
            return made[2]
        plan = header
        if not isinstance(header, str):
            chain, form = make_chain(convert, Form(header.dtype, header.shape))
            names = [os.fsencode(path) for path in self.paths]
            storage = self._stores[0].core
            source = _core.FileSource(storage, names, header.raw, chain, self._counters.core)
            plan = NativePlan(source, [form], len(names), None)
        self._native = (convert, paths), header, plan
        return plan

    def _plan(self) -> NativePlan | str:
        if self.transform is not None and not is_operation(self.transform):
            return PYTHON_TRANSFORM
        return self._gathering(probe=True)

    def _begin_pass(self) -> None:
        for store in set(self._stores):
            store.refresh()

    def _totals(self) -> dict[str, int]:
        return self._counters.totals()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_native": None}

    def _reuse_state(self) -> tuple[object, list[object]]:
        signature, others = super()._reuse_state()
        return (self.paths, signature), others  # The paths are compared whole, not walked.
