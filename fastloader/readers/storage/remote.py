"""Defines the stores for URLs, and for mounted drives that are staged on a local disk."""

import contextlib
import copy
import os
import pickle
import re
import sys
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from fastloader import _core
from fastloader.contract import pass_hooks
from fastloader.contract.pickles import is_pickling_for_worker
from fastloader.readers.storage.cache import Cache, nearest_existing
from fastloader.readers.storage.secrets import masked
from fastloader.readers.storage.slow_file import SlowFile
from fastloader.readers.storage.staging import Staging
from fastloader.readers.storage.stores import Kind, LocalStore, Store

if TYPE_CHECKING:
    from fastloader.readers.storage.url_backend import UrlBackend

_PROTOCOL = re.compile(r"([a-zA-Z][\w+.-]+)(?:://|::)")
# A web server need not list a folder, so one is known by what it holds.
_FOLDER_MARKS = ("zarr.json", ".zarray", ".zgroup", "index.json")
_SETTINGS_PREFIXES = ("AWS_", "FSSPEC_", "HF_", "FASTLOADER_REMOTE_")

_stores = weakref.WeakValueDictionary[object, "UrlStore | DriveStore"]()
_live: "weakref.WeakSet[UrlStore]" = weakref.WeakSet()


class UrlStore(Store):
    is_local = False

    def __init__(self, backend: "UrlBackend") -> None:
        self.backend = backend
        self.staging = backend.staging
        self._storage = _core.SlowStorage(backend, self.staging.core if self.staging else None)
        _live.add(self)

    @property
    def core(self) -> _core.SlowStorage:
        return self._storage

    def __reduce__(self) -> tuple[Any, ...]:
        backend = copy.copy(self.backend)
        # The settings may hold keys, and any other pickle may go into a checkpoint.
        backend.config = _what_pickles(backend.config) if is_pickling_for_worker() else {}
        return UrlStore, (backend,)

    def version(self, name: str) -> int:
        return self.core.version_and_size(os.fsencode(name))[0]

    def kind(self, name: str) -> Kind | None:
        refusal = None
        # The likelier goes first, since some servers answer badly when asked about a folder.
        looks_like_file = re.search(r"\?|\.(?!zarr$)[^/]*$", name.rpartition("/")[2], re.IGNORECASE)
        kinds: tuple[Kind, Kind] = ("file", "folder") if looks_like_file else ("folder", "file")
        for kind in kinds:
            names = [name] if kind == "file" else [f"{name}/{mark}" for mark in _FOLDER_MARKS]
            try:
                if any(_core.versions(self.core, list(map(os.fsencode, names)))):
                    return kind
            except PermissionError as error:  # S3 says this of a missing key, if it may not list.
                refusal = refusal or error
        if refusal is not None:
            raise refusal
        try:
            return "folder" if self.children(name) else None
        except FileNotFoundError:
            return None

    def open(self, name: str) -> BinaryIO:
        return cast(BinaryIO, SlowFile(self.core, name))

    def children(self, name: str) -> dict[str, Kind | None]:
        return self.backend.children(name)

    def for_library(self, name: str) -> tuple[str, dict[str, Any]]:
        from fastloader.readers.storage.fsspec_client import options_by_protocol

        # These have the session that keeps credentials from following a redirect.
        options = options_by_protocol(url := self.backend.secrets.reveal(name), self.backend.config)
        return url, options if "::" in url else options.get(self.backend.protocol, {})

    def refresh(self) -> None:
        self.core.refresh()


class DriveStore(LocalStore):
    def __init__(self, staging: Staging) -> None:
        self.staging = staging
        self._storage = _core.SlowStorage(None, staging.core)

    def __reduce__(self) -> tuple[Any, ...]:
        return DriveStore, (self.staging,)

    def refresh(self) -> None:
        self.staging.warn_if_failing()


@pass_hooks.at_pass_end
def _end_pass() -> None:
    """Makes a worker forget what it knows of URLs, and give up the thread and its sockets."""
    for store in list(_live):
        store.refresh()
    if io_thread := sys.modules.get("fastloader.readers.storage.io_thread"):
        io_thread.stop()


def remote_place(location: str, cache: Cache | None) -> tuple[Store, str] | None:
    """Gives the store and the name there, or None for a path that is read where it is."""
    directory, disk = (None, None) if cache is None else (cache.directory, cache.disk)
    match = _PROTOCOL.match(location)
    protocol = match[1].lower() if match else None
    if protocol is None and (directory is None or _device(location) == _device(directory)):
        return None
    key = protocol, directory, disk, protocol and _settings(), masked(location) != location
    store = _stores.get(key)
    if store is None or not _is_reusable(store):
        staging = None if directory is None else Staging(directory, disk)
        if protocol is not None:
            from fastloader.readers.storage.url_backend import UrlBackend

            store = UrlStore(UrlBackend(protocol, staging, _fsspec_config()))
        else:
            store = DriveStore(cast(Staging, staging))
        _stores[key] = store
    store.refresh()
    return store, store.backend.secrets.hide(location) if isinstance(store, UrlStore) else location


def _is_reusable(store: UrlStore | DriveStore) -> bool:
    if isinstance(store, UrlStore) and store.backend.has_guessed:
        return False
    return store.staging is None or store.staging.is_in_place()


def _fsspec_config() -> dict[str, Any]:
    """Copies it, since a spawned worker reads fsspec's files but not what code has set."""
    config = getattr(sys.modules.get("fsspec.config"), "conf", {})
    return {protocol: copy.copy(options) for protocol, options in config.items()}


def _what_pickles(config: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the likes of an SSL context. A worker then has what its own imports set."""
    kept = {}
    for protocol, options in config.items():
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            pickle.dumps(options)
            kept[protocol] = options
    return kept


def _settings() -> str:
    """Gathers what decides which server a URL means, and how it is asked."""
    variables = [item for item in os.environ.items() if item[0].startswith(_SETTINGS_PREFIXES)]
    return repr((variables, _fsspec_config()))


def _device(location: str | os.PathLike[str]) -> int:
    """Asks the nearest folder that exists, since this may be a pattern or yet to be made."""
    return nearest_existing(Path(os.path.abspath(location))).stat().st_dev
