"""Opens HDF5 files with h5py, and finds the datasets in them."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import h5py

from fastloader import _core, system
from fastloader.readers.formats import netcdf
from fastloader.readers.formats.part import choose_key
from fastloader.readers.storage.stores import LocalStore, Store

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


def _open_by_path(path: str, avoids_lock: bool) -> Any:
    # HDF5 refuses flags that differ from those of any handle on the file in this process, also one
    # that comes later, or is on a virtual dataset's source. So h5py's own come first.
    errors = []
    locking: list[Any] = [{"locking": False}] if avoids_lock else [{}, {"locking": False}]
    for swmr, options in itertools.product((False, True), locking):
        try:
            return h5py.File(path, "r", swmr=swmr, **options)
        except OSError as error:
            errors.append(error)
    raise errors[0]


@contextmanager
def opened_file(
    store: Store, name: str, by_path: bool, avoids_lock: bool = False
) -> Iterator[tuple[Any, IO[bytes] | None]]:
    """Gives the file in h5py, and its bytes unless it had to be opened by its path.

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
        yield stack.enter_context(_open_by_path(name, avoids_lock)), None


def keys_in(group: Any) -> list[str]:
    keys: list[str] = []
    seen: set[int] = set()

    # It visits links, since for each object HDF5 would walk its whole chunk index.
    def note(name: bytes, link: Any) -> bool | None:
        is_new = link.type == h5py.h5l.TYPE_HARD and link.u not in seen
        if is_new and not name.startswith(b"#"):
            seen.add(link.u)
            if h5py.h5g.get_objinfo(group.id, name).type == h5py.h5g.DATASET:
                keys.append(name.decode(errors="surrogateescape"))
        return len(keys) >= MAX_LISTED_KEYS or None

    group.id.links.visit(note, info=True)
    if len(keys) <= 1000:
        keys = [key for key in keys if not netcdf.is_bare_dimension(group[key])]
    return [key.replace(netcdf.RENAMED, "") for key in keys]


def find_dataset(opened: Any, key: str | None, name: str) -> Any:
    with explained(repr(name)):
        found = _variable(opened, key or "/")
        if isinstance(found, h5py.Dataset):
            return found
        is_group = isinstance(found, h5py.Group)
        prefix = f"{key}/" if key and is_group else ""
        listed = [prefix + inner for inner in keys_in(found if is_group else opened)]
    chosen = choose_key(listed, None if is_group else key, name)
    with explained(repr(name)):
        return _variable(opened, chosen)


def _variable(opened: Any, key: str) -> Any:
    found = opened.get(key, None)
    is_bare = isinstance(found, h5py.Dataset) and netcdf.is_bare_dimension(found)
    if found is not None and not is_bare:
        return found
    group, slash, name = key.rpartition("/")
    return opened.get(group + slash + netcdf.RENAMED + name, None)


def uses_other_files(dataset: Any) -> bool:
    """Must be asked first: through a file object, even its shape may be wrong, or hang."""
    properties = dataset.id.get_create_plist()
    return properties.get_layout() == h5py.h5d.VIRTUAL or properties.get_external_count() > 0


def _places_of_sources(dataset: Any) -> dict[str, list[str]]:
    properties, folder = dataset.id.get_create_plist(), os.path.dirname(dataset.file.filename)
    names = {properties.get_virtual_filename(i) for i in range(properties.get_virtual_count())}

    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder or ".")
    bases = dict.fromkeys([*filter(None, prefixes.split(os.pathsep)), folder, ""])

    def places(name: str) -> list[str]:
        tails = name, os.path.basename(name) if os.path.isabs(name) else name
        return [os.path.join(base, tail) for base in bases for tail in tails]

    return {name: places(name) for name in names}


def check_sources(dataset: Any, label: str, looks_inside: bool) -> None:
    """Refuses a virtual dataset with missing sources, which HDF5 would fill in silence."""
    if not dataset.is_virtual:
        return
    properties, keys = dataset.id.get_create_plist(), defaultdict(set)
    for number in range(properties.get_virtual_count() if looks_inside else 0):
        keys[properties.get_virtual_filename(number)].add(properties.get_virtual_dsetname(number))
    missing = []
    for name, places in _places_of_sources(dataset).items():
        if "%" in name:  # A pattern, which stands for as many files as there are.
            continue
        place = dataset.file.filename if name == "." else next(filter(os.path.isfile, places), None)
        if place is None:
            missing.append(name)
        elif keys[name]:
            missing += [f"{key} in {name}" for key in _keys_not_in(place, keys[name])]
    if missing:
        raise FileNotFoundError(
            f"Cannot read the virtual dataset {label}: HDF5 would give its fill value in the "
            f"place of these missing sources: {sorted(missing)!r:.300}. Put them back, or name "
            "their folder in HDF5_VDS_PREFIX."
        )


def _keys_not_in(path: str, keys: set[str]) -> list[str]:
    try:
        with open(path, "rb") as file, h5py.File(file, "r") as opened:
            absent = (key for key in keys if "%" not in key and key not in opened)
            return [key for key in absent if not may_lead_outside(opened, key)]
    except LIBRARY_ERRORS:  # A writer may have it open. HDF5 has the last word at the first read.
        return []


def _is_open_without_lock(path: str) -> bool:
    """Tries it, since a file's properties do not tell in every version."""
    try:
        h5py.File(path, "r").close()
    except OSError as error:
        return "locking" in str(error)
    return False


def check_locking_of_sources(dataset: Any) -> None:
    """HDF5 cannot open a source that is open with other flags. Before 2.0 it gives fill values."""
    if h5py.version.hdf5_version_tuple >= (2,) or not dataset.is_virtual:
        return
    ours = dataset.file.filename
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    names = {os.fsdecode(h5py.h5f.get_name(each)) for each in h5py.h5f.get_obj_ids(types=kinds)}
    others = {os.path.realpath(name) for name in names - {ours}}
    last_names = {*map(os.path.basename, names | others)}
    sources = _places_of_sources(dataset).values() if others else ()
    for place in itertools.chain(*sources):
        if "%" not in place and os.path.basename(place) not in last_names:
            continue  # There may be thousands, and this runs for each read.
        numbered = re.escape(os.path.realpath(place)).replace("%b", "[0-9]+")
        for source in filter(re.compile(numbered).fullmatch, others):
            # Until 1.14.4 a source is always opened with a lock.
            inherits = h5py.version.hdf5_version_tuple >= (1, 14, 4)
            if _is_open_without_lock(source) != (inherits and _is_open_without_lock(ours)):
                raise OSError(
                    f"Cannot read {ours!r}: its source {source!r} is open in this process with "
                    "a locking= that HDF5 cannot match. Close it, or leave that argument out."
                )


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


def descriptor_of(member: Any) -> int | None:
    """Gives the descriptor behind an h5py object, if its file is plain and read-only."""
    file = h5py.h5i.get_file_id(member.id)  # `member.file` is much slower.
    is_writable = file.get_intent() & (h5py.h5f.ACC_RDWR | h5py.h5f.ACC_SWMR_WRITE)
    if is_writable or file.get_access_plist().get_driver() != h5py.h5fd.SEC2:
        return None
    return int(file.get_vfd_handle())


def path_of(descriptor: int, name: str) -> str:
    """Finds an open file, whose name may be relative to a folder that the process has left."""
    return system.whole_path(name if os.path.isabs(name) else system.path_of(descriptor) or name)


def version_of(descriptor: int, path: str) -> int:
    return _core.version_of_descriptor(system.handle_of(descriptor), os.fsencode(path))


def version_at_path(descriptor: int, path: str) -> int | None:
    """Gives None unless the file at the path is the one that is open."""
    try:
        version_of(descriptor, path)  # A drive whose inode numbers vary shows at the second look.
        found = LocalStore().version(path)
    except OSError:
        return None
    return found if _core.have_same_stamps(found, version_of(descriptor, path)) else None
