"""Reads a file of bare numbers, as `ndarray.tofile` and `np.memmap` write it."""

from __future__ import annotations

import math
import operator
import os
from typing import Any, NamedTuple

import numpy as np

from fastloader.contract.pickles import storable
from fastloader.readers.formats import npy, registry
from fastloader.readers.formats.part import Part, Shape, numpy_dtype
from fastloader.readers.storage.stores import Store


@storable
class RawLayout(NamedTuple):
    dtype: np.dtype
    shape: Shape  # One extent may be -1.
    offset: int

    @classmethod
    def of(cls, dtype: Any, shape: Any, offset: Any) -> RawLayout:
        element = numpy_dtype(dtype)
        if element.hasobject or not element.itemsize:
            raise TypeError(f"dtype must have a fixed size, but is {element}.")
        try:
            extents = tuple(map(operator.index, np.ravel(-1 if shape is None else shape)))
            offset = operator.index(offset)
        except TypeError:
            raise TypeError(f"shape={shape!r} and offset={offset!r} must be integers.") from None
        if min(extents, default=0) < -1 or extents.count(-1) > 1 or {-1, 0} <= {*extents}:
            raise ValueError(f"shape may have one -1 among positive extents, but is {shape!r}.")
        if offset < 0:
            raise ValueError(f"offset must not be negative, but is {offset}.")
        return cls(element.base, extents + element.shape, offset)


class RawPart(npy.NpyPart):
    format = "raw"

    def __init__(self, store: Store, name: str, given: RawLayout) -> None:
        self.store, self.file, self.version = store, name, store.version(name)
        self.label, self._given = repr(name), given
        dtype, shape, offset = given
        with store.open(name) as file:
            start, size_bytes = file.read(32), file.seek(0, os.SEEK_END)
        for known in (registry.NPY, registry.HDF5, registry.LFS):  # Other magic could be numbers.
            if known.begins(start) and not offset:
                raise ValueError(f"dtype= is for raw files, but {self.label} is {known.what}.")
        unit_bytes = abs(math.prod(shape)) * dtype.itemsize
        needed_bytes = offset + (0 if -1 in shape else unit_bytes)
        fault = f"Cannot read {self.label} as {dtype} {shape} from byte {offset:,}: it has"
        if size_bytes < needed_bytes:
            raise OSError(f"{fault} {size_bytes:,} bytes, and that takes {needed_bytes:,}.")
        if -1 in shape:
            count, left_bytes = divmod(size_bytes - offset, unit_bytes)
            if left_bytes:
                raise OSError(f"{fault} {size_bytes:,} bytes, which leaves {left_bytes:,} over.")
            shape = tuple(count if extent == -1 else extent for extent in shape)
        self._describe(npy.Header(b"", shape, dtype, False))
        self.start = offset

    def reopen(self) -> Part:
        return RawPart(self.store, self.file, self._given)
