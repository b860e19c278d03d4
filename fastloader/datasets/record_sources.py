"""Finds the record files that a user's `sources` stand for."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastloader import _core
from fastloader.formats.mds import INDEX_NAME
from fastloader.formats.record_file import RecordFile
from fastloader.formats.registry import FORMAT_NAMES, NotRecords, read_record_file
from fastloader.storage.cache import Cache
from fastloader.storage.stores import Store, expand, is_litter, is_location, natural_key

Place = tuple[Store, str]
Result = TypeVar("Result")

_MAX_DEPTH = 4  # Of folders that are searched. It also ends a loop of links.
_OPENING_THREADS = 32


def open_sources(sources: Any, cache: Cache | None) -> list[RecordFile]:
    given = (
        list(sources) if isinstance(sources, Iterable) and not is_location(sources) else [sources]
    )
    if not given or not all(map(is_location, given)):
        kind = TypeError if given else ValueError
        raise kind(f"sources must be a path, a URL, a glob or a list of them, not {given!r:.200}.")
    if isinstance(sources, set | frozenset):  # Its order differs between processes.
        given.sort(key=lambda location: natural_key(os.fsdecode(location)))
    opened = _each(partial(_open_given, cache=cache), expand(given, cache))
    found = [source for some in opened for source in some]
    examples = {source.format: source.index_name for source in reversed(found)}
    if len(examples) > 1:
        mixed = " and ".join(f"{kind} ({name!r})" for kind, name in sorted(examples.items()))
        raise ValueError(f"One RecordDataset cannot mix {mixed}. Join two with ConcatDataset.")
    return found


class ChangeWatch:
    """Tells which sources have changed, in one call to each store: every pass waits for it."""

    def __init__(self, sources: list[RecordFile]) -> None:
        self._sources = sources
        self._known: dict[Store, tuple[list[bytes], list[int]]] = {}
        for source in sources:
            names, versions = self._known.setdefault(source.store, ([], []))
            names.append(os.fsencode(source.index_name))
            versions.append(source.version)

    def reopen_changed(self, cache: Cache | None) -> list[RecordFile] | None:
        """All the sources as they are now, or None if no index has changed."""
        changed: set[Place] = set()
        for store, (names, versions) in self._known.items():
            store.refresh()
            if (now := _core.versions(store.core, names)) != versions:
                files = zip(names, versions, now, strict=True)
                changed.update((store, os.fsdecode(name)) for name, a, b in files if a != b)
        if not changed:
            return None
        reopened = dict(
            zip(changed, _each(partial(read_record_file, cache=cache), list(changed)), strict=True)
        )
        return [reopened.get((old.store, old.index_name), old) for old in self._sources]


def _each(function: Callable[[Store, str], Result], places: Sequence[Place]) -> list[Result]:
    if len(places) < 2 or all(store.is_local for store, _ in places):
        return [function(*place) for place in places]
    threads = ThreadPoolExecutor(_OPENING_THREADS)
    try:
        return list(threads.map(lambda place: function(*place), places))
    finally:
        threads.shutdown(cancel_futures=True)


def _open_given(store: Store, name: str, cache: Cache | None) -> list[RecordFile]:
    # Asking a server for the index at once saves asking it what the name is.
    is_bare = not store.is_local and "." not in name.rpartition("/")[2]
    kind = "folder" if is_bare and _has_index(store, name) else store.kind(name)
    if kind is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if kind == "file":
        return [read_record_file(store, name, cache)]
    if found := _open_folder(store, name, cache, 0):
        return found
    raise FileNotFoundError(
        f"Cannot read {name!r}: the folder has no {INDEX_NAME} and no other file of a record "
        f"format ({FORMAT_NAMES})."
    )


def _open_folder(store: Store, folder: str, cache: Cache | None, depth: int) -> list[RecordFile]:
    if _has_index(store, folder):
        return [read_record_file(store, f"{folder}/{INDEX_NAME}", cache)]
    children = [child for child in store.children(folder) if not is_litter(child)]
    if any(re.match(r"shard\.\d+\.mds", child) for child in children):
        raise FileNotFoundError(
            f"Cannot read {folder!r}: it has MDS shards but no {INDEX_NAME}. The writer makes "
            "that last, when it finishes."
        )

    def open_child(store: Store, name: str) -> list[RecordFile]:
        kind = store.kind(name)
        if kind == "folder":
            return _open_folder(store, name, cache, depth + 1) if depth < _MAX_DEPTH else []
        try:
            return [read_record_file(store, name, cache)] if kind else []
        except NotRecords:
            return []

    places = [(store, f"{folder}/{child}") for child in sorted(children, key=natural_key)]
    opened = _each(open_child, places) if depth == 0 else [open_child(*p) for p in places]
    return [source for some in opened for source in some]


def _has_index(store: Store, folder: str) -> bool:
    is_query = not store.is_local and "?" in folder
    return not is_query and store.version(f"{folder}/{INDEX_NAME}") != 0
