"""Sends the reads of unchanged h5py code through the engine, in worker processes.

While a worker is in a pass, `h5py.Dataset.__getitem__` is ours. It serves integers, slices and a
sorted list from a read-only, native dataset. It reads through h5py's own descriptor, so like h5py
it goes by the file as it was opened. Anything else, and anything that fails, goes to h5py.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from fastloader import _core
from fastloader.compat.checks import patched_method
from fastloader.formats.hdf5 import Hdf5Part
from fastloader.handles import hdf5
from fastloader.pass_hooks import at_pass_end
from fastloader.pool.job import Job
from fastloader.shortcuts import array_reads
from fastloader.shortcuts.array_reads import ERRORS, REMEMBERED, Selector, SharedReads
from fastloader.shortcuts.base import Plan, Shortcut, Witness, passes_fixed_cases
from fastloader.shortcuts.h5py_costs import Account, Use
from fastloader.shortcuts.h5py_datasets import (
    LISTED_MEMBERS,
    Key,
    OpenFile,
    describe,
    describe_all,
    file_version,
    key_of,
    open_file,
)

_RULES = array_reads.Rules("h5py", most_lists=1, needs_rising_lists=True)


class _Candidate:
    """A dataset that a worker has seen, under one or many Python objects."""

    def __init__(self, key: Key | None) -> None:
        self.key = key
        self.selector: Selector | None = None
        self.files: _core.LibraryFiles | None = None  # Its storage, if that borrows a descriptor.
        self.use = Use()
        self.is_left_to_h5py = False


class _Handle:
    """One of the user's objects."""

    def __init__(self, candidate: _Candidate, file: OpenFile | None) -> None:
        self.candidate, self.file = candidate, file
        self.descriptor = -1 if file is None else file.descriptor
        self.is_new = True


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
        self._server, self._account = array_reads.Server(plan.shared, witness), Account()
        self._storage = _core.local_storage()  # Its descriptors close with the pass.
        # HDF5 never gives out an id or a file's number twice.
        self._by_id: dict[int, _Handle] = {}
        self._files: dict[tuple[int, int], OpenFile | None] = {}
        self._by_key: dict[tuple[Key | None, bool], _Candidate] = {}
        self._known_addresses = {key.address for key in (*self._parts, *_described_here)}
        self._seen_once: set[int] = set()
        _passes.add(self)

    def forget_files(self) -> None:
        self._by_id.clear()
        self._files.clear()

    def _handle(self, dataset: Any) -> _Handle | None:
        """None at the first sight of a dataset, which may well be the last."""
        info = h5py.h5g.get_objinfo(dataset.id)
        place = hash((h5py.h5f.get_name(dataset.id), info.objno))
        is_eager = self._account.expects_large_read()
        if not (is_eager or info.objno in self._known_addresses or place in self._seen_once):
            if len(self._seen_once) > 16 * REMEMBERED:
                self._seen_once.clear()
            self._seen_once.add(place)
            return None
        if len(self._by_id) > REMEMBERED:
            self.forget_files()
            if len(self._by_key) > 4 * REMEMBERED:
                self._by_key = {key: seen for key, seen in self._by_key.items() if seen.selector}
        if info.fileno not in self._files:
            self._files[info.fileno] = open_file(dataset)
        file = self._files[info.fileno]
        key = None if file is None else Key(file.version, info.objno)
        if (way := (key, file is not None and file.is_lent)) not in self._by_key:
            self._by_key[way] = _Candidate(key)
            if key and not (is_eager or place in self._seen_once or self._part(key)):
                return None  # It only has the layout of a file that is known.
        handle = self._by_id[dataset.id.id] = _Handle(self._by_key[way], file)
        return handle

    def _part(self, key: Key) -> Hdf5Part | str | None:
        return self._parts.get(key) or _described_here.get(key)

    def _adopt(self, dataset: Any, candidate: _Candidate, file: OpenFile | None) -> None:
        key, candidate.is_left_to_h5py = candidate.key, True
        if key is None or file is None:
            self._witness.gave_way("a file is open for writing, or is not on a disk")
            return
        if (part := self._part(key)) is None and self._account.pays_for(dataset, candidate.use):
            _remember(key, part := describe(dataset, key))
        if isinstance(part, str):
            self._witness.gave_way(f"{_last_name(dataset)} is left to h5py: {part}")
        elif part and (part.shape != dataset.shape or (part.index and part.index.has_failed)):
            self._witness.gave_way(f"{_last_name(dataset)} has changed, or cannot be indexed")
        elif part is None or not part.is_indexed:
            candidate.is_left_to_h5py = False  # Not yet.
        elif passes_fixed_cases(_agrees_on_fixed_cases, self._witness):
            candidate.use.study(dataset)
            if file.is_lent:
                candidate.files = _core.LibraryFiles(os.fsencode(part.file), part.version)
            chunks = part.chunk_map(candidate.files or self._storage)
            candidate.selector = self._server.selector(part, chunks, part.dtype)

    def _count(self, handle: _Handle | None, values: Any, is_served: bool) -> None:
        self._account.note_size(read_bytes := getattr(values, "nbytes", 0))
        if handle is not None:
            cost_us = handle.candidate.use.add(read_bytes, handle.is_new)
            self._account.earn(cost_us, is_served)
            handle.is_new = False

    def replacement(self, original: Callable[..., Any]) -> Callable[..., Any]:
        witness, read, by_id = self._witness, self._server.read, self._by_id
        h5pys_lock = h5py._objects.phil

        @functools.wraps(original)
        def getitem(dataset: Any, args: Any, *more: Any, **options: Any) -> Any:
            if more or options or witness.is_off or type(dataset) is not h5py.Dataset:
                return original(dataset, args, *more, **options)
            if h5py.Dataset.__getitem__ is not getitem:  # By a worker_init_fn, say.
                witness.gave_way("Dataset.__getitem__ has been replaced")
                return original(dataset, args)
            handle = values = None
            try:
                with h5pys_lock:  # As in h5py's own reads, so that no thread closes the file.
                    if handle := by_id.get(dataset.id.id) or self._handle(dataset):
                        candidate = handle.candidate
                        if candidate.selector is None and not candidate.is_left_to_h5py:
                            self._adopt(dataset, candidate, handle.file)
                        if candidate.files is not None:
                            candidate.files.borrow(handle.descriptor)
                        if candidate.selector is not None:
                            by_h5py = functools.partial(_on_a_copy, original, dataset, args)
                            values = read(candidate.selector, args, _RULES, by_h5py)
                if values is not None:
                    if handle and handle.is_new:
                        self._count(handle, values, is_served=True)
                    return values
            except ERRORS as error:
                witness.gave_way(f"a read failed with {type(error).__name__}")
                # The file changed, or is damaged. h5py decides what the user sees.
                if handle is not None:
                    handle.candidate.selector, handle.candidate.is_left_to_h5py = None, True
            values = original(dataset, args)
            self._count(handle, values, is_served=False)
            return values

        return getitem


_passes: weakref.WeakSet[_Pass] = weakref.WeakSet()


@at_pass_end
def _forget_files() -> None:
    """A persistent worker has one _Pass for good, and its files may change between passes."""
    for each in list(_passes):
        each.forget_files()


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
