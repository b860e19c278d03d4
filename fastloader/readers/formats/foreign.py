"""Wraps arrays that only their own library can read, such as xarray's and dask's."""

import itertools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.readers.formats import meaning
from fastloader.readers.formats.part import (
    MAX_CHUNK_BYTES,
    Box,
    MemoryPart,
    Part,
    Shape,
    choose_key,
    native_order,
)
from fastloader.readers.storage.counters import SharedCounters
from fastloader.readers.storage.secrets import masked


def _values(array: Any, box: Box, label: str) -> np.ndarray:
    values = array[box]
    if getattr(values, "__dask_graph__", lambda: None)() is not None:
        # dask's pool of threads does not survive a fork, and the loader has its own workers.
        values = values.compute(scheduler="synchronous")
    if np.ma.is_masked(values):
        if values.dtype.kind not in "fc":
            raise ValueError(
                f"Cannot read {label}: some of its {values.dtype} values are masked, and only "
                "floats have NaN for that. Fill them first, or turn its masking off."
            )
        values = values.filled(np.nan)
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def _delivered_dtype(source: Any, label: str) -> np.dtype:
    """An object's `dtype` may be the stored one, while slicing scales its values."""
    try:
        corner = source[tuple(slice(0, min(1, length)) for length in source.shape)]
        corner = np.asarray(corner.toarray() if hasattr(corner, "toarray") else corner)
    except (TypeError, IndexError, NotImplementedError) as error:
        raise TypeError(f"Cannot open {label}: it cannot be sliced ({error}).") from error
    if corner.ndim != len(source.shape):
        raise TypeError(f"Cannot open {label}: slicing it does not give an array of its axes.")
    # The length of text may differ between slices.
    is_text = corner.dtype.kind in "SU" and np.dtype(source.dtype).kind == corner.dtype.kind
    return np.dtype(source.dtype) if is_text else corner.dtype


def _is_netcdf4(source: Any) -> bool:
    return type(source).__module__.startswith("netCDF4") and type(source).__name__ == "Variable"


class ForeignPart(Part):
    """Reads rows of an object with `shape`, `dtype` and slicing.

    Nothing tells when its source changes, so its cached chunks last for one pass of a loader.
    """

    given_meaning: meaning.Meaning | None = None

    def __init__(
        self,
        array: Any,
        *,
        label: str,
        chunks: Shape | None,
        obstacle: str,
        is_cached: bool = True,
        rows: range | None = None,
        dtype: np.dtype | None = None,
    ) -> None:
        self.array, self.label, self.obstacle = array, label, obstacle
        self.format = type(array).__module__.partition(".")[0]
        self.shape = tuple(array.shape)
        self.dtype = np.dtype(array.dtype if dtype is None else dtype)
        self._first_row = 0
        if rows is not None:
            self._first_row, self.shape = rows.start, (len(rows), *self.shape[1:])
            self.continues_last = rows.start > 0
        self.chunks = chunks and tuple(map(int, chunks))
        has_fixed_size = not self.dtype.hasobject and self.dtype.itemsize > 0
        fits = has_fixed_size and self.chunk_bytes <= MAX_CHUNK_BYTES
        self.is_decoded = bool(is_cached and chunks and fits)
        self.is_direct = not self.is_decoded
        self._generation = SharedCounters()
        self._identity = uuid.uuid4().hex

    def chunk_map(self) -> _core.ChunkMap:
        layout = self.layout(identity=self._identity)
        return _core.library_map(layout, self.read_chunk, self._generation.core)

    def read_box(self, box: Box) -> np.ndarray:
        if self._first_row:
            box = (slice(box[0].start + self._first_row, box[0].stop + self._first_row), *box[1:])
        values = _values(self.array, box, self.label)
        if (wanted := tuple(part.stop - part.start for part in box)) != values.shape:
            raise ValueError(f"Cannot read {self.label}: it gave {values.shape} for {wanted}.")
        if native_order(values.dtype) == native_order(self.dtype):
            return values
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(self.dtype)
            is_exact = (cast.astype(values.dtype) == values) | ((values != values) & (cast != cast))
        if not is_exact.all():
            raise ValueError(
                f"Cannot read {self.label}: it was opened as {self.dtype}, but gave values of "
                f"{values.dtype} that this cannot hold."
            )
        return cast

    def attributes(self) -> dict[str, Any]:
        found = getattr(self.array, "attrs", None)
        return dict(found) if isinstance(found, Mapping) else {}

    def meaning(self, of_group: bool = False) -> meaning.Meaning:
        if _is_netcdf4(self.array):
            return meaning.of_netcdf4(self.array)
        return self.given_meaning or meaning.Meaning(meaning.facts_in(self.attributes()))

    def begin_pass(self) -> None:
        self._generation.core.next_generation()

    def held(self) -> list[object]:
        return [self.array]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._generation.is_received:  # A copy counts its generations from zero again.
            self._identity = uuid.uuid4().hex


def _parts_by_blocks(
    array: Any, blocks: tuple[Shape, ...], label: str, obstacle: str
) -> list[ForeignPart]:
    """Makes a part for each run of equal blocks on axis 0, so that our chunks are dask's."""
    inner = tuple(max(lengths) for lengths in blocks[1:])
    runs = [(length, len(list(run))) for length, run in itertools.groupby(blocks[0]) if length]
    parts: list[ForeignPart] = []
    start = 0
    for length, count in runs or [(1, 0)]:
        rows = range(start, start + length * count)
        chunks = (length, *inner)
        parts.append(ForeignPart(array, label=label, chunks=chunks, obstacle=obstacle, rows=rows))
        start = rows.stop
    return parts


def from_xarray(source: Any, key: str | None) -> list[Part]:
    if hasattr(source, "data_vars"):
        if key is None or key.strip("/") not in source.variables:
            key = choose_key(list(map(str, source.data_vars)), key, "the xarray Dataset")
        source = source[key.strip("/")]
    label = f"the xarray variable {getattr(source, 'name', None)!r}"
    if isinstance(file := source.encoding.get("source"), str):
        label += f" of {masked(file)!r}"
    parts = _parts_of_variable(getattr(source, "variable", source), label)
    said = meaning.of_xarray(source)
    for part in parts:
        part.is_stored_form, part.given_meaning = False, said
    return [*parts]


def _parts_of_variable(variable: Any, label: str) -> Sequence[MemoryPart | ForeignPart]:
    obstacle = "xarray decodes and selects its values"
    if variable.chunks:
        return _parts_by_blocks(variable, variable.chunks, label, obstacle)
    if getattr(variable, "_in_memory", False):
        part = MemoryPart(np.asarray(variable.values), label)
        part.given_attributes = variable.attrs
        return [part]
    stored = variable.encoding.get("preferred_chunks")
    chunks = None
    if stored and variable.ndim:
        chunks = tuple(max(1, min(n, stored.get(dim, n))) for dim, n in variable.sizes.items())
    return [ForeignPart(variable, label=label, chunks=chunks, obstacle=obstacle)]


def from_sliceable(source: Any) -> list[Part]:
    label = f"the {type(source).__name__} object"
    if _is_netcdf4(source):
        label = f"{source.name!r} in {masked(source.group().filepath())!r}"
    obstacle = f"it is read by {type(source).__module__.partition('.')[0]}"
    blocks = getattr(source, "chunks", None)
    if blocks and all(isinstance(lengths, tuple) for lengths in blocks):
        return [*_parts_by_blocks(source, blocks, label, obstacle)]
    dtype = _delivered_dtype(source, label)
    return [ForeignPart(source, label=label, chunks=None, obstacle=obstacle, dtype=dtype)]
