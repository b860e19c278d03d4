"""Sees draws from the global generators, and from those in a library's modules and classes."""

import dataclasses
from collections.abc import Iterable
from types import CodeType
from typing import Any

import numpy as np

from fastloader.compat.first_calls import Listening
from fastloader.randomness.generators import quick_states
from fastloader.reuse import code, generators, names
from fastloader.reuse.fingerprint import NEAR
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import Snapshot
from fastloader.reuse.walk import take_snapshot, walk_on

Function = tuple[CodeType, names.Namespace]

_NAMED = dataclasses.replace(NEAR, reads_code=False)


def _is_unknown(namespace: names.Namespace) -> bool:
    return names.owner_of(namespace) is not CodeOwner.TRUSTED


def _needs_watching(value: object) -> bool:
    kind = type(value)
    is_generator = kind in generators.TYPES or issubclass(kind, np.random.BitGenerator)
    return is_generator and not any(value is reseeded for reseeded in generators.RESEEDED)


class Draws:
    def __init__(self) -> None:
        self._states: tuple[object, ...] | None = None
        self._others: dict[int, Any] = {}  # By id.
        self._named: Snapshot | None = None  # It spares walking an object for each function.

    def note_states(self) -> None:
        self._states = self._states or quick_states(self._others.values())

    def forget_states(self) -> None:
        self._states = None

    def has_drawn(self) -> bool:
        if not (before := self._states):
            return False
        self._states = quick_states(self._others.values())
        return self._states != before

    def watch_what_it_names(self, function: CodeType, namespace: names.Namespace) -> None:
        """Call it before the function first runs."""
        with Listening(False):
            if _is_unknown(namespace):
                self._named = take_snapshot({}, _NAMED) if self._named is None else self._named
                self._watch([(function, namespace)], self._named)

    def watch_what_they_made(self, functions: Iterable[Function]) -> bool:
        """Returns whether there is a new generator, from which they may have drawn unseen."""
        self._named = None
        unknown = [it for it in functions if _is_unknown(it[1])]
        return bool(unknown) and self._watch(unknown, take_snapshot({}, _NAMED))

    def _watch(self, functions: Iterable[Function], snapshot: Snapshot) -> bool:
        start = len(snapshot.tape)
        for function, namespace in functions:
            for place in names.mentioned(function, namespace, snapshot):
                code.add_name(snapshot, *place)
        walk_on(snapshot)
        held = map(snapshot.object_of, range(start, len(snapshot.tape)))
        new = {id(it): it for it in held if _needs_watching(it) and id(it) not in self._others}
        self._others |= new
        if new and self._states:
            self._states += quick_states(new.values())[1:]
        return bool(new)
