"""Lets a batch's watcher see which files are opened for reading, and answer with open ones."""

import contextlib
import io
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from types import BuiltinFunctionType
from typing import Any, Protocol

from fastloader import _core

_PATH_TYPES = (str, type(Path()))  # Another type's `__fspath__` is the user's code.
_READING_MODES = ("rb", "r", "rt", "br")
_PLAIN_OPTIONS = {"buffering", "encoding", "errors", "newline"}
_HARMLESS_FLAGS = getattr(os, "O_CLOEXEC", 0) | getattr(os, "O_BINARY", 0)


class Watcher(Protocol):
    def take(self, path: str) -> _core.Descriptor | None: ...

    def note_opened(self, path: str, took_s: float) -> None: ...


class _Current(threading.local):
    watcher: Watcher | None = None


current = _Current()
_diversions: list[_core.Diversion] = []
if hasattr(os, "register_at_fork"):  # A sample's own fork must leave the worker's tasks alone.
    os.register_at_fork(after_in_child=lambda: setattr(current, "watcher", None))


def _released(file: _core.Descriptor) -> int:
    os.set_blocking(file.fileno(), True)
    return file.release()


def _open_file(
    real: Callable[..., Any], /, file: Any, mode: Any = "r", *rest: Any, **named: Any
) -> Any:
    watcher = current.watcher
    is_plain = len(rest) <= len(_PLAIN_OPTIONS) and named.keys() <= _PLAIN_OPTIONS
    if not (watcher and is_plain and type(file) in _PATH_TYPES and mode in _READING_MODES):
        return real(file, mode, *rest, **named)
    if held := watcher.take(str(file)):
        return real(file, mode, *rest, **named, opener=lambda *_: _released(held))
    started = perf_counter()
    opened = real(file, mode, *rest, **named)
    watcher.note_opened(str(file), perf_counter() - started)
    return opened


def _open_descriptor(
    real: Callable[..., int], /, path: Any, flags: Any, *rest: Any, **named: Any
) -> int:
    watcher = current.watcher
    is_reading = type(flags) is int and flags & ~_HARMLESS_FLAGS == os.O_RDONLY
    if not (watcher and is_reading and type(path) in _PATH_TYPES) or rest or named:
        return real(path, flags, *rest, **named)
    if held := watcher.take(str(path)):
        return _released(held)
    started = perf_counter()
    descriptor = real(path, flags)
    watcher.note_opened(str(path), perf_counter() - started)
    return descriptor


def descriptor_of(path: Any, flags: int) -> int:
    """Stands for `os.open` in our own code, which a watcher thus sees in any lane."""
    is_patched = _diversions or type(os.open) is not BuiltinFunctionType
    return os.open(path, flags) if is_patched else _open_descriptor(os.open, path, flags)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Shows Python's ways to open a file to the watcher, unless the program has replaced one."""
    with contextlib.ExitStack() as stack:
        for function, hook in ((io.open, _open_file), (os.open, _open_descriptor)):
            _diversions.append(_core.Diversion(function, partial(partial, hook)))
            stack.callback(lambda: _diversions.pop().close())
        yield
