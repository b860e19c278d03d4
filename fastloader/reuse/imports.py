"""In a spawned worker: whether importing the user's modules again would give the same.

torch's workers import them anew for each pass. Ours may stand in for those only if the imports read
no file, clock or entropy. A profile function sees the compiled calls that they make.
"""

import contextlib
import dis
import functools
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from fastloader import _core, system
from fastloader.compat import frames
from fastloader.randomness.generators import get_state
from fastloader.reuse import code, origin
from fastloader.reuse.generators import RESEEDED
from fastloader.reuse.libraries import library_of
from fastloader.reuse.origin import CodeOwner

Stamp = int | None

_MOST_CALLS = 300_000  # Watching slows an import down, so beyond these it counts as unknown.
_FILES, _CHANCE = "looked at a file", "used the clock, entropy or the process"
_SEEDERS = ((random, "seed"), (np.random, "seed"), (torch, "manual_seed"))  # As in RESEEDED.
_FILE_CALLS = frozenset(
    {"open", "stat", "listdir", "scandir", "access", "mkdir", "remove", "unlink", "from_file"}
)
_CHANCE_CALLS = frozenset({"urandom", "getrandom", "now", "utcnow", "today", "initial_seed"})
# What these set lasts, as it would in a new worker. Exit hooks and threads are counted apart.
_LASTING = ("sys", "signal", "resource", "gc", "thread", "faulthandler", "atexit", "locale", "imp")
_MACHINERY = ("importlib", "runpy", "pkgutil", "fastloader", "gettext", "linecache", "tokenize")


def stamp_of(path: str) -> Stamp:
    try:
        return _core.local_storage().version(os.fsencode(path))
    except OSError:
        return None


def likely_libraries() -> list[str]:
    """In the parent, before any worker can say: those that the user's modules have in hand."""
    users = [
        origin.members_of(sys.modules[it]) for it in list(sys.modules) if origin.is_users_file(it)
    ]
    held = [each for members in users for each in list(members.values())]
    names = [origin.members_of(each).get("__name__") for each in held]
    names += [each.__module__ for each in held if type(each) in (type, FunctionType)]
    return [str(name) for name in names if origin.of_module(name) is not CodeOwner.USER]


def _what_it_uses(function: Any) -> str | None:
    owner, is_method = function.__self__, code.is_method(function)
    kind = owner if isinstance(owner, type) else type(owner)
    if is_method:  # Of the class that has it in C, which may be a base of the user's.
        kind = next((it for it in kind.__mro__ if function.__name__ in vars(it)), type)
    home, name = origin.module_of(kind) if is_method else code.home_of(function), function.__name__
    library, package = library_of(home), origin.package_of(home).removeprefix("_")
    if library is None or origin.of_module(home) is not CodeOwner.TRUSTED:
        return f"called into {home}"
    if (name in _FILE_CALLS and not is_method) or (package == "nt" and name.startswith("_path_is")):
        return _FILES
    is_draw = name in library.hidden_draws.split() or (package, name) == ("torch", "seed")
    if package == "time" or name in _CHANCE_CALLS or is_draw:
        return _CHANCE
    is_standard = origin.package_of(home) in sys.stdlib_module_names
    tells = is_standard and not is_method and package not in _LASTING and library.leaves_trace(name)
    return _CHANCE if tells else None


def _what_it_names(frame: Any) -> str | None:
    """A profile function hears of no call that is made to Cython, to a class, or from C."""
    module, function = frames.place_of(frame)
    if (module, function) == ("random", "seed"):
        return _CHANCE if frames.argument_of(frame, "a") is None else None
    if origin.of_module(module) is CodeOwner.USER:
        return _use_named_by(frames.code_of(frame))
    return _FILES if module.startswith("pyarrow") else None


@functools.cache
def _use_named_by(body: CodeType) -> str | None:
    for instruction in dis.get_instructions(body):
        operation, name = instruction.opname, instruction.argval
        if operation == "LOAD_CONST" and name == "__main__":  # What follows is not for workers.
            break
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and name in ("stat", "listdir"):
            return _FILES
        if operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and name in ("now", "today"):
            return _CHANCE
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and name in ("time", "time_ns", "utcnow"):
            return _CHANCE
    return None


class UsersImports:
    """Runs the imports of the user's modules, and notes the first thing that they depend on."""

    def __init__(self, trusts_files: bool, give_up: Callable[[str], None]) -> None:
        self.sources: dict[str, Stamp] = {}
        self._trusts_files, self._give_up = trusts_files, give_up
        self._importing: list[str | None] = []  # None for a library, which is not watched.
        self._unseeded = list(RESEEDED)
        self._states_before: list[bytes] | None = None  # None while nothing is watched.
        self._reads = 0
        self._calls_left = _MOST_CALLS
        sys.addaudithook(self._hear)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        seeders = [getattr(module, name) for module, name in _SEEDERS]
        for (module, name), seeder, generator in zip(_SEEDERS, seeders, RESEEDED, strict=True):
            setattr(module, name, partial(self._seed, seeder, generator))
        try:
            yield
        finally:
            for (module, name), seeder in zip(_SEEDERS, seeders, strict=True):
                if getattr(getattr(module, name), "args", ())[:1] == (seeder,):
                    setattr(module, name, seeder)

    def run(self, load: Callable[[], Any], name: str | None) -> Any:
        """Import a module of the user's."""
        was_running = self._suspend()
        self._importing.append(name)
        try:
            return load()
        finally:
            self._suspend()
            self._importing.pop()
            if was_running:
                self._resume()

    def apart(self, load: Callable[[], Any]) -> Any:
        """Do something in the middle of an import that is none of its business."""
        return self.run(load, None)

    def stop(self) -> None:
        self._calls_left = 0

    def _hear(self, event: str, arguments: Any) -> None:
        """The module's own code starts here. Finding and reading it does not count."""
        is_waiting = self._importing and self._importing[-1] and self._states_before is None
        if event == "exec" and is_waiting:
            path = getattr(arguments[0], "co_filename", "")
            self.sources[path] = stamp_of(path)
            self._resume()

    def _states(self) -> list[bytes]:
        return [pickle.dumps(get_state(generator)) for generator in self._unseeded]

    def _resume(self) -> None:
        if self._calls_left > 0:
            self._states_before = self._states()
            self._count_reads(is_excused=True)
            sys.setprofile(self._on_call)

    def _suspend(self) -> bool:
        states, self._states_before = self._states_before, None
        if states is None:
            return False
        sys.setprofile(None)
        self._count_reads(is_excused=False)
        if self._states() != states:
            self._note(_CHANCE)
        return True

    def _count_reads(self, is_excused: bool) -> None:
        """The system's count also has those that libraries make in C."""
        before, self._reads = self._reads, system.read_count()
        if self._reads > before + system.READS_PER_COUNT and not is_excused:
            self._note(_FILES)

    def _seed(self, seeder: Callable[..., Any], generator: Any, *args: Any, **named: Any) -> Any:
        if was_running := self._suspend():
            self._unseeded = [each for each in self._unseeded if each is not generator]
            if next(iter([*args, *named.values()]), None) is None:
                self._note(_CHANCE)
        try:
            return seeder(*args, **named)
        finally:
            if was_running:
                self._resume()

    def _on_call(self, frame: Any, event: str, function: Any) -> None:
        if event == "c_call":
            if not frames.place_of(frame)[0].startswith(_MACHINERY) and (
                use := _what_it_uses(function)
            ):
                # Path.resolve looks at the file only to raise for a loop of links.
                self._note(
                    None if use == _FILES and "resolve" in frames.names_above(frame) else use
                )
        elif frames.place_of(frame) == ("linecache", "updatecache"):  # For a traceback's lines.
            self._count_reads(is_excused=event != "call")
        elif event == "call":
            self._note(_what_it_names(frame))
        self._calls_left -= event == "call"
        if self._calls_left <= 0:
            self._note("did too much to watch")
            sys.setprofile(None)

    def _note(self, use: str | None) -> None:
        if use and not (self._trusts_files and use != _CHANCE):
            self._calls_left = 0
            self._give_up(f"the import of {self._importing[-1]} {use}")
