"""Finds the MDS folders and ArrayRecord files that a user's `sources` stand for."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastloader import _core
from fastloader.data.cache import Cache
from fastloader.formats.array_record import ArrayRecordFile, has_signature, read_array_record
from fastloader.formats.mds import INDEX_NAME, MdsFolder, read_mds
from fastloader.formats.storage import Store, expand, is_litter, is_location, natural_key

Source = MdsFolder | ArrayRecordFile
Place = tuple[Store, str]
Result = TypeVar("Result")

_MAX_DEPTH = 4  # Of folders that are searched. It also ends a loop of links.
_OPENING_THREADS = 32
_ARRAY_RECORD_NAME = re.compile(r"\.(array_?records?|riegeli)\b", re.IGNORECASE)


def open_sources(sources: Any, cache: Cache | None) -> list[Source]:
    given = (
        list(sources) if isinstance(sources, Iterable) and not is_location(sources) else [sources]
    )
    if not given or not all(map(is_location, given)):
        kind = TypeError if given else ValueError
        raise kind(f"sources must be a path, a URL, a glob or a list of them, not {given!r:.200}.")
    if isinstance(sources, set | frozenset):  # Its order differs between processes.
        given.sort(key=lambda location: natural_key(os.fsdecode(location)))
    found = [source for some in _each(_open_given, expand(given, cache)) for source in some]
    first_of_kind = {type(source): source.index_name for source in reversed(found)}
    if len(first_of_kind) > 1:
        raise ValueError(
            f"One RecordDataset cannot mix MDS ({first_of_kind[MdsFolder]!r}) and ArrayRecord "
            f"({first_of_kind[ArrayRecordFile]!r}). Join two with ConcatDataset."
        )
    return found


class ChangeWatch:
    """Tells which sources have changed, in one call to each store: every pass waits for it."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._known: dict[Store, tuple[list[bytes], list[int]]] = {}
        for source in sources:
            names, versions = self._known.setdefault(source.store, ([], []))
            names.append(os.fsencode(source.index_name))
            versions.append(source.version)

    def reopen_changed(self) -> list[Source] | None:
        """All the sources as they are now, or None if no index has changed."""
        changed: set[Place] = set()
        for store, (names, versions) in self._known.items():
            store.refresh()
            if (now := _core.versions(store.core, names)) != versions:
                files = zip(names, versions, now, strict=True)
                changed.update((store, os.fsdecode(name)) for name, a, b in files if a != b)
        if not changed:
            return None
        reopened = dict(zip(changed, _each(_open_file, list(changed)), strict=True))
        return [reopened.get((old.store, old.index_name), old) for old in self._sources]


def _each(function: Callable[[Store, str], Result], places: Sequence[Place]) -> list[Result]:
    if len(places) < 2 or all(store.is_local for store, _ in places):
        return [function(*place) for place in places]
    threads = ThreadPoolExecutor(_OPENING_THREADS)
    try:
        return list(threads.map(lambda place: function(*place), places))
    finally:
        threads.shutdown(cancel_futures=True)


def _open_given(store: Store, name: str) -> list[Source]:
    # Asking a server for the index at once saves asking it what the name is.
    if not store.is_local and "." not in _base_name(name) and _has_index(store, name):
        return [read_mds(store, name)]
    kind = store.kind(name)
    if kind is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    found = [_open_file(store, name)] if kind == "file" else _open_folder(store, name, 0)
    if not found:
        raise FileNotFoundError(
            f"Cannot read {name!r}: the folder has no MDS {INDEX_NAME} and no ArrayRecord files."
        )
    return found


def _open_file(store: Store, name: str) -> Source:
    if _base_name(name) == INDEX_NAME:
        return read_mds(store, name.rpartition("/")[0])
    return read_array_record(store, name)


def _open_folder(store: Store, folder: str, depth: int) -> list[Source]:
    if _has_index(store, folder):
        return [read_mds(store, folder)]
    children = [child for child in store.children(folder) if not is_litter(child)]
    if any(re.match(r"shard\.\d+\.mds", child) for child in children):
        raise FileNotFoundError(
            f"Cannot read {folder!r}: it has MDS shards but no {INDEX_NAME}. The writer makes "
            "that last, when it finishes."
        )

    def open_child(store: Store, name: str) -> list[Source]:
        kind = store.kind(name)
        if kind == "folder":
            return _open_folder(store, name, depth + 1) if depth < _MAX_DEPTH else []
        # A file that is named like one is not passed over because it is damaged.
        if _ARRAY_RECORD_NAME.search(_base_name(name)) or (kind and has_signature(store, name)):
            return [read_array_record(store, name)]
        return []

    places = [(store, f"{folder}/{child}") for child in sorted(children, key=natural_key)]
    opened = _each(open_child, places) if depth == 0 else [open_child(*p) for p in places]
    return [source for some in opened for source in some]


def _has_index(store: Store, folder: str) -> bool:
    is_query = not store.is_local and "?" in folder
    return not is_query and store.version(f"{folder}/{INDEX_NAME}") != 0


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]
