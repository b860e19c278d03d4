"""Walks an object graph into a Snapshot. It is an allow-list: anything else is a concern."""

import array
import contextvars
import datetime
import decimal
import functools
import gc
import io
import itertools
import logging
import mmap
import operator
import os
import pathlib
import random
import re
import struct
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.npyio import NpzFile

from fastloader._core import Aspect, Tape, TypeLayout
from fastloader.compat import cpython
from fastloader.handles import hdf5
from fastloader.reuse import adapters, buffers, code, files, generators, names, origin
from fastloader.reuse.libraries import BY_VALUE, TRUSTED
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import (
    MISSING,
    Identity,
    Scope,
    Snapshot,
    Spot,
    Uncomparable,
    Visitor,
    Weight,
    pairs,
    refill,
    slots_of,
)

_VISIT_S, _NAME_S = 8e-6, 3e-6

# They cannot change, or have no state that shows in a sample.
_CONSTANTS = (
    *(np.bool_, np.number, np.character, np.datetime64, np.timedelta64, np.dtype, range, complex),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone, decimal.Decimal),
    *(type(threading.RLock()), re.Pattern, struct.Struct),
    *(operator.attrgetter, types.GenericAlias, types.UnionType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, type(NotImplemented), type(...)),
    *(type(vars(namedtuple("Pair", "first"))["first"]), type(os.environ), random.SystemRandom),
    *(types.CodeType, threading.Thread),  # No thread lives on in a fork.
)
# Their instances live in shared memory.
_SHARED_MODULES = ("multiprocessing.sharedctypes", "multiprocessing.synchronize")
# Through these, another process has a say in what a dataset gives.
_CHANNEL_MODULES = tuple(f"multiprocessing.{it}" for it in ("managers", "queues", "connection"))
_STATEFUL = (io.IOBase, np.random.Generator, *generators.TYPES)
_LOGGING_PARTS: tuple[str, ...] = (
    "level",
    "disabled",
    "propagate",
    "parent",
    "filters",
    "handlers",
)
_LOGGING_PARTS += ("formatter", "buffer", "_fmt", "datefmt")
_CODE = (type, types.ModuleType, types.FunctionType)


def take_snapshot(roots: Mapping[str, object], scope: Scope) -> Snapshot:
    """Raises Uncomparable if the roots themselves lead to what cannot be compared."""
    snapshot = Snapshot(scope, functools.partial(_layout_of, scope))
    entry = snapshot.add_roots(roots)
    snapshot.data_entries = _walk_objects(snapshot)
    if not (scope.is_lenient or scope.by_value):
        snapshot.reach(entry)
        raise_if_unseen(snapshot)
    walk_on(snapshot)
    return snapshot


def raise_if_unseen(snapshot: Snapshot) -> None:
    if snapshot.unseen:
        uncomparable = Uncomparable(snapshot.unseen)
        uncomparable.cost_s = snapshot.tape.cost_s
        raise uncomparable


def walk_on(snapshot: Snapshot) -> None:
    """Record all that the latest entries lead to."""
    _walk_objects(snapshot)
    while snapshot.unread:
        # Breadth first, so that if the budget runs out, it does so far from the job's own code.
        functions, snapshot.unread = snapshot.unread, []
        for function in functions:
            for space, key in names.mentioned(function.__code__, function.__globals__, snapshot):
                if key != names.WHOLE and snapshot.tape.spend(_NAME_S, 0):
                    code.add_name(snapshot, space, key)
        _walk_objects(snapshot)
    snapshot.scratch.clear()


def _walk_objects(snapshot: Snapshot) -> int:
    """Data comes before code. Returns how many entries there were when it came to code."""
    tape, data_entries = snapshot.tape, None
    postponed: list[int] = []
    while (nodes := tape.advance()) or postponed:
        if not nodes:
            nodes, postponed, data_entries = postponed, [], data_entries or len(tape)
        for node in nodes:
            if data_entries is None and issubclass(tape.type_at(node), _CODE):
                postponed.append(node)
            else:
                _visit(Spot(snapshot, node), tape.at(node))
    return data_entries or len(tape)


def _visit(spot: Spot, node: Any) -> None:
    try:
        spot.spend(_VISIT_S)
        visitor = _treatment(spot.scope, type(node)).visitor
        assert visitor is not None
        visitor(spot, node)
    except Uncomparable as uncomparable:
        spot.concern(Weight.UNSEEN, str(uncomparable))
    except Exception as error:
        spot.concern(Weight.UNSEEN, f"cannot be examined ({error!r})")


class _Treatment(NamedTuple):
    """Of a type's instances."""

    visitor: Visitor | None = None
    content: Aspect | None = None
    is_instance: bool = False  # Its class, attributes and slots are followed.


_CONSTANT = _Treatment()
_treatments: "weakref.WeakKeyDictionary[type, _Treatment]" = weakref.WeakKeyDictionary()


def _layout_of(scope: Scope, kind: type) -> TypeLayout:
    visitor, content, is_instance = treatment = _treatment(scope, kind)
    return TypeLayout(
        is_constant=treatment is _CONSTANT,
        is_instance=is_instance,
        has_dict=is_instance and kind.__dictoffset__ != 0,
        is_visited=visitor is not None,
        content=content,
        slots=slots_of(kind) if is_instance else (),
    )


def _treatment(scope: Scope, kind: type) -> _Treatment:
    for base in kind.__mro__ if scope.by_value and not slots_of(kind) else ():
        if adapter := BY_VALUE.get(f"{base.__module__}.{base.__name__}"):
            return _Treatment(adapter)
    try:
        return _treatments.get(kind) or _treatments.setdefault(kind, _choose_treatment(kind))
    except Exception:  # Its metaclass has made it unhashable, or raises for a missing attribute.
        return _Treatment(_visit_opaque)


def _choose_treatment(kind: type) -> _Treatment:
    if kind in _EXACT:
        return _EXACT[kind]
    if issubclass(kind, type | types.ModuleType):
        return _Treatment(code.visit_class if issubclass(kind, type) else code.visit_module)
    is_trusted = origin.of_class(kind) is CodeOwner.TRUSTED
    if kind is object or origin.module_of(kind) == "typing":
        return _CONSTANT
    is_record = issubclass(kind, tuple) and hasattr(kind, "n_sequence_fields")  # As os.stat gives.
    if is_trusted and (is_record or issubclass(kind, _CONSTANTS)):
        return _CONSTANT
    if origin.module_of(kind) in _SHARED_MODULES or origin.module_of(kind).startswith("ctypes"):
        return _Treatment(_visit_shared)
    if issubclass(kind, logging.Logger | logging.Handler | logging.Formatter):
        return _Treatment(_visit_logging)
    if hdf5.is_handle_type(kind) or kind is NpzFile:
        return _Treatment(files.visit_handle)
    if hasattr(kind, "_reuse_state"):
        return _Treatment(_visit_own)
    treatment = _treatment_by_base(kind, is_trusted)
    if treatment.visitor is None and any(it.__module__ in _CHANNEL_MODULES for it in kind.__mro__):
        return treatment._replace(visitor=_visit_channel)
    if not is_trusted and treatment.visitor is None and hasattr(kind, "__del__"):
        return treatment._replace(visitor=_visit_finalized)
    return treatment


def _treatment_by_base(kind: type, is_trusted: bool) -> _Treatment:
    """The nearest base that is known decides."""
    # An adapter speaks for its library's own classes. A subclass of the user's may hold more.
    for base in kind.__mro__ if is_trusted else ():
        for package, library in TRUSTED.items():
            adapter = library.adapters.get(base.__name__)
            if adapter and _belongs_to(base, package):
                return _CONSTANT if adapter is adapters.visit_constant else _Treatment(adapter)
    if issubclass(kind, BaseException):  # As libraries keep for an import that failed.
        return _Treatment(_parts("args"), is_instance=True)
    if is_trusted and issubclass(kind, np.random.BitGenerator):
        return _Treatment(generators.visit)
    base = next(
        base for base in kind.__mro__ if base in _BASES or not origin.is_written_in_python(base)
    )
    return _BASES[base]._replace(is_instance=True) if base in _BASES else _Treatment(_visit_opaque)


def _belongs_to(kind: type, package: str) -> bool:
    if kind.__module__ == "builtins":  # LMDB's types name no module.
        return getattr(sys.modules.get(package), "__dict__", {}).get(kind.__name__) is kind
    return origin.package_of(kind.__module__) == package


def _visit_finalized(spot: Spot, _: object) -> None:
    if spot.scope.is_spawned:
        spot.concern(Weight.TRACE, "has a __del__, which runs when the worker exits")


def _visit_channel(spot: Spot, _: object) -> None:
    if spot.scope.by_value:
        raise spot.uncomparable("is a channel to another process")


def _visit_shared(spot: Spot, node: Any) -> None:
    if not (origin.module_of(type(node)) in _SHARED_MODULES or cpython.is_shared_value(node)):
        _visit_opaque(spot, node)
    elif not spot.scope.by_value:
        spot.probe(Identity)
    elif hasattr(node, "get_obj"):
        spot.track(lambda it: [it.get_obj()])
    elif hasattr(node, "is_set"):
        spot.probe(lambda it: it.is_set(), is_shared=True)


def _visit_lock(spot: Spot, _: object) -> None:
    if spot.snapshot.is_for_user:  # A known library gives its own back.
        spot.probe(lambda it: it.locked())


def _visit_logging(spot: Spot, _: object) -> None:
    """Of a logger, a handler or a formatter, without caches, locks and the insides of streams."""
    if spot.scope.by_value:  # Each rank logs in its own way, and no sample can tell.
        return
    spot.probe(lambda it: id(vars(it).get("stream")))
    spot.track(lambda it: [*map(vars(it).get, _LOGGING_PARTS)], flags=Tape.TRUSTED)


def _is_standard_stream(node: object) -> bool:
    return node is sys.stdout or node is sys.stderr


def _visit_stream(spot: Spot, stream: Any) -> None:
    if _is_standard_stream(stream):
        spot.probe(Identity)
    else:
        files.visit_stream(spot, stream)


def _visit_own(spot: Spot, node: Any) -> None:
    """An object of fastloader's says itself what matters in it."""
    if origin.of_class(type(node)) is not CodeOwner.TRUSTED:
        spot.concern(Weight.UNSEEN, "is a subclass whose attributes cannot be told from ours")
    spot.probe(Identity)
    # A worker's reading changes none of this, and asking again would have it look at every file.
    if spot.scope.minds_files:
        spot.probe(lambda it: it._reuse_state()[0], flags=Tape.PARENT_ONLY)
    if node._reuse_state()[1]:
        spot.track(lambda it: it._reuse_state()[1], flags=Tape.PARENT_ONLY)
    # Its private attributes are caches. A public one may be assigned, as on any dataset.
    spot.track(_public_items, layout="attributes")


def _public_items(node: Any) -> list[Any]:
    members = getattr(node, "__dict__", {})
    public = [name for name in members if not name.startswith("_")]
    return [*public, *[members[name] for name in public]]


def _visit_ufunc(spot: Spot, ufunc: np.ufunc) -> None:
    if ufunc.__name__.endswith("(vectorized)"):  # frompyfunc has made it of a Python function.
        spot.probe(lambda it: (it.nin, it.nout))
        spot.track(lambda it: [each for each in gc.get_referents(it) if type(each) is not dict])
    else:
        spot.pin()


def _visit_opaque(spot: Spot, node: Any) -> None:
    kind = type(node)
    if _is_standard_stream(node):
        spot.probe(Identity)
    elif callable(node) and hasattr(node, "__qualname__") and "weak" not in origin.module_of(kind):
        code.visit_compiled_function(spot, node)
    else:
        has_state = hasattr(kind, "__next__") or issubclass(kind, _STATEFUL)
        weight = Weight.UNSEEN if has_state else Weight.OPAQUE
        spot.concern(weight, f"is a {kind.__qualname__}, whose state cannot be seen")


def _fill_in_order(mapping: Any, saved: list[Any]) -> None:
    for key, value in pairs(saved):
        OrderedDict.__setitem__(mapping, key, value)


def _visit_ordered_dict(spot: Spot, mapping: Any) -> None:
    spot.spend(dict.__len__(mapping) * 100e-9)
    spot.track(
        lambda it: [*OrderedDict.keys(it), *OrderedDict.values(it)] if dict.__len__(it) else (),
        refill(OrderedDict, _fill_in_order),
        "dict",
    )


def _visit_deque(spot: Spot, queue: Any) -> None:
    spot.spend(deque.__len__(queue) * 20e-9)
    spot.probe(lambda it: it.maxlen)
    spot.track(lambda it: [*deque.__iter__(it)], refill(deque, deque.extend), "list")


def _parts(*attributes: str) -> Visitor:
    """The visitor of an object that holds only these attributes."""
    return lambda spot, _: spot.track(lambda it: [getattr(it, name) for name in attributes])


def _scalar(base: Any) -> _Treatment:
    return _Treatment(lambda spot, _: spot.probe(base.__repr__))


# What an instance of a Python class may be built on.
_BASES: dict[type, _Treatment] = {
    dict: _Treatment(content=Aspect.DICT),
    defaultdict: _Treatment(_parts("default_factory"), Aspect.DICT),
    OrderedDict: _Treatment(_visit_ordered_dict),
    list: _Treatment(content=Aspect.LIST),
    tuple: _Treatment(content=Aspect.TUPLE),
    set: _Treatment(content=Aspect.SET),
    frozenset: _Treatment(content=Aspect.SET),
    deque: _Treatment(_visit_deque),
    bytearray: _Treatment(buffers.visit_bytes),
    array.array: _Treatment(buffers.visit_bytes),
    np.ndarray: _Treatment(buffers.visit_array),
    torch.Tensor: _Treatment(buffers.visit_tensor),
    property: _Treatment(_parts("fget", "fset", "fdel")),
    **dict.fromkeys((staticmethod, classmethod), _Treatment(_parts("__func__"))),
    functools.partial: _Treatment(_parts("func", "args", "keywords")),
    **dict.fromkeys(generators.TYPES, _Treatment(generators.visit)),
    **{base: _scalar(base) for base in (int, float, str, bytes)},
    weakref.ref: _Treatment(lambda spot, _: spot.track(lambda it: [weakref.ref.__call__(it)])),
    threading.local: _Treatment(_parts("__dict__")),  # That of the calling thread.
    types.SimpleNamespace: _Treatment(),
    object: _Treatment(),
}
_EXACT: dict[type, _Treatment] = {
    **{
        base: _BASES[base]
        for base in (
            *(dict, defaultdict, OrderedDict, list, tuple, set, frozenset, deque, bytearray),
            *(array.array, np.ndarray, property, weakref.ref, threading.local),
            *(staticmethod, classmethod, *generators.TYPES),
        )
    },
    **dict.fromkeys(
        (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper),
        _Treatment(_visit_stream),
    ),
    **dict.fromkeys((io.BytesIO, io.StringIO), _Treatment(files.visit_memory_stream)),
    np.random.Generator: _Treatment(generators.visit_numpy_generator),
    np.memmap: _BASES[np.ndarray],
    mmap.mmap: _Treatment(buffers.visit_mmap),
    np.ufunc: _Treatment(_visit_ufunc),
    operator.itemgetter: _Treatment(lambda spot, _: spot.track(lambda it: [*it.__reduce__()[1]])),
    threading.Thread: _Treatment(lambda spot, _: spot.track(_public_items, layout="attributes")),
    torch.Size: _BASES[tuple],
    slice: _Treatment(_parts("start", "stop", "step")),
    contextvars.ContextVar: _Treatment(lambda spot, _: spot.track(lambda it: [it.get(MISSING)])),
    type(threading.Lock()): _Treatment(_visit_lock),
    itertools.count: _scalar(itertools.count),
    types.MappingProxyType: _Treatment(lambda spot, _: spot.track(gc.get_referents)),
    types.MethodType: _Treatment(_parts("__func__", "__self__")),
    types.FunctionType: _Treatment(code.visit_function),
    types.CellType: _Treatment(content=Aspect.CELL),
    origin.CACHED_FUNCTION: _Treatment(code.visit_cached_function),
}
