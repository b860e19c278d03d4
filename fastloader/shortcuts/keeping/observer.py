"""Sees whether code draws a random number, or changes anything, while it makes a result.

A result for which it did neither depends only on its arguments, its code and its files.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from types import CodeType, ModuleType
from typing import TypeVar

import numpy as np
from numpy.lib.npyio import NpzFile

from fastloader._core import Aspect, CallLog, Tape
from fastloader.compat.first_calls import Listening
from fastloader.reuse import names, origin
from fastloader.reuse.fingerprint import BY_VALUE, NEAR
from fastloader.reuse.libraries import TRUSTED
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import Snapshot, pairs
from fastloader.reuse.walk import take_snapshot
from fastloader.shortcuts.keeping.draws import Draws

T = TypeVar("T")

DRAWS = "draws random numbers"
_ALL = dataclasses.replace(BY_VALUE, minds_files=False)
# The rest is checked for this share of the time, and more at first, when most changes show.
_SHARE_FOR_CHECKS, _FIRST_CHECKS_S = 1 / 30, 0.05

# These give another value in each worker or pass, without moving a generator that can be read.
_UNREPEATABLE = {"urandom", "getrandom", "initial_seed", "get_worker_info", "get_rank", "uuid4"}
_UNREPEATABLE |= {"setprofile"}  # What follows it is not seen.
_UNREPEATABLE |= {"fork_rng", *TRUSTED["cv2"].hidden_draws.split()} - {"randn"}
# Libraries call these for their logs and locks. In the user's code they may reach a sample.
_OF_THE_MOMENT = {"time", "time_ns", "perf_counter", "monotonic", "now", "today", "getpid"}
_OF_THE_MOMENT |= {"perf_counter_ns", "monotonic_ns", "seed", "randn", "getstate", "get_state"}
_OPEN_FILES = ("h5py", "lmdb", "netCDF4", "rasterio", "zarr")


def _is_open_file(value: object) -> bool:
    kind = type(value)
    is_lmdb = getattr(sys.modules.get("lmdb"), kind.__name__, None) is kind
    return (
        is_lmdb or kind in (np.memmap, NpzFile) or origin.package_of(kind.__module__) in _OPEN_FILES
    )


def _change_at(snapshot: Snapshot, entry: int) -> str | None:
    """Names the change, unless it is one that datasets make on first use and that cannot show."""
    label, holder = snapshot.entry_label(entry), snapshot.object_of(entry)
    aspect = snapshot.tape.aspect_of(entry)
    if aspect is Aspect.DICT:
        before = dict(pairs(snapshot.tape.items(entry, True)))
        changed = [key for key in {**before, **holder} if before.get(key) is not holder.get(key)]
        for key in changed:
            if before.get(key) is not None or not _is_open_file(holder[key]):
                is_attribute = type(key) is str and key.isidentifier()
                return f"{label}.{key}" if is_attribute else label
        if not changed:
            return label
    # transformers sets a tokenizer's padding anew for each call.
    elif not (
        aspect is Aspect.VALUE and origin.package_of(type(holder).__module__) == "tokenizers"
    ):
        return label
    snapshot.renew(entry)
    return None


def _first_change(snapshot: Snapshot, required_flags: int = 0) -> str | None:
    with Listening(False):
        found = (_change_at(snapshot, entry) for entry in snapshot.changes(0, required_flags))
        return next(filter(None, found), None)


def _is_users(namespace: names.Namespace) -> bool:
    return names.owner_of(namespace) is CodeOwner.USER


def _unseen_read(function: CodeType, namespace: names.Namespace, snapshot: Snapshot) -> str | None:
    """Finds how a function of the user's may get at a global that the snapshot has not recorded."""
    if "import_module" in function.co_names or names.reflection(function, namespace):
        return f"looks up modules in {function.co_name}"
    for space, key in names.mentioned(function, namespace, snapshot):
        if (id(space), key) not in snapshot.names and _is_users(space):
            if key == names.WHOLE:
                return "calls globals()"
            if key in space and not (callable(space[key]) or isinstance(space[key], ModuleType)):
                return f"gets at {names.title_of(space)}.{key} without naming it"
    return None


def _doubt_of(calls: CallLog, snapshot: Snapshot) -> str | None:
    for function, namespace in calls.functions:
        is_users = _is_users(namespace)
        # A branch that is rarely taken counts too.
        named = function.co_names if is_users else (function.co_name,)
        if found := _UNREPEATABLE.intersection(named):
            return f"calls {min(found)}()"
        if is_users and (how := _unseen_read(function, namespace, snapshot)):
            return f"{how}, so its changes cannot be seen"
    for name, caller in sorted(calls.compiled):
        is_users = origin.of_module(caller) is CodeOwner.USER
        if name in _UNREPEATABLE or (is_users and name in _OF_THE_MOMENT):
            return f"calls {name}()"
    return None


class Observer:
    """Watches some objects, the user's code in them, and the generators, from when it is made."""

    def __init__(self, roots: Mapping[str, object], snapshot: Snapshot | None = None) -> None:
        """A snapshot of all that the roots hold saves taking one."""
        with Listening(False):
            self._all = self._near = snapshot or take_snapshot(roots, _ALL)
            if self._all.tape.cost_s > NEAR.budget_s / 4 or self._all.has_slow_entries:
                self._near = take_snapshot(roots, NEAR)
        self._made_at_s, self._long_checks_s = perf_counter(), 0.0
        self._draws = Draws()
        self._log = CallLog(self._draws.watch_what_it_names)
        self._is_unsure = False  # Of the result in hand.
        self._has_skipped_a_check = False
        self.doubt: str | None = None  # It is a clause, such as "draws random numbers".
        self.is_thorough = True
        self.has_vouched = False  # For any result.
        self.is_late = False  # Results that were taken for repeatable may not have been.

    @classmethod
    def of_the_near(cls, roots: Mapping[str, object]) -> "Observer":
        """Makes one that is quick to set up, and overlooks long containers and large buffers."""
        with Listening(False):
            observer = cls(roots, take_snapshot(roots, NEAR))
        observer.is_thorough = False
        return observer

    def holds(self, value: object) -> bool:
        return self._all.tape.contains(value)

    def shared_values(self) -> set[object]:
        return {*self._all.shared_values}

    def forget_states(self) -> None:
        """Call it when other code may have drawn since the last `run`."""
        self._draws.forget_states()

    def run(self, make: Callable[[], T]) -> T:
        """Only `look_for_draws` and `change` tell all that it did, and may wait for several."""
        self._draws.note_states()
        log, modules = self._log, len(sys.modules)
        with Listening(True), log:
            result = make()
        if (log.functions or log.compiled) and not self.look_for_draws():
            with Listening(False):
                self._judge_new_calls(has_imported=len(sys.modules) != modules)
        return result

    def _judge_new_calls(self, has_imported: bool) -> None:
        log = self._log
        if doubt := _doubt_of(log, self._all):
            # An import may have made the call, so then the next result decides.
            self.doubt = None if has_imported else doubt
            self._log, self._is_unsure = CallLog(self._draws.watch_what_it_names), True
            return
        self._is_unsure |= self._draws.watch_what_they_made(log.functions)
        log.functions.clear()
        log.compiled.clear()

    def look_for_draws(self) -> str | None:
        """Returns the doubt."""
        if not self.doubt and self._draws.has_drawn():
            self.doubt = DRAWS
        return self.doubt

    def end_result(self) -> bool:
        """Call it when no `run` for a result has left a doubt. Returns whether it may be kept."""
        is_unsure, self._is_unsure = self._is_unsure, False
        self.has_vouched |= not is_unsure
        return not is_unsure

    def change(self, has_run: bool = True, is_due: bool = False) -> str | None:
        """Names something that has changed. What is long to compare is looked at less often."""
        if (change := _first_change(self._near)) or self._all is self._near:
            return change
        started_s = perf_counter()
        allowed_s = (started_s - self._made_at_s) * _SHARE_FOR_CHECKS + _FIRST_CHECKS_S * has_run
        if self._long_checks_s > allowed_s and not is_due:
            self._has_skipped_a_check = True
            return None
        change = _first_change(self._all)
        if not change and self._all.has_slow_entries:
            change = _first_change(self._all, Tape.SLOW)
        self._long_checks_s += perf_counter() - started_s
        self.is_late |= bool(change) and self._has_skipped_a_check
        self._has_skipped_a_check = False
        return change
