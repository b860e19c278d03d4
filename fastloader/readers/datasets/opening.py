"""Defines `fastloader.open` and `fastloader.stack`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastloader.readers.datasets import stacks
from fastloader.readers.datasets.agreement import Member, check_agreement, members_of
from fastloader.readers.datasets.array import Array, Derived
from fastloader.readers.formats import converted
from fastloader.readers.formats.array_sources import open_parts, open_raw_parts, sources_in
from fastloader.readers.formats.part import Part
from fastloader.readers.formats.raw import RawLayout
from fastloader.readers.storage.cache import Cache, check_cache
from fastloader.readers.storage.names import in_order, is_location
from fastloader.readers.storage.stores import LocalStore


def open(
    source: Any,
    key: str | None = None,
    *,
    cache: Cache | None = None,
    decode: bool | None = None,
    check_join: bool = True,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int = 0,
) -> Array:
    """Opens an array for reading. Nothing but its metadata is read yet.

    Args:
        source: A path or URL of an HDF5, NetCDF-4, MATLAB 7.3, .npy or .npz file or a Zarr store;
            an h5py, zarr, xarray or NumPy array; or a glob or list of these, joined along axis 0.
        key: Which array of the file. It may be left out if there is only one. The matches of a
            glob, such as "data/demo_*/actions", are joined too. A CSR group opens as dense.
        cache: Where decoded chunks are kept. By default, a modest one that the process shares.
        decode: True applies each file's scale_factor, add_offset and missing values, as xarray
            does. False gives the stored numbers. The default is True, but an Array or an xarray
            variable stays as it was opened.
        check_join: False joins arrays even if their files differ in units, axes or labels.
        dtype, shape, offset: For a file of bare numbers. One extent may be -1, and by default
            there is one axis. The offset is in bytes.

    Raises:
        OSError: The file is missing, damaged, or of no known format.
        KeyError: It has no array of that name.
        ValueError: It has several and no key was given, or the files of a list do not agree.
    """
    check_cache(cache)
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string, but got {key!r}.")
    if decode not in (None, True, False):
        raise TypeError(f"decode must be True, False or None, but got {decode!r}.")
    if dtype is not None:
        if key is not None:
            raise ValueError(f"dtype= is for raw files, which have no key, but key={key!r}.")
        return Array(open_raw_parts(source, RawLayout.of(dtype, shape, offset), cache), cache)
    if shape is not None or offset:
        raise ValueError("shape= and offset= are for raw files, so pass dtype= too.")
    if isinstance(source, Array) and key is None and cache is None and decode is None:
        return source
    if isinstance(source, Array) and key is not None:
        raise KeyError(f"This Array is itself an array, so it has no key {key!r}.")

    local = LocalStore()
    opened = [
        item if isinstance(item, Array) else open_parts(item, key, cache, local)
        for item in sources_in(source)
    ]
    if any(isinstance(item, Derived) for item in opened):
        if decode is not None:
            raise ValueError("Pass decode= where the files are opened, before view or stack.")
        members = [_member(item, cache) for item in opened]
        joined = members[0] if len(members) == 1 else stacks.join(members)
    else:
        owned = (item._cache for item in opened if isinstance(item, Array) and item._has_own_cache)
        parts = [part for item in opened for part in _parts_of(item, decode)]
        joined = Array(converted.promoted(parts), cache or next(owned, None))
    if check_join and sum(1 if isinstance(it, Array) else sum(map(len, it)) for it in opened) > 1:
        check_agreement(_described(opened))
        joined._checks_join = not any(isinstance(item, Array) for item in opened)
    return joined


Opened = Array | list[list[Part]]


def _parts_of(item: Opened, decode: bool | None) -> list[Part]:
    parts = item._all_parts if isinstance(item, Array) else [p for some in item for p in some]
    if decode is not None:
        return [*map(converted.unpacked if decode else converted.as_stored, parts)]
    if isinstance(item, Array):
        return parts
    return [converted.unpacked(part) if part.is_stored_form else part for part in parts]


def _member(item: Opened, cache: Cache | None) -> Array:
    if not isinstance(item, Array):
        return Array(converted.promoted(_parts_of(item, None)), cache)
    return item if cache is None else item._with_parts(lambda part: part, cache)


def _described(opened: list[Opened]) -> Iterator[Member]:
    for item in opened:
        if isinstance(item, Array):
            yield Member(item._label, item._meaning(), None)
            continue
        for parts in item:
            yield from members_of(parts)


def stack(arrays: Iterable[Any], axis: int = 0) -> Array:
    """Stacks arrays as `np.stack` does, but reads nothing.

    Args:
        arrays: Of one shape: results of `open`, views, or anything that `open` takes without a key.
        axis: Where the new axis goes.
    """
    if is_location(arrays) or hasattr(arrays, "shape"):
        raise TypeError(f"stack takes a list of arrays, but got one {type(arrays).__name__}.")
    return stacks.stacked(map(open, in_order(arrays)), axis)
