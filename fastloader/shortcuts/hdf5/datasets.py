"""Describes the datasets of a user's open h5py files, so that the engine can read them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import h5py

from fastloader import _core, system
from fastloader.contract.declined import Declined, decline_if
from fastloader.readers.formats.hdf5 import Hdf5Part
from fastloader.readers.formats.hdf5_file import (
    descriptor_of,
    path_of,
    uses_other_files,
    version_at_path,
    version_of,
)
from fastloader.readers.formats.hdf5_index import QUICK_CHUNKS
from fastloader.readers.storage.stores import LocalStore
from fastloader.shortcuts.array_reads import ERRORS

LISTED_MEMBERS = 32  # The parent lists this many of a group. Workers find any others.


class Key(NamedTuple):
    """Names one dataset, alike for every handle on it and in every process."""

    version: int  # This is its file's.
    address: tuple[int, int]


def file_version(member: Any) -> int | None:
    """Gives the version of a member's open file, if that is plain and read-only."""
    if (descriptor := descriptor_of(member)) is None:
        return None
    return version_of(descriptor, _path_of(member, descriptor))


class OpenFile(NamedTuple):
    version: int
    descriptor: int  # The extension reads through it.
    is_lent: bool  # If not, the extension opens the file itself, and asks about it at each read.


def open_file(member: Any) -> OpenFile | None:
    """Describes a dataset's open file, if that is plain and read-only."""
    if (descriptor := descriptor_of(member)) is None:
        return None
    version = version_of(descriptor, _path_of(member, descriptor))
    is_lent = _core.CAN_BORROW_DESCRIPTORS and not _may_have_a_writer(member)
    return OpenFile(version, system.handle_of(descriptor), is_lent)


def _may_have_a_writer(member: Any) -> bool:
    """Looks for a SWMR writer, the only one that HDF5 lets change a file under an open handle."""
    file = h5py.h5i.get_file_id(member.id)
    if not file.get_intent() & h5py.h5f.ACC_SWMR_READ:
        return False
    properties = file.get_create_plist()
    return not hasattr(properties, "get_version") or properties.get_version()[0] >= 3


def _path_of(member: Any, descriptor: int) -> str:
    return path_of(descriptor, os.fsdecode(h5py.h5f.get_name(member.id)))


def key_of(dataset: Any) -> Key | None:
    version = file_version(dataset)
    return None if version is None else Key(version, h5py.h5g.get_objinfo(dataset.id).objno)


def _is_unchanged(dataset: Any, fresh: Any, opened: Any) -> bool:
    addresses = {h5py.h5g.get_objinfo(each.id).objno for each in (fresh, dataset)}
    return (
        not uses_other_files(fresh)
        and fresh.id.fileno == opened.id.fileno
        and len(addresses) == 1
        and all(getattr(fresh, n) == getattr(dataset, n) for n in ("shape", "dtype", "chunks"))
    )


def _with_whole_records(part: Hdf5Part) -> Hdf5Part:
    """Makes records native if they are all numbers. What h5py leaves in gaps is not defined."""
    names = part.dtype.names or ()
    is_full = sum(part.dtype[name].itemsize for name in names) == part.dtype.itemsize
    return part.for_field(names[0]) if is_full and part.storage.native_fields == {*names} else part


def describe(dataset: Any, key: Key, may_change: bool = True) -> Hdf5Part:
    """Goes by the file as it is now, of which the user's handle may have cached older metadata.

    It raises Declined if C++ cannot read the dataset.
    """
    try:
        descriptor, store = descriptor_of(dataset), LocalStore()
        if uses_other_files(dataset):
            raise Declined("its values are in other files")
        if descriptor is None or dataset.name is None or not dataset.shape or not dataset.size:
            raise Declined("it is a scalar, is empty, or has no name")
        # By its path, as the descriptor may be closed after each sample.
        path = _path_of(dataset, descriptor)
        version = version_at_path(descriptor, path)
        if version is None or not _core.have_same_stamps(version, key.version):
            raise Declined("its file has changed, or is no longer at its path")
        if may_change and not _core.is_settled(version):
            raise Declined("its file is so new that its time stamps would not show a rewrite")
        with system.read_apart(descriptor) as file, h5py.File(file, "r") as opened:
            fresh = opened[dataset.name]
            if not _is_unchanged(dataset, fresh, opened):
                raise Declined("its file has changed since it was opened")
            if fresh.dtype.metadata:
                raise Declined("its elements are not plain numbers")
            part = Hdf5Part(fresh, store, path, version, by_path=False, is_variable=False)
            part = _with_whole_records(part)
            if part.values is not None:
                raise Declined("it is stored in its header")
            part.check_limits()
            part.build_index(fresh, file)
    except ERRORS as error:
        raise Declined(f"it cannot be indexed ({error})") from None
    decline_if(part.obstacle)
    return part


def _datasets_in(group: Any, depth: int = 2) -> Iterator[Any]:
    if len(group) > LISTED_MEMBERS:
        return
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            continue
        member = group[name]
        if isinstance(member, h5py.Dataset):
            yield member
        elif isinstance(member, h5py.Group) and depth > 1:
            yield from _datasets_in(member, depth - 1)


def describe_all(handle: Any) -> dict[Key, Hdf5Part]:
    """Describes a dataset, or the first of those in a file or group."""
    parts, listed_chunks = {}, 0
    for dataset in [handle] if isinstance(handle, h5py.Dataset) else _datasets_in(handle):
        if (key := key_of(dataset)) is None:
            continue
        with suppress(Declined):
            parts[key] = part = describe(dataset, key)
            # Of a file's many members, few may be read. A helper's listing costs no time here.
            listed_chunks += math.prod(part.grid) * part.is_indexed
            if listed_chunks > QUICK_CHUNKS:
                break
    return parts
