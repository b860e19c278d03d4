"""Sends the reads of unchanged h5py code through the engine, in worker processes.

While a worker is in a pass, `h5py.Dataset.__getitem__` is ours. It serves integers, slices and a
sorted list from a read-only, native dataset, for as long as its file keeps the version that was
indexed. Anything else, and anything that fails, goes to h5py.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import h5py
import numpy as np

from fastloader import _core
from fastloader.compat.checks import patched_method
from fastloader.formats.hdf5 import Hdf5Part
from fastloader.formats.hdf5_index import QUICK_CHUNKS
from fastloader.handles import hdf5
from fastloader.pool.job import Job
from fastloader.shortcuts import array_reads
from fastloader.shortcuts.array_reads import ERRORS, REMEMBERED, Selector, SharedReads
from fastloader.shortcuts.base import Plan, Shortcut, Witness, passes_fixed_cases
from fastloader.shortcuts.h5py_datasets import (
    LISTED_MEMBERS,
    Key,
    describe,
    describe_all,
    file_version,
    key_of,
)

# A dataset is described once h5py has spent about as long on it as that takes. So one that is
# read only once costs nothing more.
_DESCRIBING_S, _LISTING_A_CHUNK_S = 1.6e-3, 0.4e-6
_LEAST_READ_S = _DESCRIBING_S / 16
_RULES = array_reads.Rules("h5py", most_lists=1, needs_rising_lists=True)


class _Candidate:
    """A dataset that a worker has seen, under one or many Python objects."""

    def __init__(self, key: Key | None, wait_s: float) -> None:
        self.key = key
        self.selector: Selector | None = None
        self.wait_s = wait_s  # Of reading by h5py, before the next attempt to make a selector.
        self.last_read_s = 0.0
        self.has_waited_for_listing = False


# What this worker described by itself, so that it does not list chunks again each epoch.
_described_here: dict[Key, Hdf5Part | str] = {}


def _remember(key: Key, part: Hdf5Part | str) -> None:
    file = part.file if isinstance(part, Hdf5Part) else None
    for other, known in list(_described_here.items()):
        is_older = isinstance(known, Hdf5Part) and known.file == file and other[0] != key.version
        if is_older or len(_described_here) >= REMEMBERED:
            del _described_here[other]
    _described_here[key] = part


def _last_name(dataset: Any) -> str:
    return (dataset.name or "").rpartition("/")[2]


class _Pass:
    def __init__(self, plan: H5pyPlan, witness: Witness) -> None:
        self._parts, self._witness = plan.parts, witness
        self._server = array_reads.Server(plan.shared, witness)
        self._storage = _core.local_storage()  # Its descriptors close with the pass.
        # HDF5 never gives out an id or a file's number twice.
        self._by_id: dict[int, _Candidate] = {}
        self._versions: dict[tuple[int, int], int | None] = {}
        self._by_key: dict[Key | None, _Candidate] = {}
        # The like-named datasets of other groups and files are not left to h5py even once.
        self._slow_names: set[str] = set()

    def _candidate(self, dataset: Any) -> _Candidate:
        if len(self._by_id) > REMEMBERED:
            self._by_id.clear()
            self._versions.clear()
            if len(self._by_key) > 4 * REMEMBERED:
                self._by_key = {key: seen for key, seen in self._by_key.items() if seen.selector}
        info = h5py.h5g.get_objinfo(dataset.id)
        if info.fileno not in self._versions:
            self._versions[info.fileno] = file_version(dataset)
        version = self._versions[info.fileno]
        key = None if version is None else Key(version, info.objno)
        if key not in self._by_key:
            is_known = key is None or key in self._parts or key in _described_here
            is_slow = self._slow_names and _last_name(dataset) in self._slow_names
            self._by_key[key] = _Candidate(key, 0 if is_known or is_slow else _DESCRIBING_S)
        candidate = self._by_id[dataset.id.id] = self._by_key[key]
        return candidate

    def _adopt(self, dataset: Any, candidate: _Candidate) -> None:
        key, candidate.wait_s = candidate.key, math.inf
        if key is None:
            self._witness.gave_way("a file is open for writing, or is not on a disk")
            return
        if key not in self._parts and key not in _described_here:
            chunks = (dataset.size or 0) / max(1, math.prod(dataset.chunks or dataset.shape or ()))
            listing_s = min(chunks, 16 * QUICK_CHUNKS) * _LISTING_A_CHUNK_S
            if listing_s > _DESCRIBING_S and not candidate.has_waited_for_listing:
                candidate.has_waited_for_listing, candidate.wait_s = True, listing_s
                return
            _remember(key, describe(dataset, key))
        part = self._parts.get(key) or _described_here[key]
        if isinstance(part, str):
            self._witness.gave_way(f"{_last_name(dataset)} is left to h5py: {part}")
        elif part.shape != dataset.shape or (part.index is not None and part.index.has_failed):
            self._witness.gave_way(f"{_last_name(dataset)} has changed, or cannot be indexed")
        elif not part.is_indexed:
            candidate.wait_s = 8 * _DESCRIBING_S
        elif passes_fixed_cases(_agrees_on_fixed_cases, self._witness):
            name = _last_name(dataset)
            candidate.selector = self._server.selector(
                part, part.chunk_map(self._storage), name, part.dtype
            )
            if part.is_decoded and candidate.last_read_s > 2 * _DESCRIBING_S:
                self._slow_names.add(name)

    def replacement(self, original: Callable[..., Any]) -> Callable[..., Any]:
        witness, read = self._witness, self._server.read

        @functools.wraps(original)
        def getitem(dataset: Any, args: Any, *more: Any, **options: Any) -> Any:
            if more or options or witness.is_off or type(dataset) is not h5py.Dataset:
                return original(dataset, args, *more, **options)
            if h5py.Dataset.__getitem__ is not getitem:  # By a worker_init_fn, say.
                witness.gave_way("Dataset.__getitem__ has been replaced")
                return original(dataset, args)
            candidate = None
            try:
                candidate = self._by_id.get(dataset.id.id) or self._candidate(dataset)
                if candidate.selector is None and candidate.wait_s <= 0:
                    self._adopt(dataset, candidate)
                if candidate.selector is not None:
                    by_h5py = functools.partial(_on_a_copy, original, dataset, args)
                    if (values := read(candidate.selector, args, _RULES, by_h5py)) is not None:
                        return values
            except ERRORS as error:
                witness.gave_way(f"a read failed with {type(error).__name__}")
                # The file changed, or is damaged. h5py decides what the user sees.
                if candidate is not None:
                    candidate.selector, candidate.wait_s = None, math.inf
            started = perf_counter()
            values = original(dataset, args)
            if candidate is not None:
                candidate.last_read_s = perf_counter() - started
                candidate.wait_s -= max(candidate.last_read_s, _LEAST_READ_S)
            return values

        return getitem


def _on_a_copy(h5pys_read: Callable[..., Any], dataset: Any, selection: Any) -> Any:
    """On a Python object of its own, so that the user's is left as it was."""
    return h5pys_read(h5py.Dataset(dataset.id, readonly=True), selection)


def _agrees_on_fixed_cases() -> bool:
    values = np.arange(60, dtype="f4").reshape(10, 3, 2)
    layouts = {"whole": {}, "packed": {"chunks": (4, 2, 2), "compression": "gzip", "shuffle": True}}
    keys = [(-1,), (slice(3, 9),), (5, ...), (..., 1), (2, slice(None, None, 2), [0, 1])]
    h5pys_read = array_reads.unpatched(h5py.Dataset, "__getitem__")

    def agrees(dataset: Any) -> bool:
        """Its part is gone when it returns, and with that the last handle on the file."""
        part = describe(dataset, key, may_change=False) if (key := key_of(dataset)) else ""
        by_h5py = functools.partial(h5pys_read, dataset)
        # A dataset that cannot be described is left to h5py.
        return isinstance(part, str) or array_reads.agrees(part, keys, _RULES, by_h5py)

    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := os.path.join(folder, "check.h5"), "w") as file:
            for name, layout in layouts.items():
                file.create_dataset(name, data=values, **layout)
        with h5py.File(path, "r") as file:
            return all(map(agrees, file.values()))


class H5pyPlan(array_reads.ReadsPlan):
    name = "h5py"

    def __init__(self, shared: SharedReads, parts: dict[Key, Hdf5Part]) -> None:
        super().__init__(shared)
        self.parts = parts  # What the parent has indexed.

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and self.parts.keys() == other.parts.keys()

    def patches(self, witness: Witness) -> contextlib.AbstractContextManager[None]:
        if obstacle := patched_method(h5py.Dataset, "__getitem__"):
            witness.gave_way(obstacle)
            return contextlib.nullcontext()
        return self.replacing_getitem(witness)

    @contextlib.contextmanager
    def replacing_getitem(self, witness: Witness) -> Iterator[None]:
        getitem = _Pass(self, witness).replacement(h5py.Dataset.__getitem__)
        with array_reads.replacing(h5py.Dataset, {"__getitem__": getitem}):
            yield


class H5pyShortcut(Shortcut):
    """One loader's indexes of the h5py datasets that its dataset holds."""

    def __init__(self) -> None:
        self._found: dict[Any, dict[Key, Hdf5Part]] = {}
        self._holds_files: bool | None = None
        self._shared: SharedReads | None = None

    def recognise(self, job: Job, in_processes: bool) -> Plan | str | None:
        if in_processes:  # Also with no handle in sight: a worker may open a file by itself.
            return self.prepare(hdf5.find_handles(job.dataset))
        if self._holds_files is None:
            self._holds_files = bool(hdf5.find_handles(job.dataset))
        return "h5py is patched only in worker processes" if self._holds_files else None

    def prepare(self, handles: Iterable[Any]) -> H5pyPlan:
        """In the parent, before each pass. Large indexes are finished in the background."""
        found: dict[Any, dict[Key, Hdf5Part]] = {}
        for handle in list(handles)[:LISTED_MEMBERS]:
            with contextlib.suppress(*ERRORS):
                if (version := file_version(handle)) is not None:
                    state = version, handle.name, getattr(handle, "shape", None)
                    found[state] = (
                        self._found[state] if state in self._found else describe_all(handle)
                    )
        self._found, self._shared = found, self._shared or SharedReads()
        parts = {key: part for parts in found.values() for key, part in parts.items()}
        return H5pyPlan(self._shared, parts)
