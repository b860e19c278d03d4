"""Finds the record files that a user's `sources` stand for."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastloader import _core
from fastloader.readers.formats import codecs, registry
from fastloader.readers.formats.mds import INDEX_NAME, MdsFolder
from fastloader.readers.formats.record_file import Opening, RecordFile
from fastloader.readers.formats.registry import NotRecords
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.names import expand, is_litter, is_location, natural_key
from fastloader.readers.storage.stores import Store, each, not_found

Found = tuple[Store, str, type[RecordFile]]

_MAX_DEPTH = 32  # This ends a loop of folders that a server's links make.


def open_sources(sources: Any, cache: Cache | None) -> list[RecordFile]:
    is_list = isinstance(sources, Iterable) and not is_location(sources)
    given = list(sources) if is_list else [sources]
    if not given or not all(map(is_location, given)):
        kind = TypeError if given else ValueError
        raise kind(f"sources must be a path, a URL, a glob or a list of them, not {given!r:.200}.")
    if isinstance(sources, set | frozenset):  # Its order differs between processes.
        given.sort(key=lambda location: natural_key(os.fsdecode(location)))
    found = [file for some in each(_find, expand(given, cache)) for file in some]
    examples = {kind.format: name for _, name, kind in reversed(found)}
    if len(examples) > 1:
        mixed = " and ".join(f"{kind} ({name!r})" for kind, name in sorted(examples.items()))
        raise ValueError(f"One RecordDataset cannot mix {mixed}. Join two with ConcatDataset.")
    return _read_all(found, cache)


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
        """Gives all the sources as they are now, or None if no index has changed."""
        changed: set[tuple[Store, str]] = set()
        for store, (names, versions) in self._known.items():
            store.refresh()
            if (now := _core.versions(store.core, names)) != versions:
                files = zip(names, versions, now, strict=True)
                changed.update((store, os.fsdecode(name)) for name, a, b in files if a != b)
        if not changed:
            return None
        found = [(*place, type(self._sources[0])) for place in changed]
        reopened = dict(zip(changed, _read_all(found, cache), strict=True))
        return [reopened.get((old.store, old.index_name), old) for old in self._sources]


def _read_all(found: list[Found], cache: Cache | None) -> list[RecordFile]:
    opening = Opening(cache, len(found))
    codecs.load_libraries()

    def read(store: Store, name: str, kind: type[RecordFile]) -> RecordFile:
        try:
            file = kind.read(store, name, store.version(name), opening)
        except (ConnectionError, TimeoutError):
            raise
        except (OSError, ValueError) as error:  # Only its name may be that of a record file.
            other = None
            with suppress(OSError):
                other = registry.by_contents(store, name)
            if other and not (other.records or other.codec):
                raise NotRecords(other.refusal(name, registry.by_name(name))) from error
            raise
        opening.note_done(name)
        return file

    return each(read, found)


def _find(store: Store, name: str) -> list[Found]:
    # Asking a server for the index at once saves asking it what the name is.
    is_bare = not store.is_local and "." not in name.rpartition("/")[2]
    kind = "folder" if is_bare and _has_index(store, name) else store.kind(name)
    if kind is None:
        raise not_found(name)
    if kind == "file":
        if reader := registry.record_reader(store, name):
            return [(store, name, reader)]
        if other := registry.of_file(store, name):
            raise NotRecords(other.refusal(name))
        names = registry.record_names()
        raise NotRecords(f"Cannot read {name!r}: it is of no record format ({names}).")
    if found := _find_in(store, name, 0):
        return [file for file in found if not file[2].is_archive] or found
    if other := registry.of_folder(store, name):
        raise NotRecords(other.refusal(name))
    raise FileNotFoundError(
        f"Cannot read {name!r}: the folder has no {INDEX_NAME} and no other file of a record "
        f"format ({registry.record_names()})."
    )


def _find_in(store: Store, folder: str, depth: int) -> list[Found]:
    if _has_index(store, folder):
        return [(store, f"{folder}/{INDEX_NAME}", MdsFolder)]
    children = [child for child in store.children(folder) if not is_litter(child)]
    if any(re.match(r"shard\.\d+\.mds", child) for child in children):
        raise FileNotFoundError(
            f"Cannot read {folder!r}: it has MDS shards but no {INDEX_NAME}. The writer makes "
            "that last, when it finishes."
        )

    def find(store: Store, name: str) -> list[Found]:
        kind = store.kind(name)
        if kind is None:
            raise FileNotFoundError(
                f"Cannot read {name!r}: it is listed, but not there, like a link that leads "
                "nowhere. Mend or remove it, or name the shards with a glob."
            )
        if kind == "folder":
            if store.is_local and Path(folder).resolve().is_relative_to(Path(name).resolve()):
                return []  # A link to a folder that is being searched already.
            if depth == _MAX_DEPTH:
                raise OSError(f"Cannot search {name!r}: it is over {_MAX_DEPTH} folders down.")
            return _find_in(store, name, depth + 1)
        reader = registry.record_reader(store, name)
        return [(store, name, reader)] if reader else []

    places = [(store, f"{folder}/{child}") for child in sorted(children, key=natural_key)]
    found = each(find, places) if depth == 0 else [find(*place) for place in places]
    return [file for some in found for file in some]


def _has_index(store: Store, folder: str) -> bool:
    is_query = not store.is_local and "?" in folder
    return not is_query and store.version(f"{folder}/{INDEX_NAME}") != 0
