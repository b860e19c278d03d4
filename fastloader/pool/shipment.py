"""A job pickled for workers that share no memory with the parent.

It is pickled once into an unnamed file that all workers map, so large arrays are not copied again.
What torch's workers would import is named; what they could not (a lambda, a closure, a class from
a notebook) travels by value, through cloudpickle.
"""

import ast
import contextlib
import functools
import importlib
import io
import linecache
import marshal
import mmap
import multiprocessing.heap
import os
import pickle
import sys
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from fastloader import system
from fastloader.handles.reopen import Reopener
from fastloader.pool import passing
from fastloader.pool.job import Job
from fastloader.reuse import origin
from fastloader.reuse.origin import CACHED_FUNCTION, CodeOwner, is_written_in_python
from fastloader.survey.reachable import path_to
from fastloader.transport.pack import registered_reducers

_ALIGNMENT = 64
_Extent = tuple[int, int]
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__")


def ship(job: Job, workers: int) -> list["Shipment"]:
    """One for all, unless pickling runs unknown code: torch runs that once for each worker."""
    shipments = [first := Shipment(job, [])]
    if first.runs_unknown_code:
        shipments += [Shipment(job, first.by_value) for _ in range(workers - 1)]
    return shipments


class Shipment:
    def __init__(self, job: Job, by_value: list[Any]) -> None:
        """`by_value` gets the definitions that travel so. Batches name them by their places."""
        self.by_value = by_value
        self.descriptors: list[int] = []
        buffers: list[pickle.PickleBuffer] = []
        stream = io.BytesIO()
        # Its memo keeps alive the objects that own the descriptors.
        self._pickler = _Pickler(stream, buffers)
        with passing.collecting(self.descriptors):
            try:
                self._pickler.dump(job)
            except Exception as error:
                _explain(error, self._pickler.latest, job)
                raise
            known = {*map(id, by_value)}
            by_value += [each for each in self._pickler.by_value if id(each) not in known]
            self.runs_unknown_code = any(map(_pickles_itself, self._pickler.kinds))
            self.named = list(self._pickler.named)  # What a worker will import, in that order.
            self._pickler.dump((self.by_value, _sources_of(self._pickler.code_files)))
        self._file = system.unnamed_file("fastloader-dataset")
        self.descriptors.append(system.handle_of(self._file.fileno()))
        self.extents = _write(
            self._file.fileno(), [stream.getbuffer(), *(b.raw() for b in buffers)]
        )
        stream.truncate(0)

    def own_part(self) -> bytes:
        """For one worker: the objects whose pickle cannot be loaded twice."""
        return bytes(ForkingPickler.dumps(self._pickler.sent_once))


def _pickles_itself(kind: type) -> bool:
    methods = [getattr(kind, name, None) for name in _PICKLING_METHODS]
    homes = [origin.module_of_function(it) for it in methods if type(it) is FunctionType]
    return any(origin.of_module(home) is not CodeOwner.TRUSTED for home in homes)


def _explain(error: Exception, culprit: object, job: Job) -> None:
    """The type stays torch's, and so does the start of the message."""
    roots = job.named_parts()
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (
            f"{error.args[0].rstrip('.')}. The cause is {path_to(culprit, roots)}, which "
            "workers that are not forked must be sent. Have each worker make its own, with "
            "fastloader.LazyHandle(function, *arguments) in its place, or leave it out in "
            "__getstate__.",
        )


def _sources_of(names: set[str]) -> dict[str, list[str]]:
    """The lines of code that is in no file, as a notebook's is not."""
    return {name: linecache.getlines(name) for name in names if not os.path.isfile(name)}


def _write(descriptor: int, parts: Sequence[memoryview]) -> list[_Extent]:
    extents = []
    with open(descriptor, "wb", closefd=False) as file:
        for part in parts:
            with part:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                extents.append((file.tell(), part.nbytes))
                file.write(part)
    return extents


def unship(
    extents: Sequence[_Extent], descriptors: list[int], own_part: bytes
) -> tuple[Job, list[Any]]:
    """In a worker. Returns the job, and its definitions by value."""
    file = system.own_file(descriptors.pop())
    # Private: the worker may write to its arrays, and nobody else sees it.
    content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    del file
    stream, *buffers = (content[start : start + size] for start, size in extents)
    unpickler = pickle.Unpickler(io.BytesIO(stream), buffers=buffers)
    with passing.arriving(descriptors=descriptors, sent_once=pickle.loads(own_part)):
        job = unpickler.load()
        by_value, sources = unpickler.load()
    for name, lines in sources.items():
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return job, by_value


def _is_sent_once(candidate: Any) -> bool:
    """torch counts on each pickle of a named shared storage being loaded once."""
    if type(candidate) is torch.UntypedStorage:
        is_named = torch.multiprocessing.get_sharing_strategy() == "file_system"
        return is_named and candidate.device.type == "cpu"
    return type(candidate) in system.SENT_ONCE


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        # Not cloudpickle's reducer for open text files, which sends their content as a StringIO.
        by_value = dict(cloudpickle.Pickler.dispatch_table)
        del by_value[io.TextIOWrapper]
        self.code_files: set[str] = set()
        by_value[CodeType] = functools.partial(_reduce_code, self.code_files)
        self.dispatch_table = {**by_value, **registered_reducers()}
        super().__init__(stream, 5, buffer_callback=buffers.append)
        self.by_value: list[Any] = []
        self.named: dict[tuple[str, str], None] = {}
        self.sent_once: list[Any] = []
        self.latest: Any = None
        self.kinds: set[type] = set()
        self._reopener = Reopener()

    def reducer_override(self, obj: Any) -> Any:
        self.latest, kind = obj, type(obj)
        self.kinds.add(kind)
        if kind is FunctionType or issubclass(kind, type):
            _import_home(obj)
            reduced = NotImplemented if _main_defines(obj) else super().reducer_override(obj)
            if reduced is not NotImplemented and (home := _home_of_compiled_class(obj)):
                return _member_of, (home, obj.__name__)
            if reduced is NotImplemented:
                self.named[obj.__module__, obj.__qualname__] = None
            else:
                self.by_value.append(obj)
            return reduced
        if kind is ModuleType:
            self.named[obj.__name__, ""] = None
        elif kind is CACHED_FUNCTION and hasattr(obj, "__qualname__"):
            self.named[obj.__module__, obj.__qualname__] = None
        if kind is np.ndarray and _changes_on_the_way(obj):
            return obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if kind is multiprocessing.heap.Arena and hasattr(obj, "fd"):
            return _map_arena, (obj.size, system.sendable(obj.fd))
        if _is_sent_once(obj):
            self.sent_once.append(obj)
            return passing.look_up_arrived, ("sent_once", len(self.sent_once) - 1)
        return self._reopener.reduce(obj)


def _import_home(definition: Any) -> None:
    """As pickle would. cloudpickle copies a class whose module is lazy, as `numpy.rec` is."""
    if isinstance(name := definition.__module__, str) and name not in sys.modules:
        with contextlib.suppress(ImportError, ValueError):
            importlib.import_module(name)


def _reduce_code(files: set[str], code: CodeType) -> Any:
    """cloudpickle drops the file's name, without which a traceback cannot show the line."""
    files.add(code.co_filename)
    return marshal.loads, (marshal.dumps(code),)


def _home_of_compiled_class(kind: Any) -> str | None:
    """One that names no module, as LMDB's do not, cannot be sent by value."""
    if not isinstance(kind, type) or is_written_in_python(kind):
        return None
    homes = [
        name
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get(kind.__name__) is kind and not name.startswith("__")
    ]
    # The first imported is the one that the others took it from.
    return homes[0] if homes else None


def _member_of(module_name: str, name: str) -> Any:
    return getattr(importlib.import_module(module_name), name)


def _changes_on_the_way(array: np.ndarray) -> bool:
    """Under torch's older pickle protocol an array arrives writable, and in native order."""
    return not (array.flags.writeable and array.dtype.isnative)


def _map_arena(size_bytes: int, duplicate: Any) -> Any:
    """multiprocessing's own reducer never closes the descriptor, and we send one each pass."""
    number = duplicate.detach()
    arena = multiprocessing.heap.Arena(size_bytes, number)
    os.close(number)
    arena.fd = -1
    return arena


def main_script() -> str | None:
    """The file that a spawned worker runs as its own `__main__`, if it runs one."""
    main = sys.modules["__main__"]
    path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if spec is not None and spec.name.rpartition(".")[2] == "__main__":
        return None
    return path if path and os.path.isfile(path) else None


def _main_defines(definition: Any) -> bool:
    """Tells whether a worker that runs the main script has this class or function by its name."""
    if definition.__module__ not in ("__main__", "__mp_main__") or not (path := main_script()):
        return False
    outermost, *inner = definition.__qualname__.split(".")
    found = getattr(sys.modules["__main__"], outermost, None)
    for name in inner:
        found = getattr(found, name, None)
    return found is definition and outermost not in _names_behind_guard(path)


@functools.cache
def _names_behind_guard(path: str) -> frozenset[str]:
    """What the script defines under `if __name__ == "__main__":`, which workers do not run."""
    try:
        with open(path, "rb") as source:
            statements = ast.parse(source.read()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    names = set()
    for guard in statements:
        if isinstance(guard, ast.If) and "__name__ == '__main__'" in ast.unparse(guard.test):
            for node in ast.walk(guard):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    names.add(node.name)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.add(node.id)
    return frozenset(names)
