"""Walks an object graph into a Snapshot. It is an allow-list: anything else is a Doubt."""

import array
import datetime
import enum
import functools
import io
import logging
import operator
import os
import pathlib
import re
import struct
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.npyio import NpzFile

from fastloader.handles import hdf5
from fastloader.reuse import buffers, code, origin
from fastloader.reuse.origin import Origin
from fastloader.reuse.snapshot import Doubt, Identity, Scope, Snapshot

Visitor = Callable[[Snapshot, Any, str], None]

# Immutable, and told apart by their repr.
_VALUES = (
    *(np.bool_, np.number, np.character, np.datetime64, np.timedelta64, np.dtype, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
)
# Without state that shows in a sample.
_FIXED = (
    *(type(threading.Lock()), type(threading.RLock()), re.Pattern, struct.Struct, np.ufunc),
    *(operator.itemgetter, operator.attrgetter, types.GenericAlias, types.UnionType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, type(NotImplemented)),
    type(vars(namedtuple("Pair", "first"))["first"]),
)
# Their instances live in shared memory, or are only annotations.
_FIXED_MODULES = ("multiprocessing.sharedctypes", "multiprocessing.synchronize", "typing")
_CACHED_FUNCTION = type(functools.lru_cache(print))


def take_snapshot(roots: Mapping[str, object], scope: Scope) -> Snapshot:
    """Raises Doubt."""
    snapshot = Snapshot(scope)
    label = "the dataset"
    try:
        snapshot.hold("", "attributes", [*roots, *roots.values()])
        while snapshot.to_visit:
            node, label, snapshot.restorable = snapshot.to_visit.popleft()
            try:
                _visit(snapshot, node, label)
            except Doubt:
                if not scope.skips_excess:
                    raise
    except Exception as error:
        if scope.skips_excess:
            return snapshot
        text = str(error) if isinstance(error, Doubt) else f"{label} cannot be examined ({error!r})"
        raise Doubt(text, snapshot.references) from None
    return snapshot


def _visit(snapshot: Snapshot, node: Any, label: str) -> None:
    kind = type(node)
    if kind in _EXACT:
        if snapshot.scope.follows_code or kind not in _CODE:
            _EXACT[kind](snapshot, node, label)
    elif issubclass(kind, type | types.ModuleType):
        if snapshot.scope.follows_code:
            visit = code.visit_class if issubclass(kind, type) else code.visit_module
            visit(snapshot, node, label)
    elif _is_fixed(node, kind):
        snapshot.note(label, Identity(node))
    elif issubclass(kind, _VALUES) and origin.of_class(kind) is Origin.TRUSTED:
        snapshot.note(label, (kind, node.tobytes() if isinstance(node, np.generic) else node))
    elif issubclass(kind, logging.Logger):
        snapshot.probe(label, lambda: (node.level, node.disabled, [*map(id, node.handlers)]))
    elif hdf5.is_handle(node) or kind is NpzFile:
        _visit_open_file(snapshot, node, label)
    elif hasattr(kind, "_reuse_state"):
        _visit_own(snapshot, node, label)
    else:
        _visit_instance(snapshot, node, label)


def _is_fixed(node: Any, kind: type) -> bool:
    if issubclass(kind, _FIXED) or kind is object or origin.module_of(kind) in _FIXED_MODULES:
        return True
    if origin.module_of(kind).startswith("ctypes"):
        return hasattr(node, "_wrapper")  # What multiprocessing's RawValue and RawArray carry.
    return any(node is known for known in (os.environ, sys.stdout, sys.stderr))


def _visit_open_file(snapshot: Snapshot, handle: Any, label: str) -> None:
    """The file's own changes are seen through its descriptor: see descriptors.py."""
    if not snapshot.scope.doubts_libraries and snapshot.scope.follows_code:
        raise Doubt(f"{label} is a file that a module keeps open")
    snapshot.note(label, Identity(handle))
    if type(handle) is NpzFile:
        snapshot.probe(label, lambda: handle.zip is None)
    elif handle.id and not hdf5.reads_plain_file(handle):
        raise Doubt(f"{label} is an HDF5 file opened with another driver")
    else:
        snapshot.probe(label, lambda: hdf5.state(handle))


def _visit_own(snapshot: Snapshot, node: Any, label: str) -> None:
    """An object of fastloader's says itself what matters in it."""
    if origin.of_class(type(node)) is not Origin.TRUSTED and snapshot.scope.doubts_libraries:
        raise Doubt(f"{label} is a subclass whose attributes cannot be told from fastloader's")
    signature, children = node._reuse_state()
    snapshot.note(label, Identity(node))
    snapshot.note(label, signature)
    snapshot.hold(label, "parts", children)
    members = getattr(node, "__dict__", {})
    # Its private attributes are caches. A public one may be assigned, as on any dataset.
    snapshot.track(label, "attributes", lambda: _public_items(members))


def _public_items(members: dict[str, Any]) -> list[Any]:
    names = [name for name in members if not name.startswith("_")]
    return [*names, *[members[name] for name in names]]


def _visit_instance(snapshot: Snapshot, node: Any, label: str) -> None:
    kind = type(node)
    base = next(
        base for base in kind.__mro__ if base in _BASES or not origin.is_written_in_python(base)
    )
    if base not in _BASES:
        _visit_opaque(snapshot, node, label)
        return
    if origin.of_class(kind) is Origin.LIBRARY:
        code.pass_over_library(snapshot, kind.__module__, label)
        snapshot.restorable = False
    has_dict = any("__dict__" in vars(parent) for parent in kind.__mro__)
    members = object.__getattribute__(node, "__dict__") if has_dict else None
    snapshot.track(label, "parts", lambda: [type(node)])
    if members is not None:
        snapshot.probe(label, lambda: object.__getattribute__(node, "__dict__") is members)
        _track_mapping(snapshot, members, label, "attributes")
    if not issubclass(kind, enum.Enum):
        _track_slots(snapshot, node, label)
    _BASES[base](snapshot, node, label)


def _visit_opaque(snapshot: Snapshot, node: Any, label: str) -> None:
    kind = type(node)
    if callable(node) and hasattr(node, "__qualname__") and "weak" not in origin.module_of(kind):
        _visit_compiled_function(snapshot, node, label)
    elif (
        snapshot.scope.doubts_libraries or hasattr(kind, "__next__") or issubclass(kind, _STATEFUL)
    ):
        raise Doubt(f"{label} is a {kind.__qualname__}, whose state cannot be seen")


def _visit_compiled_function(snapshot: Snapshot, function: Any, label: str) -> None:
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, types.ModuleType):
        snapshot.hold(label, "parts", [function.__name__, owner])
        return
    snapshot.note(label, Identity(function))
    module_name = getattr(function, "__module__", None) or "builtins"
    if origin.of_module(module_name) is not Origin.TRUSTED:
        code.pass_over_library(snapshot, module_name, label)


def _visit_cached_function(snapshot: Snapshot, function: Any, label: str) -> None:
    snapshot.hold(label, "parts", [function.__wrapped__])
    if origin.of_module(function.__module__) is not Origin.USER:
        return
    if function.cache_info().currsize:
        raise Doubt(f"{label} has cached results, which cannot be seen")
    snapshot.probe(label, function.cache_info, lambda _: function.cache_clear())


def _track_slots(snapshot: Snapshot, node: Any, label: str) -> None:
    slots = [
        member
        for parent in type(node).__mro__
        if "__slots__" in vars(parent)
        for member in vars(parent).values()
        if type(member) is types.MemberDescriptorType
    ]
    if not slots:
        return
    names = [slot.__name__ for slot in slots]

    def value(slot: Any) -> Any:
        try:
            return slot.__get__(node)
        except AttributeError:
            return slot  # Stands for "not set".

    def write(saved: list[Any]) -> None:
        for slot, wanted in zip(slots, saved[len(slots) :], strict=True):
            if wanted is not slot:
                slot.__set__(node, wanted)
            elif value(slot) is not slot:
                slot.__delete__(node)

    snapshot.track(label, "attributes", lambda: [*names, *map(value, slots)], write)


def _track_mapping(snapshot: Snapshot, mapping: Any, label: str, kind: str = "dict") -> None:
    # The base's own methods: a subclass's may do anything.
    base: Any = OrderedDict if issubclass(type(mapping), OrderedDict) else dict

    def write(saved: list[Any]) -> None:
        half = len(saved) // 2
        base.clear(mapping)
        for key, value in zip(saved[:half], saved[half:], strict=True):
            base.__setitem__(mapping, key, value)

    if snapshot.fits(label, 2 * dict.__len__(mapping)):
        snapshot.track(label, kind, lambda: [*base.keys(mapping), *base.values(mapping)], write)


def _visit_defaultdict(snapshot: Snapshot, mapping: Any, label: str) -> None:
    snapshot.track(label, "parts", lambda: [mapping.default_factory])
    _track_mapping(snapshot, mapping, label)


def _collection(base: Any, fill: Any = None) -> Visitor:
    """The visitor of a sequence or set. `fill` refills an emptied one, if it is mutable."""

    def visit(snapshot: Snapshot, node: Any, label: str) -> None:
        def write(saved: list[Any]) -> None:
            base.clear(node)
            fill(node, saved)

        if not snapshot.fits(label, base.__len__(node)):
            return
        if fill is None:
            snapshot.hold(label, base.__name__, list(base.__iter__(node)))
        else:
            snapshot.track(label, base.__name__, lambda: list(base.__iter__(node)), write)

    return visit


def _visit_deque(snapshot: Snapshot, node: Any, label: str) -> None:
    snapshot.note(label, node.maxlen)
    _collection(deque, deque.extend)(snapshot, node, label)


def _parts(*names: str) -> Visitor:
    """The visitor of an immutable object that holds only these attributes."""
    return lambda snapshot, node, label: snapshot.hold(
        label, "parts", [type(node).__name__, *[getattr(node, name) for name in names]]
    )


def _scalar(base: Any) -> Visitor:
    return lambda snapshot, node, label: snapshot.note(label, base.__repr__(node))


_CONTAINERS: dict[type, Visitor] = {
    dict: _track_mapping,
    OrderedDict: _track_mapping,
    defaultdict: _visit_defaultdict,
    list: _collection(list, list.extend),
    set: _collection(set, set.update),
    deque: _visit_deque,
    tuple: _collection(tuple),
    frozenset: _collection(frozenset),
    bytearray: buffers.visit_bytes,
    array.array: buffers.visit_bytes,
    np.ndarray: buffers.visit_array,
}
# What an instance of a Python class may be built on.
_BASES: dict[type, Visitor] = {
    **_CONTAINERS,
    **{base: _scalar(base) for base in (int, float, str, bytes)},
    object: lambda *_: None,
    types.SimpleNamespace: lambda *_: None,
    torch.Tensor: buffers.visit_tensor,
}
_CODE = (types.FunctionType, types.CellType, _CACHED_FUNCTION)
_STATEFUL = (threading.local, io.IOBase, np.random.BitGenerator, *buffers.GENERATORS)
_EXACT: dict[type, Visitor] = {
    **_CONTAINERS,
    **dict.fromkeys(buffers.GENERATORS, buffers.visit_generator),
    np.memmap: buffers.visit_array,
    torch.Size: _collection(tuple),
    slice: _parts("start", "stop", "step"),
    functools.partial: _parts("func", "args", "keywords"),
    property: _parts("fget", "fset", "fdel"),
    staticmethod: _parts("__func__"),
    classmethod: _parts("__func__"),
    types.MethodType: _parts("__func__", "__self__"),
    types.FunctionType: code.visit_function,
    types.CellType: code.visit_cell,
    _CACHED_FUNCTION: _visit_cached_function,
}
