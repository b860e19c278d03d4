"""Reads a stored array as other elements: a field of its records, unpacked, or cast."""

from typing import Any, NamedTuple

import numpy as np

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.readers.formats import packing
from fastloader.readers.formats.meaning import Meaning
from fastloader.readers.formats.part import (
    Box,
    Part,
    Slabs,
    cut,
    element_of,
    is_number,
    native_order,
)
from fastloader.readers.formats.zarr import ZarrPart


@storable
class _Reading(NamedTuple):
    """Lists the conversions in the order in which they apply."""

    fields: tuple[str, ...] = ()  # Each is inside the one before.
    unpacks: bool = False
    cast: np.dtype | None = None
    # Old pickles also mask the fill value of a Zarr array that is not xarray's.
    masks_any_fill: bool = True


_UNPACKING = _Reading(unpacks=True, masks_any_fill=False)


def field_of(part: Part, name: str) -> Part:
    whole, reading = _taken_apart(part)
    return ConvertedPart(whole, reading._replace(fields=(*reading.fields, name)))


def unpacked(part: Part) -> Part:
    """One with nothing to unpack is not wrapped, so that it is read as quickly as ever."""
    whole, reading = _taken_apart(part)
    if reading.unpacks or reading.fields:
        return part
    reading = _UNPACKING._replace(cast=reading.cast)
    if reading.cast is not None or _read_packing(whole, reading):
        return ConvertedPart(whole, reading)
    return whole.replace(awaits_packing=True)


def as_stored(part: Part) -> Part:
    whole, reading = _taken_apart(part)
    return whole.replace(awaits_packing=False) if reading.unpacks and not reading.fields else part


def masks_integers(part: Part) -> bool:
    found = part._packing if isinstance(part, ConvertedPart) else None
    return bool(found and found.missing and found.stored.kind in "iu")


def reopened(part: Part) -> Part:
    return unpacked(part.reopen()) if part.awaits_packing else part.reopen()


def _read_packing(whole: Part, reading: _Reading) -> packing.Packing | None:
    if not reading.unpacks or reading.fields or whole.dtype.kind not in "iuf":
        return None
    whole.watch_attributes()
    attributes = whole.cf_attributes()
    if reading.masks_any_fill and isinstance(whole, ZarrPart):
        attributes = whole.cf_attributes(masks_any_fill=True)
    return packing.packing_of(whole.dtype, attributes, whole.label)


def cast(part: Part, dtype: np.dtype) -> Part:
    if native_order(part.dtype) == dtype:
        return part
    whole, reading = _taken_apart(part)
    return ConvertedPart(whole, reading._replace(cast=dtype))


def promoted(parts: list[Part]) -> list[Part]:
    """Casts parts to one dtype for a join, since CF packing decides the dtype of each."""
    dtypes = {native_order(part.dtype) for part in parts if 0 not in part.shape}
    if len(dtypes) < 2 or any(dtype.kind not in "iuf" for dtype in dtypes):
        return parts
    readings = map(_taken_apart, parts)
    stated = (whole.cf_attributes() for whole, reading in readings if reading.unpacks)
    if not any(name in attributes for attributes in stated for name in packing.ATTRIBUTES):
        return parts
    return [cast(part, np.result_type(*dtypes)) for part in parts]


def _taken_apart(part: Part) -> tuple[Part, _Reading]:
    if isinstance(part, ConvertedPart):
        return part.whole, part.reading
    return part, _UNPACKING if part.awaits_packing else _Reading()


class ConvertedPart(Part):
    def __init__(self, whole: Part, reading: _Reading) -> None:
        self.whole = whole = whole.for_field(reading.fields[0]) if reading.fields else whole
        self.reading = reading
        self.format, self.codecs, self.is_decoded = whole.format, whole.codecs, whole.is_decoded
        self.store, self.file, self.version = whole.store, whole.file, whole.version
        self.label, self._offset, self._field = whole.label, 0, whole.dtype
        for name in reading.fields:
            names = self._field.names
            if names is None or name not in names:
                has = f"It has: {', '.join(names)}" if names else f"Its elements are {self._field}"
                raise KeyError(f"{self.label} has no field {name!r}. {has}.")
            self._field, offset = self._field.fields[name][:2]  # type: ignore[index]
            self.label, self._offset = f"the field {name!r} of {self.label}", self._offset + offset
        self.shape = whole.shape + self._field.shape
        self.chunks = whole.chunks and whole.chunks + self._field.shape
        self._packing = _read_packing(whole, reading)
        own = self._packing.unpacked if self._packing else self._field.base
        self.dtype = own if reading.cast is None else np.result_type(own, reading.cast)
        self._is_odd = bool(self._packing and not self._packing.is_native)
        self.is_direct = whole.is_direct or self._is_odd or not (whole.shape and own.itemsize)

    @property
    def obstacle(self) -> str | None:  # type: ignore[override]
        if self._is_odd:
            return f"unpacking to {self.dtype} is left to NumPy"
        if not is_number(self.dtype):
            return f"its elements ({self.dtype}) are not numbers"
        return self.whole.obstacle

    @property
    def stored(self) -> Part:
        return self.whole

    @property
    def is_cached(self) -> bool:
        return not self.is_direct and self.whole.is_cached

    @property
    def _members(self) -> tuple[Part]:  # type: ignore[override]
        return (self.whole,)

    @property
    def chunk_bytes(self) -> int:
        return self.whole.chunk_bytes

    def slabs(self, axis: int) -> Slabs:
        return self.whole.slabs(axis) if axis < len(self.whole.shape) else super().slabs(axis)

    def attributes(self) -> dict[str, Any]:
        spent = packing.ATTRIBUTES if self._packing else ()
        return {name: value for name, value in self.whole.attributes().items() if name not in spent}

    def meaning(self, of_group: bool = False) -> Meaning:
        return self.whole.meaning(of_group)

    def chunk_map(self) -> _core.ChunkMap:
        stored, conversion, output = self._field.base, None, element_of(native_order(self.dtype))
        if self._packing:
            (stored, work, missing, *_), (scale, offset) = self._packing, self._packing.factors()
            is_single = work.kind == "f" and work.itemsize <= 4
            conversion = _core.Conversion(output, scale, offset, None, False, missing, is_single)
        elif self.dtype != stored:
            conversion = _core.Conversion(output, [], [], None, False)
        return _core.member_map(
            self.whole.chunk_map(), self._offset, element_of(stored), self._field.shape, conversion
        )

    def read_box(self, box: Box) -> np.ndarray:
        rank = len(self.whole.shape)
        values = self.whole.read_any_box(box[:rank])
        for name in self.reading.fields:
            values = values[name]
        values = cut(values, (slice(None),) * rank + box[rank:])
        if self._packing:
            values = self._packing.unpack(np.asarray(values, self.whole.dtype))
        return values.astype(self.dtype, copy=False)

    def reopen(self) -> Part:
        return ConvertedPart(self.whole.reopen(), self.reading)
