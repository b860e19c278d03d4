"""Describes what a file holds, and what a shuffle of it would cost."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastloader.cli import folding
from fastloader.readers.datasets.agreement import check_agreement, members_of
from fastloader.readers.datasets.row_reader import check_joinable
from fastloader.readers.formats import array_sources, converted, key_globs, sparse
from fastloader.readers.formats.part import Part, Shape, native_order
from fastloader.readers.sampling.chunking import chunk_row_bytes, need_in_any_order
from fastloader.readers.sampling.shuffle_cost import WASTEFUL, shuffle_cost
from fastloader.readers.storage.cache import default_bytes
from fastloader.readers.storage.stores import Store
from fastloader.shortcuts.own_datasets import why_not_native

UNREADABLE = (OSError, ValueError, KeyError, ImportError)
_LEAST_CHUNKS_TO_MIX = 4


class Loading(NamedTuple):
    batch_size: int
    cache_bytes: int | None


@dataclasses.dataclass
class Shuffle:
    batch_size: int
    cache_bytes: int
    chunks_touched: float
    decoded_bytes: int
    amplification: float
    needs_sampler: bool
    cache_bytes_wanted: int | None  # If the default is not the best choice.


@dataclasses.dataclass
class Entry:
    key: str | None
    format: str = ""
    files: int = 0
    shape: Shape = ()  # Joined along axis 0, or the largest extents of arrays that do not join.
    dtype: str = ""
    size_bytes: int | None = None
    chunks: Shape | None = None
    chunk_bytes: int | None = None
    codecs: tuple[str, ...] = ()
    native: bool = False
    why_not_native: str | None = None
    shuffle: Shuffle | None = None
    code: str | None = None
    error: str | None = None
    matches: int = 1  # Of a key that is a glob, in the first file.
    least_shape: Shape | None = None  # Only of arrays that do not join.


class Described(NamedTuple):
    entry: Entry
    parts: Sequence[Part] = ()
    keys: Sequence[str | None] = ()  # Those that the entry's key matches in the first file.


class Inventory:
    """Describes the arrays of files that are to be joined, given as one list for each glob."""

    def __init__(
        self,
        files: list[list[tuple[Store, str]]],
        loading: Loading,
        on_opening: Callable[[str], None],
    ) -> None:
        self._files, self._loading, self._on_opening = files, loading, on_opening
        self._opened: dict[tuple[str, str | None], Part] = {}
        self._described: dict[str | None, Described] = {}

    def describe(self, key: str | None) -> Described:
        if key not in self._described:
            keys = {
                file: array_sources.keys_in_file(*file, key)
                for some in self._files
                for file in some
            }
            by_glob = [
                [self._open(*file, each) for file in some for each in keys[file]]
                for some in self._files
            ]
            parts = converted.promoted([part for some in by_glob for part in some])
            described = describe_parts(key, parts, keys[self._files[0][0]], self._loading)
            if len(parts) > 1 and described.entry.least_shape is None:
                check_agreement(member for some in by_glob for member in members_of(some))
            described.entry.files = sum(map(len, self._files))
            self._described[key] = described
        return self._described[key]

    def describe_or_blame(self, key: str | None) -> Described:
        try:
            return self.describe(key)
        except UNREADABLE as error:
            return Described(Entry(key, error=str(error)))

    def folded(self, keys: Sequence[str | None]) -> list[str | None]:
        """Puts one key in the place of a sparse matrix's arrays, and globs for repeated groups."""
        named = [key for key in keys if key]
        for group in [key.removesuffix("/indptr") for key in named if key.endswith("/indptr")]:
            if self.describe_or_blame(group).parts:
                members = [f"{group}/{name}" for name in sparse.MEMBERS]
                named = [*dict.fromkeys(group if key in members else key for key in named)]
        return [*folding.fold(named)] or [None]

    def _open(self, store: Store, name: str, key: str | None) -> Part:
        if (name, key) not in self._opened:
            self._on_opening(key or name)
            part = array_sources.open_array_or_matrix(store, name, key)
            self._opened[name, key] = converted.unpacked(part)
        return self._opened[name, key]


def describe_parts(
    key: str | None, given: Sequence[Part], keys: Sequence[str | None], loading: Loading
) -> Described:
    parts = [part for part in given if part.shape[:1] != (0,)] or given[:1]
    first, obstacle = parts[0], next((part.obstacle for part in parts if part.obstacle), None)
    for part in parts:
        part.check_limits()
    entry = Entry(
        key,
        first.format,
        len(given),
        dtype=str(native_order(first.dtype)),
        size_bytes=sum(math.prod(part.shape) * part.dtype.itemsize for part in parts),
        chunks=first.chunks,
        chunk_bytes=first.chunk_bytes if first.chunks or first.is_decoded else None,
        codecs=first.codecs,
        native=obstacle is None,
        why_not_native=obstacle,
        matches=len(keys),
    )
    try:
        check_joinable(parts)
    except ValueError:
        kinds = {(len(part.shape), native_order(part.dtype)) for part in given}
        if not key_globs.is_glob(key) or len(given) != len(keys) or len(kinds) > 1:
            raise
        extents = list(zip(*(part.shape for part in given), strict=True))
        entry.shape, entry.least_shape = tuple(map(max, extents)), tuple(map(min, extents))
        return Described(entry, given, keys)
    entry.shape = (sum(part.shape[0] for part in parts), *first.shape[1:]) if first.shape else ()
    if entry.shape and entry.size_bytes and (decoded := [p for p in parts if p.is_cached]):
        chunked = [p.values if isinstance(p, sparse.SparsePart) else p for p in decoded]
        entry.shuffle = _shuffle(
            sum(part.grid[0] for part in chunked),
            max(map(chunk_row_bytes, decoded)),
            entry.size_bytes // entry.shape[0],
            default_bytes(need_in_any_order(parts)),
            loading,
        )
    return Described(entry, given, keys)


def describe_records(dataset: Any, loading: Loading) -> Entry:
    maker, sources = dataset._files.makers[:1], dataset._files.sources
    is_dict = bool(maker) and maker[0].is_dict
    entry = _entry_of(dataset, sources[0].format, len(sources))
    entry.dtype = f"columns {', '.join(c.name for c in maker[0].columns)}" if is_dict else "bytes"
    if chunking := dataset._chunking():
        entry.chunk_bytes = chunking.chunk_bytes
        sizes = chunking.chunk_bytes, chunking.sample_bytes, chunking.budget_bytes
        entry.shuffle = _shuffle(len(chunking.starts) - 1, *sizes, loading)
    return entry


def describe_sample_files(dataset: Any) -> Entry:
    entry, first = _entry_of(dataset, "npy", len(dataset)), dataset[0]
    entry.dtype = f"a file each, the first of them {first.shape} {first.dtype}"
    return entry


def _entry_of(dataset: Any, format_name: str, files: int) -> Entry:
    why = why_not_native(dataset)
    return Entry(None, format_name, files, (len(dataset),), native=not why, why_not_native=why)


def _shuffle(
    chunks: int, chunk_bytes: int, sample_bytes: int, default_bytes: int, loading: Loading
) -> Shuffle:
    budget_bytes = default_bytes if loading.cache_bytes is None else loading.cache_bytes
    cost = shuffle_cost(
        chunks=chunks,
        chunk_bytes=chunk_bytes,
        budget_bytes=budget_bytes,
        sample_bytes=sample_bytes,
        batch_size=loading.batch_size,
    )
    is_wasteful, wanted_bytes = cost.amplification >= WASTEFUL, loading.cache_bytes
    if is_wasteful and wanted_bytes is None:  # More chunks at a time mix better.
        wanted_bytes = max(_LEAST_CHUNKS_TO_MIX * chunk_bytes, min(chunks * chunk_bytes, 2 << 30))
    return Shuffle(
        loading.batch_size,
        budget_bytes,
        round(cost.chunks, 1),
        round(cost.decoded_bytes),
        round(cost.amplification, 1),
        is_wasteful,
        wanted_bytes,
    )
