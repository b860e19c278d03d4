"""Sends simple reads of unchanged h5py code through the engine, in worker processes.

While a worker is in a pass, `h5py.Dataset.__getitem__` is ours. It serves `ds[i]` and `ds[a:b]`
of a read-only, native dataset through the descriptor that h5py holds, for as long as that file
keeps the version that was indexed. Anything else, and anything that fails, goes to h5py.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from fastloader import _core
from fastloader.formats.hdf5 import Hdf5Part
from fastloader.formats.hdf5_file import descriptor_of, uses_other_files
from fastloader.formats.hdf5_index import QUICK_CHUNKS
from fastloader.formats.hdf5_listing import PositionalFile
from fastloader.handles import hdf5
from fastloader.pool.job import Job
from fastloader.sampling.chunking import chunk_row_bytes
from fastloader.shortcuts.base import Plan, Shortcut, Witness, passes_fixed_cases, patched_method
from fastloader.storage.cache import DEFAULT_BYTES, Cache
from fastloader.storage.stores import Store

# The version of a file, and a dataset's name and shape.
Key = tuple[int, str, tuple[int, ...]]

_LISTED_MEMBERS = 32  # Of a group that the dataset holds. Workers find any others themselves.
_READS_TO_ADOPT = 16  # Describing a dataset costs about as much as this many reads by h5py.
_CHUNKS_PER_READ = 256  # Listing these costs about as much as one.
_REMEMBERED = 4096
_CACHE_BYTES = 16 << 20  # For each worker, as h5py has a chunk cache for each handle.
_ERRORS = (OSError, ValueError, KeyError, RuntimeError, TypeError, OverflowError)
_EVERYTHING = slice(None)


def _identify(dataset: Any) -> tuple[Key, int] | None:
    """A dataset's key, and the descriptor of its file."""
    descriptor = descriptor_of(dataset.file)
    if descriptor is None or dataset.name is None or not dataset.shape:
        return None
    version = _core.descriptor_storage(descriptor).version(b"")
    return (version, dataset.name, dataset.shape), descriptor


def _describe(dataset: Any, key: Key, descriptor: int) -> Hdf5Part | str:
    """From the file as it is now: the user's handle may have cached metadata of an older one.

    Returns what stands in the way, if anything does.
    """
    file: Any = PositionalFile(descriptor)
    try:
        if uses_other_files(dataset):
            return "its values are in other files"
        with h5py.File(file, "r") as opened:
            fresh = opened[dataset.name]
            if uses_other_files(fresh):
                return "its file has changed since it was opened"
            addresses = {h5py.h5g.get_objinfo(each.id).objno for each in (fresh, dataset)}
            is_same = (
                fresh.id.fileno == opened.id.fileno
                and len(addresses) == 1
                and all(
                    getattr(fresh, name) == getattr(dataset, name)
                    for name in ("shape", "dtype", "chunks")
                )
            )
            if not is_same:
                return "its file has changed since it was opened"
            if not fresh.dtype.isnative or fresh.dtype.metadata or not fresh.size:
                return "it is empty, or not of plain numbers in this machine's byte order"
            part = Hdf5Part(
                fresh, Store(), dataset.file.filename, key[0], by_path=False, is_variable=False
            )
            if part.values is not None or chunk_row_bytes(part) * part.is_decoded > DEFAULT_BYTES:
                return "it is stored in its header, or a row of its chunks is too large to cache"
            part.build_index(fresh, file)
    except _ERRORS as error:
        return f"it cannot be indexed ({error})"
    return part.obstacle or part


class _Reader:
    """Serves one dataset of one open file."""

    def __init__(self, part: Hdf5Part, descriptor: int, cache: Cache) -> None:
        chunk_map = part.chunk_map(_core.descriptor_storage(descriptor))
        self.array = _core.JoinedArray([chunk_map], cache._core, False)
        self.length, self.row_shape, self.dtype = part.shape[0], part.shape[1:], part.dtype
        self.counters = _core.Counters.private()
        self.read_rows = functools.lru_cache(8)(self._rows_reader)
        self.read_row = self._rows_reader(1)

    def _rows_reader(self, count: int) -> Callable[[int, list[np.ndarray]], None]:
        shape = count, *self.row_shape
        copy = _core.Chain(math.prod(shape) * self.dtype.itemsize, [])
        box = _core.ArrayField(self.array, shape, copy, False)
        return _core.ArraySource([box], [self.length], [1], [], self.counters).read_one

    def read(self, key: Any) -> Any:
        """None for a key that is not simple."""
        if type(key) is tuple:
            rest = key[1:]
            is_whole = all(type(entry) is slice and entry == _EVERYTHING for entry in rest)
            has_axes = len(rest) == 1 and rest[0] is Ellipsis and self.row_shape
            if not key or not (has_axes or (is_whole and len(rest) <= len(self.row_shape))):
                return None
            key = key[0]
        if type(key) is int or isinstance(key, np.integer):
            index = int(key)
            if not -self.length <= index < self.length:
                return None
            values = np.empty(self.row_shape, self.dtype)
            self.read_row(index % self.length, [values])
            return values if self.row_shape else values[()]
        if type(key) is not slice or key.step is not None:
            return None
        rows = range(self.length)[key]
        if not rows:
            return None
        values = np.empty((len(rows), *self.row_shape), self.dtype)
        self.read_rows(len(rows))(rows.start, [values])
        return values


class _Candidate:
    """A dataset that a worker has seen, under one or many Python objects."""

    def __init__(self, reads_to_wait: float) -> None:
        self.reader: _Reader | None = None
        self.unchecked: Key | None = None
        self.reads_to_wait = reads_to_wait  # Before the next attempt to make a reader.
        self.has_waited_for_listing = False


# What this worker described by itself, so that it does not list chunks again each epoch.
_described_here: dict[Key, Hdf5Part | str] = {}
_checked: set[Key] = set()  # Those of which this worker has compared a read with h5py's.


def _forget_older_versions(key: Key, file: str) -> None:
    for other, part in list(_described_here.items()):
        is_older = isinstance(part, Hdf5Part) and part.file == file and other[0] != key[0]
        if is_older or len(_described_here) >= _REMEMBERED:
            del _described_here[other]


@functools.lru_cache(1)
def _empty_cache(pid: int) -> Cache:
    """For datasets whose rows share no chunk. It holds no memory, so it may outlast the pass."""
    return Cache(0)


class _Pass:
    def __init__(self, parts: dict[Key, Hdf5Part], witness: Witness) -> None:
        self._parts, self._witness = parts, witness
        self._names = {name for _, name, _ in parts}
        self._by_id: dict[int, _Candidate] = {}  # HDF5 never gives out an id twice.
        self._by_object: dict[Any, _Candidate] = {}
        self._cache: Cache | None = None

    def _candidate(self, dataset: Any) -> _Candidate:
        if len(self._by_id) > _REMEMBERED:
            self._by_id.clear()
        if len(self._by_object) > _REMEMBERED:
            self._by_object = {k: seen for k, seen in self._by_object.items() if seen.reader}
        info = h5py.h5g.get_objinfo(dataset.id)
        identity = info.fileno, info.objno
        if identity not in self._by_object:
            is_announced = self._names and dataset.name in self._names
            self._by_object[identity] = _Candidate(0 if is_announced else _READS_TO_ADOPT)
        candidate = self._by_id[dataset.id.id] = self._by_object[identity]
        return candidate

    def _adopt(self, dataset: Any, candidate: _Candidate) -> None:
        candidate.reads_to_wait = math.inf
        identified = _identify(dataset)
        if identified is None:
            self._witness.gave_way("a dataset is a scalar, or its file is writable or not on disk")
            return
        key, descriptor = identified
        part: Hdf5Part | str | None = self._parts.get(key)
        if part is None and key not in _described_here:
            chunks = dataset.size / math.prod(dataset.chunks or dataset.shape)
            if not candidate.has_waited_for_listing:
                candidate.has_waited_for_listing = True
                candidate.reads_to_wait = min(chunks, 16 * QUICK_CHUNKS) // _CHUNKS_PER_READ
                return
            _forget_older_versions(key, dataset.file.filename)
            _described_here[key] = _describe(dataset, key, descriptor)
        part = part or _described_here[key]
        if isinstance(part, str) or (part.index is not None and part.index.has_failed):
            obstacle = part if isinstance(part, str) else "its chunks cannot be listed"
            self._witness.gave_way(f"{key[1]} is left to h5py: {obstacle}")
            return
        if not part.is_indexed:
            candidate.reads_to_wait = 8 * _READS_TO_ADOPT
            return
        if passes_fixed_cases(_agrees_on_fixed_cases, self._witness):
            candidate.reader = _Reader(part, descriptor, self._cache_for(part))
            candidate.unchecked = key

    def _check(self, key: Key, read_both_ways: Callable[[], bool]) -> bool:
        if key not in _checked and not read_both_ways():
            self._witness.differed("on your data")
            return False
        if len(_checked) >= _REMEMBERED:
            _checked.clear()
        _checked.add(key)
        self._witness.used()
        return True

    def _cache_for(self, part: Hdf5Part) -> Cache:
        if not part.is_decoded or part.chunk_shape[0] == 1:
            return _empty_cache(os.getpid())
        needed_bytes = 2 * chunk_row_bytes(part)
        if self._cache is None or self._cache.memory < needed_bytes:
            self._cache = Cache(max(_CACHE_BYTES, needed_bytes))
        return self._cache

    def replacement(self, original: Callable[..., Any]) -> Callable[..., Any]:
        witness = self._witness

        @functools.wraps(original)
        def getitem(dataset: Any, args: Any, *more: Any, **options: Any) -> Any:
            values = candidate = None
            try:
                if not (more or options or witness.is_off) and type(dataset) is h5py.Dataset:
                    candidate = self._by_id.get(dataset.id.id) or self._candidate(dataset)
                    if candidate.reader is None:
                        candidate.reads_to_wait -= 1
                        if candidate.reads_to_wait < 0:
                            self._adopt(dataset, candidate)
                    if candidate.reader is not None:
                        values = candidate.reader.read(args)
                        if values is None:
                            witness.gave_way("a selection is not a row or a range of rows")
                        elif key := candidate.unchecked:
                            candidate.unchecked = None
                            if not self._check(
                                key, lambda: _is_as_h5py(values, original, dataset, args)
                            ):
                                values = None
            except _ERRORS as error:
                values = None
                witness.gave_way(f"a read failed with {type(error).__name__}")
                # The file changed, or is damaged. h5py decides what the user sees.
                if candidate is not None:
                    candidate.reader, candidate.reads_to_wait = None, math.inf
            return original(dataset, args, *more, **options) if values is None else values

        return getitem


def _is_as_h5py(values: Any, h5pys_read: Callable[..., Any], dataset: Any, selection: Any) -> bool:
    # On a Python object of its own, so that the user's is left as it was.
    wanted = h5pys_read(h5py.Dataset(dataset.id, readonly=True), selection)
    forms = [(type(each), each.dtype, each.shape, each.tobytes()) for each in (values, wanted)]
    return forms[0] == forms[1]


def _agrees_on_fixed_cases() -> bool:
    values = np.arange(60, dtype="f4").reshape(10, 3, 2)
    layouts = {"whole": {}, "packed": {"chunks": (4, 2, 2), "compression": "gzip", "shuffle": True}}
    h5pys_read = getattr(h5py.Dataset.__getitem__, "h5pys_own", h5py.Dataset.__getitem__)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := os.path.join(folder, "check.h5"), "w") as file:
            for name, layout in layouts.items():
                file.create_dataset(name, data=values, **layout)
        with h5py.File(path, "r") as file:
            for dataset in file.values():
                identified = _identify(dataset)
                part = _describe(dataset, *identified) if identified else "it has no descriptor"
                if isinstance(part, str) or not identified:
                    continue  # Such datasets are left to h5py, then.
                reader = _Reader(part, identified[1], _empty_cache(os.getpid()))
                for selection in (0, -1, slice(3, 9), (5, ...)):
                    if not _is_as_h5py(reader.read(selection), h5pys_read, dataset, selection):
                        return False
    return True


class H5pyPlan(Plan):
    """What the parent has indexed."""

    name = "h5py"

    def __init__(self, parts: dict[Key, Hdf5Part]) -> None:
        self.parts = parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, H5pyPlan) and self.parts.keys() == other.parts.keys()

    def patches(self, witness: Witness) -> contextlib.AbstractContextManager[None]:
        if obstacle := patched_method(h5py.Dataset, "__getitem__"):
            witness.gave_way(obstacle)
            return contextlib.nullcontext()
        return self.replacing_getitem(witness)

    @contextlib.contextmanager
    def replacing_getitem(self, witness: Witness) -> Iterator[None]:
        original = h5py.Dataset.__getitem__
        h5py.Dataset.__getitem__ = _Pass(self.parts, witness).replacement(original)
        vars(h5py.Dataset.__getitem__)["h5pys_own"] = original
        try:
            yield
        finally:
            h5py.Dataset.__getitem__ = original


def _datasets_in(group: Any, depth: int = 2) -> Iterator[Any]:
    if len(group) > _LISTED_MEMBERS:
        return
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            continue
        member = group[name]
        if isinstance(member, h5py.Dataset):
            yield member
        elif isinstance(member, h5py.Group) and depth > 1:
            yield from _datasets_in(member, depth - 1)


class H5pyShortcut(Shortcut):
    """One loader's indexes of the h5py datasets that its dataset holds."""

    def __init__(self) -> None:
        self._found: dict[Any, dict[Key, Hdf5Part]] = {}
        self._holds_files: bool | None = None

    def recognise(self, job: Job, in_processes: bool) -> Plan | str | None:
        if in_processes:  # Also with no handle in sight: a worker may open a file by itself.
            return self.prepare(hdf5.find_handles(job.dataset))
        if self._holds_files is None:
            self._holds_files = bool(hdf5.find_handles(job.dataset))
        return "h5py is patched only in worker processes" if self._holds_files else None

    def prepare(self, handles: Iterable[Any]) -> H5pyPlan:
        """In the parent, before each pass. Large indexes are finished in the background."""
        found: dict[Any, dict[Key, Hdf5Part]] = {}
        for handle in list(handles)[:_LISTED_MEMBERS]:
            try:
                descriptor = descriptor_of(handle.file)
                if descriptor is None:
                    continue
                version = _core.descriptor_storage(descriptor).version(b"")
                state = version, handle.name, getattr(handle, "shape", None)
                found[state] = self._found[state] if state in self._found else self._index(handle)
            except _ERRORS:
                continue
        self._found = found
        return H5pyPlan({key: part for parts in found.values() for key, part in parts.items()})

    @staticmethod
    def _index(handle: Any) -> dict[Key, Hdf5Part]:
        parts, listed_chunks = {}, 0
        for dataset in [handle] if isinstance(handle, h5py.Dataset) else _datasets_in(handle):
            identified = _identify(dataset)
            if identified and isinstance(part := _describe(dataset, *identified), Hdf5Part):
                parts[identified[0]] = part
                # Of a file's many members, few may be read. A helper's listing costs no time here.
                listed_chunks += math.prod(part.grid) * part.is_indexed
                if listed_chunks > QUICK_CHUNKS:
                    break
        return parts
