"""Gives some objects, and the user's code in them, a number that is equal in every process.

An object whose content cannot be read gets a random mark instead, which only forks share.
"""

import os
import pathlib
import random
import re
import struct
import sys
import threading
import weakref
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from fastloader.handles import hdf5
from fastloader.handles.lazy import LazyHandle
from fastloader.handles.packed_list import PackedList
from fastloader.reuse import buffers, code, generators, origin
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import TOO_LARGE, Identity, Scope, Snapshot, Uncomparable, Weight
from fastloader.reuse.walk import take_snapshot

# The budget is far above a fork's, since it is weighed against loading a whole epoch.
BY_VALUE = Scope(2.0, most_nodes=2e6, by_value=True)
# It leaves out long containers and large buffers, and so can be checked for each batch.
NEAR = Scope(0.02, most_nodes=-1, is_lenient=True, minds_files=False, by_value=True)
_SCALARS = (str, bytes, int, float, bool, type(None))
_WITHOUT_CONTENT = (
    threading.Thread,
    type(threading.RLock()),
    random.SystemRandom,
    type(os.environ),
)


class _Mark:
    def __init__(self, target: object) -> None:
        self.identity, self.number = Identity(target), os.urandom(16)


_marks: weakref.WeakValueDictionary[int, _Mark] = weakref.WeakValueDictionary()


def _name_of(definition: Any) -> str:
    if issubclass(type(definition), ModuleType):
        return str(origin.members_of(definition).get("__name__"))
    named = definition if isinstance(definition, type | FunctionType) else type(definition)
    return f"{named.__module__}.{named.__qualname__}"


def _is_librarys_function(target: Any) -> bool:
    is_function = callable(target) and hasattr(target, "__qualname__")
    return is_function and origin.of_module(code.home_of(target)) is not CodeOwner.USER


class Fingerprint:
    """Raises Uncomparable. Keep the last one until the next is made, or the marks are others."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.snapshot = snapshot = take_snapshot(roots, BY_VALUE)
        self.marks: list[_Mark] = []
        self._sentinels: dict[int, int] = {}
        opaque = [self._place_of(snapshot.tape.at(node)) for node in _opaque_nodes(snapshot)]
        try:
            self.number: int = snapshot.tape.fingerprint(self._describe)
        except Exception as error:
            raise Uncomparable(f"a value cannot be examined ({error!r})") from None
        self.name = repr((self.number, opaque)).encode()

    def _describe(self, item: Any, is_value: bool) -> bytes:
        return ascii(self._content_of(item) if is_value else _name_of(item)).encode()

    def _content_of(self, item: Any) -> object:
        """Of a constant, or of what a visitor has read."""
        kind = type(item)
        if kind in _SCALARS:
            return item
        if isinstance(item, pathlib.PurePath):
            return kind.__name__, str(item)
        if isinstance(item, tuple | list | dict):
            return [*map(self._content_of, item.items() if isinstance(item, dict) else item)]
        if kind is frozenset:
            return sorted(ascii(self._content_of(member)) for member in item)
        if kind is CodeType:
            parts = item.co_code, item.co_names, item.co_varnames, item.co_freevars, item.co_consts
            counts = item.co_argcount, item.co_kwonlyargcount, item.co_flags
            return self._content_of(parts), counts, getattr(item, "co_exceptiontable", None)
        if kind is Identity:
            return self._place_of(item.target())
        if isinstance(item, np.generic):
            return item.dtype, item.tobytes()
        if isinstance(item, re.Pattern | struct.Struct):
            return (item.pattern, item.flags) if isinstance(item, re.Pattern) else item.format
        if kind is object:
            return "object", self._sentinels.setdefault(id(item), len(self._sentinels))
        if isinstance(item, _WITHOUT_CONTENT):
            return _name_of(item)
        # Arrow shortens what it prints.
        is_told_by_repr = not (callable(item) and hasattr(item, "__qualname__"))
        is_told_by_repr &= origin.package_of(origin.module_of(kind)) != "pyarrow"
        return (
            text
            if is_told_by_repr and " at 0x" not in (text := repr(item))
            else self._place_of(item)
        )

    def _place_of(self, target: Any) -> object:
        """Names an object that is compared by which one it is."""
        kind = type(target)
        if issubclass(kind, (type, ModuleType, LazyHandle, *generators.TYPES)):
            return _name_of(target)
        if kind is PackedList:
            return buffers.digest_buffer(target._content)
        if hdf5.is_handle(target) and target.id:
            return os.path.abspath(target.file.filename), target.name
        if kind is NpzFile and target.zip and target.zip.filename:
            return os.path.abspath(target.zip.filename)
        if target is sys.stdout or target is sys.stderr:
            return "a standard stream"
        if _is_librarys_function(target):
            return code.home_of(target), target.__qualname__
        mark = _marks.get(id(target))
        if mark is None or mark.identity != Identity(target):
            mark = _marks[id(target)] = _Mark(target)
        self.marks.append(mark)
        return mark.number


def _is_of_a_known_library(opaque: object) -> bool:
    """Those of its types that cannot change have rows. Many extensions' types name no module."""
    home = origin.module_of(type(opaque))
    is_code = callable(opaque) and hasattr(opaque, "__qualname__")
    return not is_code and home != "builtins" and origin.of_module(home) is CodeOwner.TRUSTED


def _opaque_nodes(snapshot: Snapshot) -> list[int]:
    """Lists the objects of unknown compiled code. Raises for one that is known to hide changes."""
    for entry in (0, *snapshot.names.values()):
        for node, is_strict in snapshot.tape.reach(entry, True):
            weight, predicate = snapshot.concerns.get(node, (Weight.UNSEEN, TOO_LARGE))
            is_users = is_strict and weight is Weight.OPAQUE
            if weight is Weight.UNSEEN or (
                is_users and _is_of_a_known_library(snapshot.tape.at(node))
            ):
                raise Uncomparable(f"{snapshot.label(node)} {predicate}")
    return [node for node, (weight, _) in snapshot.concerns.items() if weight is Weight.OPAQUE]
