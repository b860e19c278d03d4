"""Opens HDF5 files with h5py, and finds the datasets in them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import h5py

from fastloader.formats.part import choose_key
from fastloader.storage.stores import Store

MAX_LISTED_KEYS = 100_000
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


@contextmanager
def explained(label: str) -> Iterator[None]:
    """h5py's errors for a damaged file have many types, and none names the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except LIBRARY_ERRORS as error:
        if label in str(error):
            raise
        raise OSError(f"Cannot read {label}: {error}") from error


def _open_by_path(path: str) -> Any:
    # HDF5 refuses flags that differ from those of a handle that this process already has.
    errors = []
    for options in ({"locking": False}, {}, {"swmr": True, "locking": False}, {"swmr": True}):
        try:
            return h5py.File(path, "r", **options)
        except OSError as error:
            errors.append(error)
    raise errors[0]


@contextmanager
def opened_file(store: Store, name: str, by_path: bool) -> Iterator[tuple[Any, IO[bytes] | None]]:
    """The file in h5py, and its bytes unless it had to be opened by its path.

    Through a file object, HDF5 takes no lock, and shares no cached metadata with other handles
    on the file. But it then cannot follow links to other files, or join a live writer.
    """
    with ExitStack() as stack:
        if not by_path:
            file = stack.enter_context(store.open(name))
            try:
                opened = stack.enter_context(h5py.File(file, "r"))
            except OSError:
                if not store.is_local:
                    raise
            else:
                yield opened, file
                return
        yield stack.enter_context(_open_by_path(name)), None


def _is_placeholder(dataset: Any) -> bool:
    """NetCDF stores a dimension without coordinates as a dataset that holds nothing."""
    name = dataset.attrs.get("NAME") if "NAME" in dataset.attrs else None
    return isinstance(name, bytes) and name.startswith(b"This is a netCDF dimension but not")


def keys_in(group: Any) -> list[str]:
    keys: list[str] = []
    seen: set[int] = set()

    # By links, not objects: for each object HDF5 would walk all of its chunk index.
    def note(name: bytes, link: Any) -> bool | None:
        is_new = link.type == h5py.h5l.TYPE_HARD and link.u not in seen
        if is_new and not name.startswith(b"#"):  # MATLAB's own.
            seen.add(link.u)
            if h5py.h5g.get_objinfo(group.id, name).type == h5py.h5g.DATASET:
                keys.append(name.decode(errors="surrogateescape"))
        return len(keys) >= MAX_LISTED_KEYS or None

    group.id.links.visit(note, info=True)
    return keys if len(keys) > 1000 else [key for key in keys if not _is_placeholder(group[key])]


def keys(store: Store, name: str) -> list[str]:
    with explained(repr(name)), opened_file(store, name, by_path=False) as (opened, _):
        return keys_in(opened)


def find_dataset(opened: Any, key: str | None, name: str) -> Any:
    with explained(repr(name)):
        found = opened.get(key or "/", None)
        if isinstance(found, h5py.Dataset):
            return found
        is_group = isinstance(found, h5py.Group)
        prefix = f"{key}/" if key and is_group else ""
        listed = [prefix + inner for inner in keys_in(found if is_group else opened)]
    chosen = choose_key(listed, None if is_group else key, name)
    with explained(repr(name)):
        return opened[chosen]


def may_lead_outside(opened: Any, key: str) -> bool:
    steps = key.split("/")
    for count in range(1, len(steps) + 1):
        try:
            link = opened.get("/".join(steps[:count]), getlink=True)
        except LIBRARY_ERRORS:
            return False
        if isinstance(link, h5py.ExternalLink | h5py.SoftLink):
            return True
    return False


def descriptor_of(file: Any) -> int | None:
    """The descriptor behind an h5py file that is plain and read-only."""
    if file.mode != "r" or file.driver != "sec2":
        return None
    return int(file.id.get_vfd_handle())
