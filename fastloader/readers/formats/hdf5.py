"""Reads HDF5, NetCDF-4 and MATLAB 7.3. h5py reads the metadata, and whatever is not native."""

from __future__ import annotations

import math
import os
import posixpath
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import IO, Any

import h5py
import numpy as np

from fastloader import _core
from fastloader.contract.pass_hooks import at_pass_end
from fastloader.readers.formats import codecs, hdf5_file, key_globs, meaning, netcdf, packing
from fastloader.readers.formats.hdf5_file import check_sources, explained, find_dataset, opened_file
from fastloader.readers.formats.hdf5_index import ChunkIndex, chunk_index
from fastloader.readers.formats.hdf5_layout import storage_of
from fastloader.readers.formats.part import (
    Box,
    Part,
    choose_key,
    cut,
    import_extra,
    one_chunk_table,
)
from fastloader.readers.storage.shared_memory import descriptor_allowance
from fastloader.readers.storage.stores import Locate, Store

_SHORTER = "it is shorter than its unlimited dimension"


def _read(dataset: Any, box: Box, label: str) -> np.ndarray:
    try:
        values = dataset[box[: dataset.ndim]]
    except hdf5_file.LIBRARY_ERRORS as error:
        where = ""
        if dataset.id.valid and dataset.chunks:
            pairs = zip(box, dataset.chunks, strict=False)
            where = f"chunk {tuple(part.start // step for part, step in pairs)} of "
        raise OSError(f"Cannot read {where}{label}: {error}") from error
    if isinstance(values, np.ndarray | np.generic):
        return cut(np.asarray(values), (slice(None),) * dataset.ndim + box[dataset.ndim :])
    return np.array(values, dataset.dtype)


def _meaning_of(dataset: Any, of_group: bool) -> meaning.Meaning:
    path, found = dataset.name or "", meaning.Meaning()
    if not of_group:
        facts = meaning.facts_in(dataset.attrs)
        if categories := h5py.check_enum_dtype(dataset.dtype):
            facts["categories"] = categories
        elif isinstance(older := dataset.attrs.get("categories"), h5py.Reference):
            facts["categories"] = meaning.plain(dataset.file[older][...])
        found = meaning.Meaning(facts, netcdf.axes_of(dataset))
        found = meaning.with_coordinates(
            found, path, dataset.attrs, dataset.file.get, lambda it: netcdf.axes_of(it)[0].name
        )
    return meaning.with_labels(
        found, posixpath.dirname(path) if of_group else path, dataset.file.get
    )


class _DatasetPart(Part):
    format = "HDF5"
    # These spare most datasets a second opening. Old pickles lack them.
    _has_attributes = True
    _cf_attributes: dict[str, Any] | None = None

    def _describe(self, dataset: Any) -> None:
        if dataset.shape is None:
            raise ValueError(f"{self.label} has a null dataspace: it holds no array.")
        self.shape, self.dtype = dataset.shape + dataset.dtype.shape, dataset.dtype.base
        self.chunks = dataset.chunks and dataset.chunks + dataset.dtype.shape
        self.storage = storage_of(dataset)
        self.codecs = tuple(self.storage.filter_names)
        self.obstacle = self.storage.obstacle
        self._has_attributes = h5py.h5a.get_num_attrs(dataset.id) > 0
        names = (*packing.ATTRIBUTES, "dtype") if self._has_attributes else ()
        self._cf_attributes = netcdf.values_of(
            dataset, [name for name in names if h5py.h5a.exists(dataset.id, name.encode())]
        )

    def _opened(self) -> AbstractContextManager[Any]:
        """Gives its h5py dataset."""
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        with self._opened() as dataset:
            return netcdf.attributes_of(dataset)

    def group_attributes(self) -> dict[str, Any]:
        with self._opened() as dataset:
            return netcdf.attributes_of(dataset.parent)

    def meaning(self, of_group: bool = False) -> meaning.Meaning:
        with self._opened() as dataset:
            return _meaning_of(dataset, of_group)

    def cf_attributes(self) -> dict[str, Any]:
        return self.attributes() if self._cf_attributes is None else self._cf_attributes

    def _load_plugins(self) -> None:
        for number, name in zip(self.storage.filter_ids, self.codecs, strict=True):
            if h5py.h5z.filter_avail(number):
                continue
            import_extra("hdf5plugin", f"Reading {self.label}, with the filter {name},")
            if not h5py.h5z.filter_avail(number):
                raise OSError(
                    f"Cannot read {self.label}: HDF5 has no plugin for the filter {name}."
                )


class Hdf5Part(_DatasetPart):
    store: Store
    _is_variable = True  # If true it is read as NetCDF would, and not as h5py.

    def __init__(
        self, dataset: Any, store: Store, name: str, version: int, by_path: bool, is_variable: bool
    ) -> None:
        self.store, self.file, self.version = store, name, version
        self._is_variable = is_variable
        self.key: str = dataset.name
        self.label = f"{self.key!r} in {name!r}"
        self._handle: tuple[int, Any] | None = None
        self.index: ChunkIndex | None = None
        self.values: np.ndarray | None = None
        self._describe(dataset)
        self.is_decoded = bool(self.codecs)
        if is_variable and (shape := netcdf.variable_shape(dataset)) != dataset.shape:
            self.shape = shape + dataset.dtype.shape
            self.obstacle = _SHORTER
        if by_path and not self.obstacle:
            self.obstacle = "its file is open for writing"
        if by_path or self.obstacle == _SHORTER:
            self.storage.native_fields = frozenset()
        self._by_path = store.is_local and (by_path or self.storage.uses_other_files)
        if self.obstacle:
            has_fixed_size = not self.dtype.hasobject and self.dtype.itemsize > 0
            self.is_direct = by_path or not (self.is_decoded and has_fixed_size)
        if self.obstacle and not self.storage.native_fields:
            return
        if self.storage.is_compact:
            self.values = np.asarray(dataset[()], self.dtype)
        elif not self.chunks:
            size_bytes = dataset.id.get_storage_size()
            # Without storage, the offset is not always None.
            self._table = one_chunk_table(dataset.id.get_offset() if size_bytes else 0, size_bytes)

    @classmethod
    def from_file(cls, store: Store, name: str, key: str | None) -> Part:
        return open_part(store, name, key)

    @classmethod
    def keys_in(cls, store: Store, name: str) -> list[str]:
        with explained(repr(name)), opened_file(store, name, by_path=False) as (opened, _):
            return hdf5_file.keys_in(opened)

    @classmethod
    def keys_like(cls, store: Store, name: str, pattern: str) -> list[str]:
        with ExitStack() as stack:
            with explained(repr(name)):
                opened, _ = stack.enter_context(opened_file(store, name, by_path=store.is_local))
            return key_globs.matching_keys(pattern, key_globs.children_in_group(opened), repr(name))

    @property
    def obstacle(self) -> str | None:
        if self.index is not None and self.index.has_failed:  # A helper may fail at any time.
            return "HDF5 could not list its chunks"
        return vars(self)["obstacle"]

    @obstacle.setter
    def obstacle(self, why: str | None) -> None:
        vars(self)["obstacle"] = why

    def for_field(self, name: str) -> Hdf5Part:
        is_native = name in self.storage.native_fields
        return self.replace(obstacle=None, is_direct=False) if is_native else self

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with explained(self.label), opened_file(self.store, self.file, self._by_path) as (file, _):
            yield file[self.key]

    def meaning(self, of_group: bool = False) -> meaning.Meaning:
        says_more = self._has_attributes or self.dtype.metadata or meaning.may_have_labels(self.key)
        return super().meaning(of_group) if says_more or of_group else meaning.Meaning()

    def build_index(self, dataset: Any, file: IO[bytes]) -> None:
        if self.chunks and not self.obstacle:
            self.index = chunk_index(dataset, file, self.version, math.prod(self.grid))

    def prepare(self) -> None:
        if self.obstacle:
            self._load_plugins()
        elif self.chunks and (self.index is None or self.index.is_abandoned):
            with explained(self.label), opened_file(self.store, self.file, False) as (opened, file):
                now = self.store.version(self.file)
                if file is not None and _core.have_same_stamps(now, self.version):
                    self.build_index(opened[self.key], file)

    @property
    def is_indexed(self) -> bool:
        return not self.chunks or (self.index is not None and self.index.is_ready)

    def chunk_map(self, storage: _core.Storage | None = None) -> _core.ChunkMap:
        if self.values is not None:
            layout = self.layout(strides=self.values.strides or (0,))
            return _core.memory_map(layout, self.values.ctypes.data, self.values)
        self.prepare()
        if self.obstacle or (self.chunks and self.index is None):
            return _core.library_map(self.layout(), self.read_chunk, _core.Counters.private())
        codecs.load_libraries()
        layout = self.layout(self.storage.stages, fill=self.storage.fill)
        table = self.index.table if self.index else self._table[: 4 if all(self.shape) else 2]
        file = os.fsencode(self.file)
        return _core.table_map(
            layout, storage or self.store.core, file, self.version, table, self.read_chunk
        )

    def read_box(self, box: Box) -> np.ndarray:
        try:
            return self._read_box(box, avoids_lock=False)
        except OSError as error:
            if "locking" not in str(error):
                raise
        self.close()  # The user has one of its sources open with locking=False.
        return self._read_box(box, avoids_lock=True)

    def _read_box(self, box: Box, avoids_lock: bool) -> np.ndarray:
        hdf5_file.check_locking_of_sources(dataset := self._dataset(avoids_lock))
        values = _read(dataset, box, self.label)
        wanted = tuple(part.stop - part.start for part in box)
        if self.obstacle != _SHORTER or values.shape == wanted:
            return values
        padded = np.full(wanted, netcdf.fill_value(dataset), self.dtype)
        padded[tuple(map(slice, values.shape))] = values
        return padded

    def _dataset(self, avoids_lock: bool) -> Any:
        handle = self._handle
        if handle is None or handle[0] != os.getpid():
            self._load_plugins()
            stack = ExitStack()
            with explained(self.label), stack:
                opening = opened_file(self.store, self.file, self._by_path, avoids_lock)
                opened, _ = stack.enter_context(opening)
                dataset = opened[self.key]
                check_sources(dataset, self.label, looks_inside=False)
                weakref.finalize(dataset, _close_here, stack.pop_all(), os.getpid())
            handle = self._handle = (os.getpid(), dataset)
            _close_oldest(keep=descriptor_allowance() - 1)
            _with_handles.append(weakref.ref(self))
        return handle[1]

    def close(self) -> None:
        self._handle = None  # The file closes when the last reader has let go of the dataset.

    def after_read(self) -> None:
        if not self.obstacle:  # It only stood in for the index, and must not keep writers out.
            self.close()

    def reopen(self) -> Part:
        return open_part(self.store, self.file, self.key, self._is_variable)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handle": None}


_with_handles: deque[weakref.ref[Hdf5Part]] = deque()


def _close_oldest(keep: int = 0) -> None:
    with suppress(IndexError):  # Another thread took the last.
        while len(_with_handles) > keep:
            if part := _with_handles.popleft()():
                part.close()


at_pass_end(_close_oldest)


def _close_here(stack: ExitStack, pid: int) -> None:
    if pid == os.getpid():
        stack.close()


def open_part(
    store: Store, name: str, key: str | None, is_variable: bool = True, by_path: bool = False
) -> Part:
    key = key and key.strip("/")
    version = store.version(name)
    with ExitStack() as stack:
        with explained(repr(name)):
            opened, file = stack.enter_context(opened_file(store, name, by_path))
        may_retry = file is not None and store.is_local
        try:
            dataset = find_dataset(opened, key, name)
        except (KeyError, OSError):
            if not (may_retry and key and hdf5_file.may_lead_outside(opened, key)):
                raise
            return open_part(store, name, key, is_variable, by_path=True)
        is_linked = dataset.id.fileno != opened.id.fileno
        if may_retry and (is_linked or hdf5_file.uses_other_files(dataset)):
            return open_part(store, name, key, is_variable, by_path=True)
        if is_linked:
            if file is not None:
                raise OSError(f"Cannot read {key!r} in {name!r}: it is a link to another file.")
            path = os.path.abspath(dataset.file.filename)
            return open_part(store, path, dataset.name, is_variable)
        if file is not None and hdf5_file.uses_other_files(dataset):
            raise OSError(
                f"Cannot read {dataset.name!r} in {name!r}: its values are in other files, which "
                "HDF5 opens only by their paths. Open those, or copy them all to a disk."
            )
        with explained(repr(name)):
            part = Hdf5Part(dataset, store, name, version, file is None, is_variable)
            check_sources(dataset, part.label, looks_inside=True)
        return part


class OpenDatasetPart(_DatasetPart):
    """Reads a dataset that only its open handle can read: in memory, or in a file being written."""

    is_direct = True

    def __init__(self, dataset: Any, obstacle: str) -> None:
        self.dataset = dataset
        self.label = f"{dataset.name!r} in {dataset.file.filename!r}"
        self._describe(dataset)
        self.obstacle = obstacle
        self._load_plugins()

    def read_box(self, box: Box) -> np.ndarray:
        return _read(self.dataset, box, self.label)

    def _opened(self) -> AbstractContextManager[Any]:
        return nullcontext(self.dataset)

    def is_current(self) -> bool:
        dataset = self.dataset
        return not dataset.id.valid or dataset.shape + dataset.dtype.shape == self.shape

    def reopen(self) -> Part:
        return OpenDatasetPart(self.dataset, self.obstacle or "")

    def held(self) -> list[object]:
        return [self.dataset]


def from_object(source: Any, key: str | None, locate: Locate) -> Part:
    """Takes an open h5py File, Group or Dataset. `locate` gives a path's store and name."""
    if not source.id.valid:
        raise ValueError("This h5py object is closed. Pass the file's path and a key instead.")
    dataset = source
    if not isinstance(source, h5py.Dataset):
        name = source.file.filename
        if key:
            dataset = find_dataset(source, key.rstrip("/"), name)
        else:
            dataset = source[choose_key(hdf5_file.keys_in(source), None, name)]
    file = dataset.file
    descriptor = hdf5_file.descriptor_of(file)
    if descriptor is None:
        why = "is open for writing" if file.mode != "r" else f"uses the {file.driver} driver"
        return OpenDatasetPart(dataset, f"its file {why}")
    path = hdf5_file.path_of(descriptor, file.filename)
    if hdf5_file.version_at_path(descriptor, path) is None or dataset.name is None:
        return OpenDatasetPart(dataset, "its file is no longer at its path")
    return open_part(*locate(path), dataset.name, is_variable=False)
