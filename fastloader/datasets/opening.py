"""`fastloader.open` and `fastloader.stack`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastloader.compat.frames import users_stack_level
from fastloader.datasets import views
from fastloader.datasets.array import Array
from fastloader.formats import converted
from fastloader.formats.detect import open_parts, open_raw_parts
from fastloader.formats.part import Part
from fastloader.formats.raw import RawLayout
from fastloader.storage.cache import Cache, check_cache
from fastloader.storage.names import is_location


def open(
    source: Any,
    key: str | None = None,
    *,
    cache: Cache | None = None,
    decode: bool | None = None,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int = 0,
) -> Array:
    """Open an array for reading. Nothing but its metadata is read yet.

    Args:
        source: A path or URL of an HDF5, NetCDF-4, MATLAB 7.3, .npy or .npz file or a Zarr store;
            an h5py, zarr, xarray or NumPy array; or a glob or list of these, joined along axis 0.
        key: Which array of the file. It may be left out if there is only one. The matches of a
            glob, such as "data/demo_*/actions", are joined too. A CSR group opens as dense.
        cache: Where decoded chunks are kept. By default, a modest one that the process shares.
        decode: True applies each file's scale_factor, add_offset and missing values, as xarray
            does. False gives the stored numbers. So does None, with a warning if they are packed.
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
    if isinstance(source, Array) and key is None and cache is None and not decode:
        return source

    items = source if isinstance(source, list | tuple) else [source]
    arrays = [item for item in items if isinstance(item, Array)]
    if not arrays or (arrays[0] is source and key is not None):
        return Array(_decoded(open_parts(source, key, cache), decode), cache)
    if any(isinstance(array, views.Derived) for array in arrays):
        if decode:
            raise ValueError("Pass decode=True where the files are opened, before view or stack.")
        members = [
            item._with_parts(_as_it_is, cache)
            if isinstance(item, Array) and cache is not None
            else open(item, None if isinstance(item, Array) else key, cache=cache, decode=decode)
            for item in items
        ]
        return members[0] if len(members) == 1 else views.join(members)
    cache = cache or next((array._cache for array in arrays if array._has_own_cache), None)
    parts: list[Part] = []
    for item in items:
        parts += item._all_parts if isinstance(item, Array) else open_parts(item, key, cache)
    # An Array had its warning when it was opened.
    return Array(_decoded(parts, bool(decode) if len(arrays) == len(items) else decode), cache)


def _as_it_is(part: Part) -> Part:
    return part


def _decoded(parts: list[Part], decode: bool | None) -> list[Part]:
    if decode:
        parts = [*map(converted.unpacked, parts)]
        dtypes = {part.dtype for part in parts if 0 not in part.shape}
        if len(dtypes) > 1 and all(dtype.kind in "iuf" for dtype in dtypes):
            return [converted.cast(part, np.result_type(*dtypes)) for part in parts]
    elif decode is None and (packed := next((p for p in parts if p.is_packed), None)):
        warnings.warn(
            f"{packed.label} is packed: it has a scale_factor or add_offset, which may differ "
            "between files, and these are the stored numbers. For the values that xarray gives, "
            "pass decode=True to fastloader.open. decode=False keeps these, without a warning.",
            stacklevel=users_stack_level(),
        )
    return parts


def stack(arrays: Iterable[Any], axis: int = 0) -> Array:
    """`np.stack`, with nothing read.

    Args:
        arrays: Of one shape: results of `open`, views, or anything that `open` takes without a key.
        axis: Where the new axis goes.
    """
    if is_location(arrays) or hasattr(arrays, "shape"):
        raise TypeError(f"stack takes a list of arrays, but got one {type(arrays).__name__}.")
    return views.stacked(map(open, arrays), axis)
