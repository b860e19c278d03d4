"""Reads a CSR matrix in a group of an HDF5 file or a Zarr store, as AnnData writes it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.readers.formats.meaning import Meaning
from fastloader.readers.formats.part import Box, Part, Slabs, native_order

MEMBERS = ("data", "indices", "indptr")
MAX_ROW_BYTES = 1 << 30


def _encoding(attributes: dict[str, Any]) -> str:
    name = attributes.get("encoding-type", attributes.get("h5sparse_format", ""))
    return (name.decode() if isinstance(name, bytes) else str(name)).removesuffix("_matrix")


def open_matrix(open_member: Callable[[str], Part]) -> Part | None:
    try:
        members = [open_member(name) for name in MEMBERS]
    except (KeyError, ValueError):
        return None
    is_sparse = _encoding(members[0].group_attributes()) in ("csr", "csc")
    return SparsePart(*members) if is_sparse else None


class SparsePart(Part):
    has_even_slabs = False

    def __init__(self, values: Part, columns: Part, starts: Part) -> None:
        self.values, self.columns, self._starts_part = self._members = values, columns, starts
        self.format, self.codecs = f"{values.format} CSR", values.codecs
        self.store, self.file, self.version = values.store, values.file, values.version
        self.label = values.label.replace("/data'", "'", 1)
        self.dtype = native_order(values.dtype)
        attributes = self.attributes()
        if _encoding(attributes) != "csr":
            raise ValueError(
                f"Cannot read {self.label} by rows: it is a CSC matrix, which is stored by "
                "columns. Write it again after `.tocsr()`."
            )
        shape = np.ravel(attributes.get("shape", attributes.get("h5sparse_shape", ())))
        self._expect(shape.shape == (2,) and shape.dtype.kind in "iu", "it has no shape")
        self._expect(shape.min() >= 0, "its shape is negative")
        self.shape = tuple(shape.tolist())
        if self.shape[1] * self.dtype.itemsize > MAX_ROW_BYTES:
            raise OSError(f"Cannot read {self.label}: one dense row is over the limit of 1 GiB.")
        self._expect(starts.shape == (self.shape[0] + 1,), "indptr does not match its rows")
        are_lines = len(values.shape) == 1 and values.shape == columns.shape
        self._expect(are_lines, "data and indices differ in length")
        self._expect({columns.dtype.kind, starts.dtype.kind} <= {*"iu"}, "an index is no integer")
        self.is_decoded = values.is_decoded or columns.is_decoded
        self._is_odd = self.dtype.kind not in "biuf" or self.dtype.char in "eg"
        self.is_direct = (
            self._is_odd or values.is_direct or columns.is_direct or 0 in self.shape + values.shape
        )
        self._starts: np.ndarray | None = None

    def _expect(self, is_sound: Any, fault: str) -> None:
        if not is_sound:
            raise OSError(f"Cannot read {self.label}: this CSR matrix is damaged ({fault}).")

    @property
    def obstacle(self) -> str | None:  # type: ignore[override]
        odd = f"a sparse matrix of {self.dtype} is left to NumPy" if self._is_odd else None
        return self.values.obstacle or self.columns.obstacle or odd

    @property
    def is_cached(self) -> bool:
        return not self.is_direct and (self.values.is_cached or self.columns.is_cached)

    @property
    def chunk_bytes(self) -> int:
        return sum(part.chunk_bytes for part in self._members[:2] if part.is_cached)

    @property
    def starts(self) -> np.ndarray:
        if self._starts is None:
            starts = self._starts_part.read_any_box((slice(0, self.shape[0] + 1),)).astype(np.int64)
            self._starts_part.after_read()
            is_inside = starts[0] >= 0 and starts[-1] <= self.values.shape[0]
            self._expect(is_inside and (np.diff(starts) >= 0).all(), "indptr is out of order")
            self._starts = starts
        return self._starts

    def slabs(self, axis: int) -> Slabs:
        cached = [part for part in self._members[:2] if part.is_cached]
        if axis or not cached:
            return super().slabs(axis)
        lead = max(cached, key=lambda part: part.chunk_shape[0])
        bounds = np.flatnonzero(np.diff(self.starts[:-1] // lead.chunk_shape[0], prepend=-1))
        first, end = self.starts[bounds], self.starts[[*bounds[1:], -1]]
        before = sum(first // part.chunk_shape[0] * float(part.chunk_bytes) for part in cached)
        through = sum(-(-end // part.chunk_shape[0]) * float(part.chunk_bytes) for part in cached)
        return Slabs(bounds, np.asarray(before), np.asarray(through))

    def attributes(self) -> dict[str, Any]:
        return self.values.group_attributes()

    def cf_attributes(self) -> dict[str, Any]:
        return {}

    def meaning(self, of_group: bool = False) -> Meaning:
        return self.values.meaning(of_group=True)

    def chunk_map(self) -> _core.ChunkMap:
        maps = self.values.chunk_map(), self.columns.chunk_map()
        return _core.sparse_map(self.layout(), *maps, self.starts)

    def read_box(self, box: Box) -> np.ndarray:
        starts = self.starts[box[0].start : box[0].stop + 1]
        entries = (slice(int(starts[0]), int(starts[-1])),)
        values, columns = (part.read_any_box(entries) for part in self._members[:2])
        self._expect(((columns >= 0) & (columns < self.shape[1])).all(), "a column is outside it")
        dense = np.zeros((len(starts) - 1, self.shape[1]), self.dtype)
        np.add.at(dense, (np.repeat(np.arange(len(dense)), np.diff(starts)), columns), values)
        return dense[:, box[1]]

    def prepare(self) -> None:
        super().prepare()
        self._starts = self.starts  # Workers share what is read now.

    def reopen(self) -> Part:
        return SparsePart(*(part.reopen() for part in self._members))
