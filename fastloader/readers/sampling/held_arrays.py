"""Finds the arrays that a user's own dataset holds, and the chunks that its samples share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from fastloader.contract.declined import Declined
from fastloader.contract.reader import Reader
from fastloader.readers.formats import foreign
from fastloader.readers.formats.part import Part
from fastloader.readers.sampling.chunking import Chunking, chunking_of, need_in_order
from fastloader.readers.sampling.timeline import Timeline
from fastloader.readers.sampling.tracks import Track
from fastloader.readers.storage.cache import DEFAULT_NAME, default_bytes
from fastloader.survey.holdings import held_values, types_in

_LISTED_MEMBERS = 64
_LONGEST_WINDOW = 64  # A dataset that is shorter by more rows is taken to be a split.


def rows_read_by(length: int, rows: int, row_bytes: int, budget_bytes: int) -> int:
    """Guesses how many rows after row i sample i reads, or raises Declined."""
    if not length <= rows < 2 * length:
        raise Declined("their lengths are unrelated")
    # So many that they cannot be one sample's: the dataset is a split, at an unknown offset.
    return rows - length if (rows - length) * row_bytes <= budget_bytes // 8 else 1


def with_largest_sample(chunking: Chunking | None, length: int, rows: int) -> Chunking | None:
    """Assumes the most rows to a sample that the lengths allow, so that no cost is overstated."""
    is_sliding = length < rows < 2 * length and rows - length <= _LONGEST_WINDOW
    most_rows = rows - length + 1 if is_sliding else max(1, rows // length)
    return chunking and chunking._replace(sample_bytes=chunking.sample_bytes * most_rows)


class LibraryArray(Reader):
    """Stands for an array of h5py, zarr or xarray, which shortcuts keep in the default cache."""

    def __init__(self, parts: Sequence[Part], budget_bytes: int) -> None:
        self._parts, self._budget_bytes = parts, budget_bytes
        self._rows = sum(part.shape[0] for part in parts)

    def _chunking_under(self, length: int, is_rough: bool = False) -> Chunking | None:
        row_bytes = math.prod(self._parts[0].shape[1:]) * self._parts[0].dtype.itemsize
        reach = rows_read_by(length, self._rows, row_bytes, self._budget_bytes)
        return chunking_of(
            [Track.through_all(self._parts, reach)],
            Timeline.of_rows(length),
            budget_bytes=self._budget_bytes,
            sample_bytes=row_bytes,
            caches=frozenset({DEFAULT_NAME}),
            is_rough=is_rough,
            is_foreseen=False,
        )

    def as_sampled(self, length: int) -> Chunking | None:
        with suppress(Declined):
            return with_largest_sample(self._chunking_under(length, True), length, self._rows)
        return None


def _is(value: Any, library: str, *kinds: str) -> bool:
    return issubclass(type(value), types_in(library, *kinds))


def _library_parts(value: Any, depth: int) -> Iterator[list[Part]]:
    if _is(value, "h5py", "Dataset") or _is(value, "zarr", "Array"):
        is_decoded = not _is(value, "h5py", "Dataset") or value.id.get_create_plist().get_nfilters()
        if value.shape and all(value.shape):
            chunks = value.chunks if is_decoded else None
            yield [foreign.ForeignPart(value, label="", chunks=chunks, obstacle="")]
    elif _is(value, "xarray", "DataArray", "Variable"):
        if value.ndim and value.size:
            yield foreign.from_xarray(value, None)
    elif _is(value, "xarray", "Dataset") and depth:
        for variable in list(value.data_vars.values())[:_LISTED_MEMBERS]:
            yield from _library_parts(variable, 0)
    elif (_is(value, "h5py", "Group") or _is(value, "zarr", "Group")) and depth:
        names = list(value.keys()) if len(value) <= _LISTED_MEMBERS else []
        for name in names:
            yield from _library_parts(value.get(name), depth - 1)


def library_arrays(dataset: Any, depth: int = 2) -> list[LibraryArray]:
    """`depth` is how far into groups it looks."""
    found: list[list[Part]] = []
    for value in held_values(dataset):
        # A closed file, say, is for the dataset's own reads to report.
        with suppress(OSError, ValueError, KeyError, RuntimeError, TypeError, NotImplementedError):
            found += _library_parts(value, depth)
    budget_bytes = default_bytes(sum(map(need_in_order, found)))
    return [LibraryArray(parts, budget_bytes) for parts in found]


def chunkings_of(
    dataset: Any, with_libraries: bool = True, is_rough: bool = False
) -> dict[Reader, Chunking] | None:
    """Sample i of a user's own class is taken to be at row i of the arrays of about its length.

    None if nothing is known of how it is stored.
    """
    if isinstance(dataset, Reader):
        return {dataset: chunking} if (chunking := dataset._chunking(is_rough)) else {}
    found = {}
    for reader in (*held_readers(dataset), *(library_arrays(dataset) if with_libraries else ())):
        with suppress(Declined):
            found[reader] = reader._chunking_under(len(dataset), is_rough)
    return {reader: chunking for reader, chunking in found.items() if chunking} if found else None


def held_readers(dataset: Any) -> list[Reader]:
    held = () if isinstance(dataset, Reader) else held_values(dataset)
    return [value for value in held if issubclass(type(value), Reader)]


def keep_shared_chunks(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        for reader in held_readers(leaf):
            with suppress(Declined):
                reader._keep_shared_chunks(len(leaf))


def chunkings_of_version_1(dataset: Any) -> dict[Reader, Chunking]:
    """Finds them as the first release did, whose checkpoints are positions in their order."""
    held = [dataset] if isinstance(dataset, Reader) else getattr(dataset, "__dict__", {}).values()
    found: Any = ((each, each._chunking()) for each in held if issubclass(type(each), Reader))
    return {reader: c for reader, c in found if c and len(reader) == len(dataset)}
