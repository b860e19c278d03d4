"""Defines a dataset with one .npy file for each sample."""

import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fastloader import _core
from fastloader.contract.declined import Declined
from fastloader.contract.indices import as_indices, in_range
from fastloader.contract.reader import NativeDataset
from fastloader.contract.source import Form, NativeSource
from fastloader.readers.datasets.operations import PYTHON_TRANSFORM, is_operation, make_chain
from fastloader.readers.formats import npy, registry
from fastloader.readers.formats.part import is_number, native_order
from fastloader.readers.storage.counters import SharedCounters
from fastloader.readers.storage.names import expand, is_litter, is_location, natural_key
from fastloader.readers.storage.stores import Store, not_found

_PROBED_FILES = 8


class _NativeReading(NamedTuple):
    convert: Any
    paths: tuple[str, ...]
    header: Any = None
    source: NativeSource | None = None
    obstacle: str = ""  # It says why there is no source.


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
            raise not_found(files[0][1])
        if kind == "folder":
            store, folder = files[0]
            names = [n for n in store.children(folder) if n.lower().endswith(".npy")]
            names = [name for name in names if not is_litter(name)]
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
        self._native: _NativeReading | None = None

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
        transform = self.transform
        if source := self._update_native().source:
            dtype, shape = cast(Form, source.fields[0])
            batch = np.empty((len(indices), *shape), dtype)
            try:
                source.core.read(indices, [batch])  # type: ignore[attr-defined]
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
        path = self.paths[index]
        with self._open(index) as file:
            if not registry.NPY.begins(file.read(8)):
                other = registry.of_file(self._store(index), path)
                refusal = other.refusal(path) if other else f"{path!r} is of no known format."
                raise OSError(f"{refusal} FileDataset takes .npy.")
            size_bytes = file.seek(0, os.SEEK_END)
            file.seek(0)
            header = npy.read_header(file, repr(path))
            npy.check_size(header, size_bytes, repr(path))
            values = npy.read_values(file, header, repr(path))
        self._counters.core.add_uncached(size_bytes, values.nbytes)
        return np.asarray(values, native_order(values.dtype), order="C")

    def _common_header(self) -> Any:
        """Gives the header that a few files from all over the list share, or raises Declined."""
        if len(self._stores) > 1:
            raise Declined("its files are in several kinds of storage")
        headers = []
        last = len(self.paths) - 1
        for index in sorted({i * last // (_PROBED_FILES - 1) for i in range(_PROBED_FILES)}):
            try:
                with self._open(index) as file:
                    headers.append(npy.read_header(file, repr(self.paths[index])))
                    npy.check_size(headers[-1], file.seek(0, os.SEEK_END), repr(self.paths[index]))
            except (OSError, ValueError) as error:
                raise Declined(str(error)) from None
        first = headers[0]
        if any(header.raw != first.raw for header in headers):
            raise Declined("its files differ in shape or dtype")
        if not is_number(first.dtype):
            raise Declined(f"its elements ({first.dtype}) are not numbers")
        if first.is_fortran:
            raise Declined("its files are in Fortran order")
        return first

    def _update_native(self, probe: bool = False) -> _NativeReading:
        """It looks at the files again only if asked to `probe`, or if the settings have changed."""
        convert = self.transform if is_operation(self.transform) else None
        paths = tuple(self.paths)  # A list in the tuple's place may be changed in place.
        made = self._native
        is_same = made and made.convert is convert and (made.paths is paths or made.paths == paths)
        if made is None or not is_same:
            made = _NativeReading(convert, paths)
        elif not probe:
            return made
        try:
            if (header := self._common_header()) != made.header:
                chain, form = make_chain(convert, Form(header.dtype, header.shape))
                names, storage = [*map(os.fsencode, paths)], self._stores[0].core
                core = _core.FileSource(storage, names, header.raw, chain, self._counters.core)
                source = NativeSource(core, [form], len(names), None)
                made = _NativeReading(convert, paths, header, source)
        except Declined as why:
            made = _NativeReading(convert, paths, obstacle=str(why))
        self._native = made
        return made

    def _native_source(self) -> NativeSource:
        if self.transform is not None and not is_operation(self.transform):
            raise Declined(PYTHON_TRANSFORM)
        if (made := self._update_native(probe=True)).source is None:
            raise Declined(made.obstacle)
        return made.source

    def _begin_pass(self) -> None:
        for store in set(self._stores):
            store.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_native": None}

    def _reuse_state(self) -> tuple[object, list[object]]:
        signature, others = super()._reuse_state()
        return (self.paths, signature), others  # The paths are compared whole, not walked.
