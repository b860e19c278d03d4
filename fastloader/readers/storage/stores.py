"""Defines file systems as the formats see them."""

import errno
import os
import stat
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Literal, TypeVar

from fastloader import _core
from fastloader.contract.pickles import storable

Kind = Literal["file", "folder"]
Result = TypeVar("Result")

_WAITING_THREADS = 32
_PATIENCE_S = 0.2


def not_found(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


@storable
class Store:
    """A name here is a whole path or URL, and a child's name is `f"{name}/{child}"`."""

    is_local = False  # If true, libraries may open names as paths.

    @property
    def core(self) -> _core.Storage:
        raise NotImplementedError

    def kind(self, name: str) -> Kind | None:
        raise NotImplementedError

    def open(self, name: str) -> IO[bytes]:
        raise NotImplementedError

    def children(self, name: str) -> dict[str, Kind | None]:
        """Lists all of them, or raises. A link that leads nowhere has no kind."""
        raise NotImplementedError

    def for_library(self, name: str) -> tuple[str, dict[str, Any]]:
        """Gives the name and fsspec's options, for a library that opens the file itself."""
        return name, {}

    def version(self, name: str) -> int:
        """Gives a number that changes with the file's contents, or 0 if there is no such file."""
        return self.core.version(os.fsencode(name))

    def refresh(self) -> None:
        """Forgets the versions that it has remembered. It is called before each pass."""


class LocalStore(Store):
    """Reads paths. The descriptors that it keeps open are closed when it is dropped."""

    is_local = True
    _storage: _core.Storage | None = None

    @property
    def core(self) -> _core.Storage:
        if self._storage is None:
            self._storage = _core.local_storage()
        return self._storage

    def kind(self, name: str) -> Kind | None:
        try:
            mode = os.stat(name).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(mode):
            return "folder"
        if not stat.S_ISREG(mode):
            raise OSError(f"Cannot read {name!r}: it is a pipe, socket or device, not a file.")
        return "file"

    def open(self, name: str) -> IO[bytes]:
        return open(name, "rb")

    def children(self, name: str) -> dict[str, Kind | None]:
        with os.scandir(name) as entries:
            return {entry.name: _kind_of(entry) for entry in entries}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_storage"}


def _kind_of(entry: os.DirEntry[str]) -> Kind | None:
    if entry.is_symlink() and not os.path.exists(entry):
        return None
    return "folder" if entry.is_dir() else "file"


Locate = Callable[[str], tuple[Store, str]]


def each(function: Callable[..., Result], calls: Sequence[tuple[Any, ...]]) -> list[Result]:
    """Each call's first argument is a store. They go side by side if they mostly wait."""
    results: list[Result] = []
    started_s, cpu_s = time.monotonic(), time.thread_time()
    for call in calls:
        took_s = time.monotonic() - started_s
        is_waiting = took_s > _PATIENCE_S and time.thread_time() - cpu_s < took_s / 3
        if (is_waiting or not call[0].is_local) and len(calls) - len(results) > 1:
            threads = ThreadPoolExecutor(_WAITING_THREADS)
            try:
                return results + list(threads.map(lambda c: function(*c), calls[len(results) :]))
            finally:
                threads.shutdown(cancel_futures=True)
        results.append(function(*call))
    return results
