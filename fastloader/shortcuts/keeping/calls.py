"""Keeps the results of the calls that load a file. One row adds a call."""

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.npyio import NpzFile

from fastloader import _core, system
from fastloader.compat.checks import patched_method
from fastloader.reuse.buffers import digest_buffer
from fastloader.shortcuts.decision import replacing
from fastloader.shortcuts.keeping.current import current, using
from fastloader.shortcuts.keeping.keeper import MISSING, Place

_PLAIN = (str, int, float, bool, type(None), tuple, type, np.dtype, np.generic, torch.device)
_PATHS = (str, type(Path()))
_NOT_RESULTS = (type(None), NpzFile, np.memmap)  # These stand for a failure, or for an open file.


class File(NamedTuple):
    title: str
    version: object  # It changes when the file does.


class Call(NamedTuple):
    module: str
    name: str  # It has a dot if it is a method.
    # It takes the call's arguments, and gives the file and all else that decides the result. It
    # raises TypeError or gives None for a call that is not to be kept, such as one for a part.
    source: Callable[..., tuple[Any, ...] | None]


def _settled(path: str, version: int) -> File:
    if not _core.is_settled(version):
        raise OSError("it may still be being written")
    return File(path, version)


def _named(path: Any) -> File:
    if type(path) not in _PATHS:  # Reading an open file would move its position.
        raise TypeError
    path = os.path.abspath(path)
    return _settled(path, _core.local_storage().version(os.fsencode(path)))


def _imread(filename: Any, flags: Any = None) -> tuple[Any, ...]:
    return _named(filename), flags


def _imdecode(buf: Any, flags: Any) -> tuple[Any, ...] | None:
    is_file = type(buf) is np.ndarray and buf.dtype == np.uint8 and buf.flags.c_contiguous
    return (File("an image", digest_buffer(buf)), flags) if is_file else None


def _array(file: Any, mmap_mode: Any = None, *rest: Any, **named: Any) -> tuple[Any, ...] | None:
    if mmap_mode or str(file).endswith(".npz"):
        return None
    return _named(file), *rest, *named, *named.values()


def _member(archive: Any, key: Any) -> tuple[Any, ...]:
    path, handle = str(archive.zip.filename), system.handle_of(archive.zip.fp.fileno())
    version = _core.version_of_descriptor(handle, os.fsencode(os.path.abspath(path)))
    return (
        _settled(path, version),
        key,
        archive.allow_pickle,
        *(archive.pickle_kwargs or {}).values(),
    )


def _saved(f: Any, map_location: Any = None, **named: Any) -> tuple[Any, ...] | None:
    return None if named.get("mmap") else (_named(f), map_location, *named, *named.values())


def _volume(proxy: Any, dtype: Any = None) -> tuple[Any, ...] | None:
    if type(proxy).__name__ != "ArrayProxy":
        return None
    layout = proxy.shape, proxy.dtype, proxy.offset, proxy.order
    return _named(proxy.file_like), *layout, proxy.slope, proxy.inter, dtype


def _sound(file: Any, *, dtype: Any = "float64", always_2d: Any = False) -> tuple[Any, ...]:
    return _named(file), dtype, always_2d


CALLS = [
    Call("cv2", "imread", _imread),
    Call("cv2", "imdecode", _imdecode),
    Call("numpy", "load", _array),
    Call("numpy.lib.npyio", "NpzFile.__getitem__", _member),
    Call("torch", "load", _saved),
    Call("nibabel.arrayproxy", "ArrayProxy.__array__", _volume),
    Call("soundfile", "read", _sound),
]


def _keeping(call: Call, theirs: Callable[..., Any]) -> Callable[..., Any]:
    what, is_on = f"{call.module}.{call.name}", [True]

    @functools.wraps(theirs)
    def kept(*arguments: Any, **named: Any) -> Any:
        keeper, source = current.keeper, None
        with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
            source = keeper and is_on and call.source(*arguments, **named)
        if not (keeper and source and all(isinstance(it, _PLAIN) for it in source)):
            return theirs(*arguments, **named)
        load = functools.partial(theirs, *arguments, **named)
        place = Place(keeper.own_group(), ascii((what, source)).encode())
        result = keeper.take(place, load, lambda: f"what {what} gave for {source[0].title}")
        if result is MISSING:
            with using(None):
                started_s, result = perf_counter(), load()
            if not isinstance(result, _NOT_RESULTS) and not keeper.pack_and_put(
                place, result, started_s, f"what {what} gives"
            ):
                is_on.clear()
        return result

    return kept


@contextlib.contextmanager
def patched() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for call in CALLS:
            path, _, name = call.name.rpartition(".")
            with contextlib.suppress(AttributeError, KeyError):
                module = sys.modules[call.module]
                owner = operator.attrgetter(path)(module) if path else module
                theirs = getattr(owner, name)
                # Another's function in its place may do anything.
                if type(theirs) is BuiltinFunctionType or not patched_method(owner, name):
                    stack.enter_context(replacing(owner, {name: _keeping(call, theirs)}))
        yield
