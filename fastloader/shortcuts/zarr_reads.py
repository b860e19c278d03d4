"""Sends the reads of unchanged zarr code, and so of xarray, through the engine, in workers.

While a worker is in a pass, the methods of `zarr.Array` for basic and orthogonal selections are
ours, for native arrays in a folder. So is the look-up of a member of a read-only group, which zarr
would read from the disk each time. Anything else, and anything that fails, goes to zarr.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import zarr

from fastloader import _core, system
from fastloader.compat.checks import PatchWatch, find, patched_method
from fastloader.contract.declined import Declined, decline_if
from fastloader.pool.job import Job
from fastloader.readers.formats import zarr as zarr_format
from fastloader.readers.formats.part import MAX_AXES, Part
from fastloader.readers.storage.stores import LocalStore
from fastloader.shortcuts import array_reads
from fastloader.shortcuts.array_reads import ERRORS, REMEMBERED, Rules, Selector, SharedReads
from fastloader.shortcuts.decision import Decision, Reporter, Where, passes_fixed_cases, replacing
from fastloader.survey.holdings import Survey

_KINDS = zarr.Array, zarr.Group  # A module that only has its name fails here.
_READS = [
    Rules("__getitem__", most_lists=1, takes_list_beside_ellipsis=False),
    Rules("get_basic_selection"),
    Rules("get_orthogonal_selection", most_lists=MAX_AXES),
]
_WRITES = [f"set_{kind}_selection" for kind in "basic orthogonal coordinate mask block".split()]  # noqa: SIM905
_WRITES += ["resize", "append"]
_FILES_OF_A_NODE = (*zarr_format.METADATA_FILES, ".zattrs")
# These attributes lead from an array or group to its `attrs`, in zarr 2 and 3.
_ON_THE_WAY = frozenset({"_async_array", "_async_group", "metadata", "_attrs"})
_ATTRS = frozenset({"attributes", "_cached_asdict"})
# What a read passes through, in the versions that have it.
_READ_THROUGH = {
    "Array": tuple(rules.name for rules in _READS),
    "AsyncArray": ("_get_selection",),
    "storage.LocalStore": ("get",),
    "storage.DirectoryStore": ("__getitem__",),
}


def _form(array: Any) -> object:
    """Gives the metadata that a user's object has kept from when it was opened."""
    fill = array.fill_value
    filled = np.zeros((), array.dtype) if fill is None else np.array(fill, array.dtype)
    return array.shape, array.chunks, array.dtype.name, filled.astype(array.dtype.name).tobytes()


def _describe(array: Any, folder: str, store: LocalStore) -> zarr_format.ZarrPart:
    node = zarr_format.find_node(store, folder)
    if node is None or not node.is_array:
        raise Declined("it is no longer in its folder")
    zarr_format.native_metadata(node)  # ZarrPart would open any other array with zarr.
    part = zarr_format.ZarrPart(node)
    if not (part.shape and all(part.shape)):
        raise Declined("it is a scalar, or is empty")
    part.check_limits()
    fill = np.frombuffer(part.metadata.fill, part.dtype).astype(part.dtype.name).tobytes()
    if _form(array) != (part.shape, part.chunks, part.dtype.name, fill):
        raise Declined("it has changed since it was opened")
    return part


def _is_set(option: Any) -> bool:
    """zarr itself passes an empty list for no fields."""
    return not (option is None or (type(option) is list and not option))


def _afresh(node: Any, shares_attrs: bool) -> Any:
    """Makes a new object for the same array or group, as each look-up does."""
    fresh = object.__new__(type(node))
    (members := vars(fresh)).update(vars(node))
    for name in _ON_THE_WAY.intersection(members):
        if not (shares_attrs and name == "metadata"):
            members[name] = _afresh(members[name], shares_attrs)
    for name in _ATTRS.intersection(members):
        members[name] = pickle.loads(pickle.dumps(members[name]))
    return fresh


def _listing(group: Any) -> Any:
    """Gives a group's consolidated metadata, whose `attrs` zarr 3 shares between look-ups."""
    # zarr 2 has none, and takes an unknown attribute for the name of a member.
    metadata = group.metadata if hasattr(type(group), "metadata") else None
    return getattr(metadata, "consolidated_metadata", None)


def _can_be_renewed(member: Any, shares_attrs: bool) -> bool:
    if shares_attrs:
        return True
    if _listing(member) is not None:  # Each look-up reads a listing of its own.
        return False
    attrs = member.attrs.asdict()
    others = _afresh(member, False).attrs.asdict()
    mutable = (key for key, value in attrs.items() if isinstance(value, list | dict))
    return attrs is not others and not any(attrs[key] is others[key] for key in mutable)


class _Member(NamedTuple):
    """Holds what a look-up gave. The user only ever gets copies of it."""

    node: Any
    versions: list[tuple[str, int]]  # Of the files that it was read from.
    held: object  # It keeps the ids in the key their objects' own.


class _Known:
    """Holds one of the user's arrays, so that its id stays its own."""

    def __init__(self, array: Any, selector: Selector | None) -> None:
        self.array, self.selector = array, selector
        self.is_fortran = selector is not None and array.order == "F"


class _Pass:
    def __init__(self, shared: SharedReads, reporter: Reporter) -> None:
        self._server, self._reporter = array_reads.Server(shared, reporter), reporter
        self._store = LocalStore()
        self._by_id: dict[int, _Known] = {}
        self._by_folder: dict[str, tuple[object, Part, Selector]] = {}
        self._refusals: dict[object, str] = {}  # They spare a look at the folder for each sample.
        self._members: dict[object, _Member] = {}
        self._originals: dict[int, tuple[Any, object]] = {}  # The key is a live copy's id.
        self._has_written = False
        self._watch: PatchWatch | None = None
        self._patch: str | None = None

    def _is_off(self) -> bool:
        """A worker_init_fn or the dataset may patch zarr at any time."""
        if self._watch is None or self._watch.has_changed():
            watch = PatchWatch()
            kinds = ((find("zarr", path), names) for path, names in _READ_THROUGH.items())
            found = [watch.patched(kind, *names) for kind, names in kinds if kind]
            self._patch, self._watch = next(filter(None, found), None), watch
            if self._patch:
                self._reporter.gave_way(self._patch)
        return self._reporter.is_off or self._patch is not None

    def _selector(self, array: Any) -> Selector:
        if (folder := zarr_format.folder_of(array)) is None:
            raise Declined(f"it is in a {type(array.store).__name__}, or is a view")
        config = getattr(getattr(array, "_async_array", None), "config", None)
        if getattr(array, "synchronizer", None) or not getattr(config, "read_missing_chunks", True):
            raise Declined("it has a synchronizer, or refuses missing chunks")
        if array.dtype.kind not in "biufc":
            raise Declined("its elements are not plain numbers")
        folder, form = system.whole_path(folder), (array.dtype, _form(array))
        known = self._by_folder.get(folder)
        if not (known and known[0] == form and known[1].is_current()):
            decline_if(self._refusals.get((folder, form)))
            try:
                part = _describe(array, folder, self._store)
            except Declined as why:
                self._refusals[folder, form] = str(why)
                raise
            if not passes_fixed_cases(_agrees_on_fixed_cases, self._reporter):
                raise Declined("its self-check failed")
            files = _core.LibraryFiles(os.fsencode(part.file), part.version)
            selector = self._server.selector(part, part.chunk_map(files), array.dtype)
            known = self._by_folder[folder] = form, part, selector
        return known[2]

    def _meet(self, array: Any) -> _Known:
        for memory in (self._by_id, self._by_folder, self._refusals):
            if len(memory) > REMEMBERED:
                memory.clear()
        self._by_id[id(array)] = _Known(array, None)  # It stays so if anything fails.
        try:
            self._by_id[id(array)] = _Known(array, self._selector(array))
        except Declined as why:
            self._reporter.gave_way(f"{array.basename or 'an array'} is left to zarr: {why}")
        return self._by_id[id(array)]

    def reading(self, rules: Rules) -> Callable[..., Any]:
        original, reporter = getattr(zarr.Array, rules.name), self._reporter

        @functools.wraps(original)
        def read(array: Any, *args: Any, **options: Any) -> Any:
            if self._has_written or _checking.is_under_way or self._is_off():
                return original(array, *args, **options)
            if (
                len(args) != 1
                or type(array) is not zarr.Array
                or any(map(_is_set, options.values()))
            ):
                reporter.gave_way("a read is of a subclass, of fields, or into a buffer")
            else:
                known = None
                try:
                    same = self._originals.get(id(array), (array,))[0]
                    known = self._by_id.get(id(same)) or self._meet(same)
                    if known.selector is not None:
                        by_zarr = functools.partial(_by_zarr, original, array, *args, **options)
                        values = self._server.read(known.selector, args[0], rules, by_zarr)
                        if values is not None:
                            is_turned = known.is_fortran and values.ndim
                            return np.asfortranarray(values) if is_turned else values
                except ERRORS as error:
                    reporter.gave_way(f"a read failed with {type(error).__name__}")
                    if known is not None:  # It changed, or is damaged. zarr decides what is seen.
                        known.selector = None
            return original(array, *args, **options)

        return read

    def writing(self, name: str) -> Callable[..., Any]:
        original = getattr(zarr.Array, name)

        @functools.wraps(original)
        def write(array: Any, *args: Any, **options: Any) -> Any:
            # A chunk that is rewritten within one tick of the clock may look unchanged.
            if zarr_format.folder_of(array) is not None and not _checking.is_under_way:
                self._has_written = True
                self._reporter.gave_way("the dataset writes to a zarr array")
            return original(array, *args, **options)

        return write

    def _hand_out(self, node: Any, shares_attrs: bool) -> Any:
        fresh, originals = _afresh(node, shares_attrs), self._originals
        key = id(fresh)
        originals[key] = node, weakref.ref(fresh, lambda _: originals.pop(key, None))
        return fresh

    def looking_up(self) -> Callable[..., Any]:
        original, version = zarr.Group.__getitem__, self._store.version

        @functools.wraps(original)
        def getitem(group: Any, name: Any) -> Any:
            if type(group) is not zarr.Group or type(name) is not str or self._is_off():
                return original(group, name)
            versions, store, listing = [], group.store, _listing(group)
            key, is_listed = (id(store), id(listing), group.path, name), listing is not None
            with contextlib.suppress(*ERRORS):
                known = self._members.get(key) if group.read_only else None
                if known and all(version(file) == before for file, before in known.versions):
                    return self._hand_out(known.node, is_listed)
                if group.read_only and name[:1] != "/" and (folder := zarr_format.folder_of(group)):
                    files = [f"{folder}/{name}/{base}" for base in _FILES_OF_A_NODE]
                    versions = [(file, version(file)) for file in files]
            node = original(group, name)
            with contextlib.suppress(AttributeError, *ERRORS):
                if any(found for _, found in versions) and _can_be_renewed(node, is_listed):
                    if len(self._members) > REMEMBERED:
                        self._members.clear()
                    is_v3 = versions[0][1] != 0
                    watched = (
                        [versions[0]]
                        if is_v3
                        else [v for v in versions[1:3] if v[1]] + versions[3:]
                    )
                    fresh = self._hand_out(node, is_listed)
                    self._members[key] = _Member(node, watched, (store, listing))
                    return fresh
            return node

        return getitem


class _Checking(threading.local):
    is_under_way = False  # Then zarr's methods, which call each other, are all its own.


_checking = _Checking()


def _by_zarr(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    before, _checking.is_under_way = _checking.is_under_way, True
    try:
        return method(*args, **options)
    finally:
        _checking.is_under_way = before


def _agrees_on_fixed_cases() -> bool:
    values = np.arange(60, dtype="f4").reshape(10, 3, 2)
    keys = [(-1,), (slice(3, 9),), (5, ...), (2, slice(None, None, 2), [1, 0])]

    def agrees(folder: str) -> bool:
        """Its part is gone when it returns, and with that the last handle on a file."""
        array = zarr.open_array(folder, mode="w", shape=values.shape, chunks=(4, 3, 2), dtype="f4")
        _by_zarr(array.__setitem__, slice(8), values[:8])  # The last chunk stays unwritten.
        by_zarr = functools.partial(_by_zarr, array.__getitem__)
        with contextlib.suppress(Declined):  # Such an array is left to zarr.
            return array_reads.agrees(
                _describe(array, folder, LocalStore()), keys, _READS[0], by_zarr
            )
        return True

    with tempfile.TemporaryDirectory() as folder:
        return agrees(folder)


@dataclass
class ZarrDecision(Decision):
    shared: SharedReads

    @contextlib.contextmanager
    def patches(self, reporter: Reporter) -> Iterator[None]:
        obstacle = patched_method(zarr.Array, *(rules.name for rules in _READS))
        if "gpu" in str(zarr.config.get("ndbuffer") if hasattr(zarr, "config") else ""):
            obstacle = "zarr is set to give arrays on the GPU"
        with contextlib.ExitStack() as stack:
            if obstacle:
                reporter.gave_way(obstacle)
            else:
                this_pass = _Pass(self.shared, reporter)
                methods = {rules.name: this_pass.reading(rules) for rules in _READS}
                methods |= {name: this_pass.writing(name) for name in _WRITES}
                stack.enter_context(replacing(zarr.Array, methods))
                if not patched_method(zarr.Group, "__getitem__"):
                    look_up = {"__getitem__": this_pass.looking_up()}
                    stack.enter_context(replacing(zarr.Group, look_up))
            yield


def _holds_arrays(survey: Survey) -> bool:
    return bool(survey.held(*_KINDS))


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    if where.lane == "process":  # Also with no array in sight: a worker may open one by itself.
        shared = where.remembered(SharedReads)
        return ZarrDecision(shared, counters=shared.counters)
    if where.remembered(_holds_arrays, survey):
        raise Declined("zarr is patched only in worker processes")
    return None
