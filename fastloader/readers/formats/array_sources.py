"""Opens the parts that a path, a glob or another library's array stands for."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastloader.compat.frames import users_stack_level
from fastloader.readers.formats import foreign, key_globs, meaning, registry, sparse, zarr
from fastloader.readers.formats.part import MemoryPart, Part
from fastloader.readers.formats.raw import RawLayout, RawPart
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.names import expand, expand_by_glob, in_order, is_location, resolve
from fastloader.readers.storage.stores import LocalStore, Store


def list_keys(store: Store, name: str) -> Sequence[str | None]:
    kind, name = registry.array_reader(store, name, None)
    return kind.keys_in(store, name)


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
    locate = functools.partial(resolve, cache=cache, local=local)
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
    kind, name = registry.array_reader(store, name, key)
    return _array_or_matrix(lambda each: [kind.from_file(store, name, each)], key)[0]


def keys_in_file(store: Store, name: str, key: str | None) -> Sequence[str | None]:
    if key is None or not key_globs.is_glob(key):
        return [key]
    kind, name = registry.array_reader(store, name, None)
    return kind.keys_like(store, name, key)


def _keys_in_object(source: Any, key: str | None) -> Sequence[str | None]:
    is_group = hasattr(source, "keys") and (_is_from(source, "h5py") or _is_from(source, "zarr"))
    if key is None or not (is_group and key_globs.is_glob(key)):
        return [key]
    return key_globs.matching_keys(key, key_globs.children_in_group(source), repr(source))


def sources_in(source: Any) -> list[Any]:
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
    """Gives one list for each part of a source, or for those whose order came from one glob."""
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
