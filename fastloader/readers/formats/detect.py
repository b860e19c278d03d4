"""Tells what a source is, by its first bytes or its type, and opens its parts."""

from __future__ import annotations

import errno
import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from fastloader.compat.frames import users_stack_level
from fastloader.readers.formats import foreign, key_globs, meaning, npy, sparse, zarr
from fastloader.readers.formats.part import MemoryPart, Part
from fastloader.readers.formats.raw import RawLayout, RawPart
from fastloader.readers.storage.names import expand, expand_by_glob, in_order, is_location, resolve
from fastloader.readers.storage.stores import LocalStore, Store

if TYPE_CHECKING:
    from fastloader.readers.storage.cache import Cache

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_CONVERT_FIRST = "Unpack it first."
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`.",
    b"CDF": "NetCDF-3, which is not HDF5. Pass xarray.open_dataset(path)[key], or convert it "
    "with `nccopy -k nc4`.",
    b"MATLAB 5.0": "a MATLAB file older than version 7.3. Pass scipy.io.loadmat(path)[key], or "
    "save it with -v7.3.",
    b"\x0e\x03\x13\x01": "HDF4, not HDF5. Convert it with h4toh5.",
    b"GRIB": "a GRIB file. Open it with xarray, and pass the variable.",
    b"PAR1": "a Parquet file, which holds a table and not an array.",
    b"\x1f\x8b": f"compressed with gzip as a whole. {_CONVERT_FIRST}",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd as a whole. {_CONVERT_FIRST}",
    b"<!DOCTYPE": "a web page, probably from a failed download.",
    b"<html": "a web page, probably from a failed download.",
}


def _has_hdf5_behind_user_block(file: IO[bytes]) -> bool:
    size_bytes, offset = file.seek(0, os.SEEK_END), 512
    while offset < size_bytes:
        file.seek(offset)
        if file.read(8) == _HDF5_MAGIC:
            return True
        offset *= 2
    return False


def file_format(store: Store, name: str) -> str:
    with store.open(name) as file:
        start = file.read(64)
        if start.startswith(npy.MAGIC):
            return "npy"
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return "npz"
        if start.startswith(_HDF5_MAGIC) or _has_hdf5_behind_user_block(file):
            return "hdf5"
    known = (what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic))
    unknown = f"of no known format (HDF5, .npy, .npz or Zarr). It starts with {start[:12]!r}."
    unknown += " For a file of bare numbers, pass dtype=."
    if start.startswith(b"MATLAB 7.3"):
        unknown = "a MATLAB 7.3 file that is cut short or damaged."
    elif name.lower().endswith(".mat"):
        unknown = (
            f"not MATLAB 7.3. If it is a version 4 file, pass scipy.io.loadmat({name!r})[key]."
        )
    raise OSError(f"Cannot read {name!r}: it is {next(known, unknown) if start else 'empty.'}")


def _identify(store: Store, name: str, key: str | None) -> tuple[str, str]:
    """The format, and the name without a final "zarr.json"."""
    folder, _, base = name.rpartition("/")
    if base in zarr.METADATA_FILES:
        return "zarr", folder
    kind = store.kind(name)
    if kind == "file":
        return file_format(store, name), name
    # An object store has no folders, and a store's root need not have metadata of its own.
    if zarr.find_node(store, name) or (key and zarr.find_node(store, f"{name}/{key.strip('/')}")):
        return "zarr", name
    if kind is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if store.kind(f"{name}/index.json"):
        raise OSError(f"{name!r} looks like an MDS dataset. Use fastloader.RecordDataset.")
    raise OSError(
        f"Cannot read {name!r}: it is a folder, but not a Zarr store. To join the files in it, "
        f"pass a glob such as {name + '/*.npy'!r}."
    )


def list_keys(store: Store, name: str) -> list[str | None]:
    """The keys of the arrays in a file or store. None stands for one that is itself an array."""
    kind, name = _identify(store, name, None)
    if kind == "hdf5":
        from fastloader.readers.formats import hdf5_file

        return [*hdf5_file.keys(store, name)]
    if kind == "npz":
        return [*npy.npz_keys(store, name)]
    root = zarr.find_node(store, name) if kind == "zarr" else None
    return [None] if root is None or root.is_array else [*zarr.keys(root)]


def open_file(store: Store, name: str, key: str | None) -> Part:
    kind, name = _identify(store, name, key)
    if kind == "hdf5":
        from fastloader.readers.formats import hdf5

        return hdf5.open_part(store, name, key)
    if kind == "zarr":
        return zarr.open_part(store, name, key)
    if kind == "npz":
        return npy.NpzPart(store, name, key)
    if key and key.strip("/"):
        raise KeyError(f"{name!r} is a .npy file with one array, so it has no key {key!r}.")
    return npy.NpyPart(store, name)


def _is_from(source: object, library: str) -> bool:
    return any(base.__module__.partition(".")[0] == library for base in type(source).__mro__)


def _in_memory(values: np.ndarray) -> MemoryPart:
    if values.ndim == 1 and len(values) and values.dtype.kind in "OSUT":
        ends = values[0], values[-1]
        if all(is_location(name) and os.path.exists(name) for name in ends):
            warnings.warn(
                f"This opens an array of text, and not the files that it names, such as "
                f"{os.fsdecode(ends[0])!r}. To join those, pass list(...) of it.",
                stacklevel=users_stack_level(),
            )
    return MemoryPart(values)


def _open_object(
    source: Any, key: str | None, cache: Cache | None, local: LocalStore
) -> list[Part]:
    def locate(path: str) -> tuple[Store, str]:
        return resolve(path, cache, local)

    if _is_from(source, "xarray"):
        return foreign.from_xarray(source, key)
    if key is not None and hasattr(source, "dtype"):
        raise KeyError(
            f"This {type(source).__name__} is itself an array, so it has no key {key!r}."
        )
    if _is_from(source, "h5py") and hasattr(source, "id"):
        from fastloader.readers.formats import hdf5

        return [hdf5.from_object(source, key, locate)]
    if _is_from(source, "zarr") and hasattr(source, "store"):
        return [zarr.from_object(source, key, locate)]
    if isinstance(source, sys.modules["torch"].Tensor):
        return [MemoryPart(source.numpy(force=True), "a tensor")]
    if isinstance(source, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Pass array.filled(value).")
    if isinstance(source, np.ndarray):
        return [_in_memory(source)]
    if _is_from(source, "pandas"):
        part = _in_memory(source.to_numpy())
        part.given_meaning = meaning.of_pandas(source)
        return [part]
    if all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        return foreign.from_sliceable(source)
    raise TypeError(
        f"Cannot open a {type(source).__name__}. Pass a path, a URL, a glob, an array of h5py, "
        "zarr, xarray, NumPy or torch, or a list of these."
    )


def _array_or_matrix(opener: Callable[[str | None], list[Part]], key: str | None) -> list[Part]:
    try:
        return opener(key)
    except ValueError:  # It may be a group of several arrays.
        group = f"{key.rstrip('/')}/" if key else ""
        if matrix := sparse.open_matrix(lambda name: opener(group + name)[0]):
            return [matrix]
        raise


def open_array_or_matrix(store: Store, name: str, key: str | None) -> Part:
    return _array_or_matrix(lambda each: [open_file(store, name, each)], key)[0]


def keys_in_file(store: Store, name: str, key: str | None) -> Sequence[str | None]:
    if key is None or not key_globs.is_glob(key):
        return [key]
    if _identify(store, name, None)[0] != "hdf5":
        children = key_globs.children_in_list(list_keys(store, name))
        return key_globs.matching_keys(key, children, repr(name))
    from fastloader.readers.formats.hdf5_file import explained, opened_file

    with ExitStack() as stack:
        with explained(repr(name)):
            opened, _ = stack.enter_context(opened_file(store, name, by_path=store.is_local))
        return key_globs.matching_keys(key, key_globs.children_in_group(opened), repr(name))


def _keys_in_object(source: Any, key: str | None) -> Sequence[str | None]:
    is_group = hasattr(source, "keys") and (_is_from(source, "h5py") or _is_from(source, "zarr"))
    if key is None or not (is_group and key_globs.is_glob(key)):
        return [key]
    return key_globs.matching_keys(key, key_globs.children_in_group(source), repr(source))


def sources_in(source: Any) -> list[Any]:
    """What is to be joined, in its order."""
    is_single = is_location(source) or hasattr(source, "shape") or hasattr(source, "keys")
    if is_single or not hasattr(source, "__iter__"):
        return [source]
    if not (sources := in_order(source)):
        raise ValueError("The list of files to open is empty. Did a glob match nothing?")
    are_numbers = all(isinstance(item, int | float | np.number | np.bool_) for item in sources)
    return [np.array(sources)] if are_numbers else sources


def open_parts(
    source: Any, key: str | None, cache: Cache | None, local: LocalStore
) -> list[list[Part]]:
    """Of one source. Each inner list has one part, or those whose order came from one glob."""
    if not is_location(source):
        opener = functools.partial(_open_object, source, cache=cache, local=local)
        keys = _keys_in_object(source, key)
        return [[part for each in keys for part in _array_or_matrix(opener, each)]]
    return [
        [open_array_or_matrix(*file, each) for file in files for each in keys_in_file(*file, key)]
        for files in expand_by_glob(source, cache, local)
    ]


def open_raw_parts(source: Any, layout: RawLayout, cache: Cache | None) -> list[Part]:
    sources = sources_in(source)
    if not all(map(is_location, sources)):
        raise TypeError(f"dtype= is for the paths or URLs of raw files, but got {source!r:.80}.")
    return [RawPart(store, name, layout) for store, name in expand(sources, cache)]
