"""The one place where a path or URL becomes bytes."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import IO, TYPE_CHECKING, Any, Literal

from fastloader import _core

if TYPE_CHECKING:
    from fastloader.storage.cache import Cache

Kind = Literal["file", "folder"]
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*(::[A-Za-z0-9+.-]+)*://")


class Store:
    """A file system. A name is a whole path or URL, and a child's name is `f"{name}/{child}"`."""

    is_local = False  # Whether libraries may open names as paths.

    @property
    def core(self) -> _core.Storage:
        raise NotImplementedError

    def kind(self, name: str) -> Kind | None:
        raise NotImplementedError

    def open(self, name: str) -> IO[bytes]:
        raise NotImplementedError

    def children(self, name: str) -> list[str]:
        raise NotImplementedError

    def glob(self, pattern: str) -> list[str]:
        raise NotImplementedError

    def version(self, name: str) -> int:
        """A number that changes with the file's contents, or 0 if there is no such file."""
        return self.core.version(os.fsencode(name))

    def refresh(self) -> None:
        """Forget the versions that were remembered. Called before each pass."""


class LocalStore(Store):
    """Paths. The descriptors that its reads keep open are closed when it is dropped."""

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

    def children(self, name: str) -> list[str]:
        return os.listdir(name)

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_storage"}


Locate = Callable[[str], tuple[Store, str]]


def is_location(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def resolve(
    location: Any, cache: Cache | None = None, local: LocalStore | None = None
) -> tuple[Store, str]:
    """The store of a path or URL, and its name there. A plain path gets `local`, if given."""
    name = os.fsdecode(location)
    if name.startswith("file://"):
        name = name.removeprefix("file://")
    is_url = _URL.match(name) is not None
    if is_url:
        name = name.rstrip("/")
    else:
        # Not abspath: it would resolve ".." without regard to symbolic links.
        name = os.path.expanduser(name)
        name = (name if os.path.isabs(name) else os.path.join(os.getcwd(), name)).rstrip("/") or "/"
    if is_url or (cache is not None and cache.directory is not None):
        from fastloader.storage.remote import remote_store

        store = remote_store(name, cache)
        if store is not None:
            return store, name
    return local or LocalStore(), name


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts "part2" before "part10"."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def _is_pattern(store: Store, name: str) -> bool:
    # In a URL, "?" starts the query, and brackets may hold an address.
    if not store.is_local:
        return "*" in name.partition("?")[0]
    return glob.has_magic(name) and not os.path.lexists(name)


def _matches(store: Store, name: str) -> list[str]:
    folder = os.getcwd() if store.is_local else ""
    if glob.has_magic(folder) and name.startswith(folder + "/"):
        name = glob.escape(folder) + name.removeprefix(folder)
    wants_hidden = name.rpartition("/")[2].startswith(".")
    found = (match.rstrip("/") for match in store.glob(name))
    return sorted((m for m in found if wants_hidden or not is_litter(m)), key=natural_key)


def is_litter(name: str) -> bool:
    """Whether a file was left by a file manager, and is not anybody's data."""
    base = name.rpartition("/")[2]
    return base.startswith(".") or base.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def expand(
    source: Any, cache: Cache | None = None, local: LocalStore | None = None
) -> list[tuple[Store, str]]:
    """The files of a path, a glob or a list of them. A list keeps its order."""
    local = local or LocalStore()
    locations: Iterable[Any] = [source] if is_location(source) else source
    found: list[tuple[Store, str]] = []
    for location in locations:
        store, name = resolve(location, cache, local)
        if not _is_pattern(store, name):
            found.append((store, name))
            continue
        matches = _matches(store, name)
        if not matches:
            raise FileNotFoundError(f"No file matches {name!r}.")
        found += [(store, match) for match in matches]
    return found
