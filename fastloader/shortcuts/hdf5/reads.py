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
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from fastloader import _core
from fastloader.compat.checks import librarys_own, patched_method
from fastloader.contract.declined import Declined
from fastloader.contract.pass_hooks import at_pass_end
from fastloader.handles import hdf5
from fastloader.pool.job import Job
from fastloader.readers.formats.hdf5 import Hdf5Part
from fastloader.shortcuts import array_reads
from fastloader.shortcuts.array_reads import ERRORS, REMEMBERED, Selector, SharedReads
from fastloader.shortcuts.decision import Decision, Reporter, Where, passes_fixed_cases, replacing
from fastloader.shortcuts.hdf5.costs import Account, Use
from fastloader.shortcuts.hdf5.datasets import (
    LISTED_MEMBERS,
    Key,
    OpenFile,
    describe,
    describe_all,
    file_version,
    key_of,
    open_file,
)
from fastloader.survey.holdings import Survey

_RULES = array_reads.Rules("h5py", most_lists=1, needs_rising_lists=True)


class _Candidate:
    """Stands for a dataset that a worker has seen, under one or many Python objects."""

    def __init__(self, key: Key | None) -> None:
        self.key = key
        self.selector: Selector | None = None
        self.files: _core.LibraryFiles | None = None  # They borrow h5py's descriptor.
        self.use = Use()
        self.is_left_to_h5py = False


class _Handle:
    """Stands for one of the user's Python objects for a dataset."""

    def __init__(self, candidate: _Candidate, file: OpenFile | None) -> None:
        self.candidate, self.file = candidate, file
        self.descriptor = -1 if file is None else file.descriptor
        self.is_new = True


# What this worker described by itself, so that it does not list chunks again each epoch.
_described_here: dict[Key, Hdf5Part | Declined] = {}


def _remember(key: Key, part: Hdf5Part | Declined) -> None:
    file = part.file if isinstance(part, Hdf5Part) else None
    for other, known in list(_described_here.items()):
        is_older = isinstance(known, Hdf5Part) and known.file == file and other[0] != key.version
        if is_older or len(_described_here) >= REMEMBERED:
            del _described_here[other]
    _described_here[key] = part


def _last_name(dataset: Any) -> str:
    return (dataset.name or "").rpartition("/")[2]


class _Pass:
    def __init__(self, decision: H5pyDecision, reporter: Reporter) -> None:
        self._parts, self._reporter = decision.parts, reporter
        self._server, self._account = array_reads.Server(decision.shared, reporter), Account()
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
        """Returns None at the first sight of a dataset, which may well be the last."""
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

    def _part(self, key: Key) -> Hdf5Part | Declined | None:
        return self._parts.get(key) or _described_here.get(key)

    def _adopt(self, dataset: Any, candidate: _Candidate, file: OpenFile | None) -> None:
        key, candidate.is_left_to_h5py = candidate.key, True
        if key is None or file is None:
            self._reporter.gave_way("a file is open for writing, or is not on a disk")
            return
        if (part := self._part(key)) is None and self._account.pays_for(dataset, candidate.use):
            try:
                part = describe(dataset, key)
            except Declined as why:
                part = Declined(str(why))  # Its traceback would keep the dataset open.
            _remember(key, part)
        if isinstance(part, Declined):
            self._reporter.gave_way(f"{_last_name(dataset)} is left to h5py: {part}")
        elif part and (part.shape != dataset.shape or (part.index and part.index.has_failed)):
            self._reporter.gave_way(f"{_last_name(dataset)} has changed, or cannot be indexed")
        elif part is None or not part.is_indexed:
            candidate.is_left_to_h5py = False  # A later read may try again.
        elif passes_fixed_cases(_agrees_on_fixed_cases, self._reporter):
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
        reporter, read, by_id = self._reporter, self._server.read, self._by_id
        h5pys_lock = h5py._objects.phil

        @functools.wraps(original)
        def getitem(dataset: Any, args: Any, *more: Any, **options: Any) -> Any:
            if more or options or reporter.is_off or type(dataset) is not h5py.Dataset:
                return original(dataset, args, *more, **options)
            if h5py.Dataset.__getitem__ is not getitem:  # A worker_init_fn may do that.
                reporter.gave_way("Dataset.__getitem__ has been replaced")
                return original(dataset, args)
            handle = values = None
            try:
                with h5pys_lock:  # It keeps other threads from closing the file.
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
                reporter.gave_way(f"a read failed with {type(error).__name__}")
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
    """Reads through a Python object of its own, so that the user's is left as it was."""
    return h5pys_read(h5py.Dataset(dataset.id, readonly=True), selection)


def _agrees_on_fixed_cases() -> bool:
    values = np.arange(60, dtype="f4").reshape(10, 3, 2)
    layouts = {"whole": {}, "packed": {"chunks": (4, 2, 2), "compression": "gzip", "shuffle": True}}
    keys = [(-1,), (slice(3, 9),), (5, ...), (..., 1), (2, slice(None, None, 2), [0, 1])]
    h5pys_read = librarys_own(h5py.Dataset.__getitem__)

    def agrees(dataset: Any) -> bool:
        """Its part is gone when it returns, and with that the last handle on the file."""
        with contextlib.suppress(Declined):  # Such a dataset is left to h5py.
            if key := key_of(dataset):
                part, by_h5py = (
                    describe(dataset, key, False),
                    functools.partial(h5pys_read, dataset),
                )
                return array_reads.agrees(part, keys, _RULES, by_h5py)
        return True

    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := os.path.join(folder, "check.h5"), "w") as file:
            for name, layout in layouts.items():
                file.create_dataset(name, data=values, **layout)
        with h5py.File(path, "r") as file:
            return all(map(agrees, file.values()))


@dataclass
class H5pyDecision(Decision):
    shared: SharedReads
    keys: frozenset[Key]
    parts: dict[Key, Hdf5Part] = field(compare=False)  # The parent has indexed these.

    def patches(self, reporter: Reporter) -> contextlib.AbstractContextManager[None]:
        if obstacle := patched_method(h5py.Dataset, "__getitem__"):
            reporter.gave_way(obstacle)
            return contextlib.nullcontext()
        return self.replacing_getitem(reporter)

    def replacing_getitem(self, reporter: Reporter) -> contextlib.AbstractContextManager[None]:
        getitem = _Pass(self, reporter).replacement(h5py.Dataset.__getitem__)
        return replacing(h5py.Dataset, {"__getitem__": getitem})


class Indexes:
    """Keeps one loader's indexes of the h5py datasets that its dataset holds."""

    def __init__(self) -> None:
        self._found: dict[Any, dict[Key, Hdf5Part]] = {}
        self._shared = SharedReads()

    def prepare(self, handles: list[Any]) -> H5pyDecision:
        """The parent calls this before each pass. Large indexes are finished in the background."""
        before, self._found = self._found, {}
        for handle in handles[:LISTED_MEMBERS]:
            with contextlib.suppress(*ERRORS):
                if (version := file_version(handle)) is not None:
                    state = version, handle.name, getattr(handle, "shape", None)
                    self._found[state] = before[state] if state in before else describe_all(handle)
        parts = {key: part for parts in self._found.values() for key, part in parts.items()}
        return H5pyDecision(self._shared, frozenset(parts), parts, counters=self._shared.counters)


def _open_handles(survey: Survey) -> list[Any]:
    h5f = h5py.h5f
    if not h5f.get_obj_count(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET):
        return []
    held = (found.value for found in survey.held(h5py.Group, h5py.Dataset))
    return [each for each in held if hdf5.is_handle(each) and each]


def _holds_handles(survey: Survey) -> bool:
    return bool(_open_handles(survey))


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    if where.lane == "process":  # Also with no handle in sight: a worker may open a file by itself.
        return where.remembered(Indexes).prepare(_open_handles(survey))
    if where.remembered(_holds_handles, survey):
        raise Declined("h5py is patched only in worker processes")
    return None
