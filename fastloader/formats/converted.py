"""A stored array that is read as other elements: a field of its records, unpacked, or cast."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastloader import _core
from fastloader.formats import packing
from fastloader.formats.part import Box, Part, Slabs, cut, element_of, is_number, native_order


class _Reading(NamedTuple):
    """In this order."""

    fields: tuple[str, ...] = ()  # Each inside the one before.
    unpacks: bool = False
    cast: np.dtype | None = None


def field_of(part: Part, name: str) -> Part:
    whole, reading = _taken_apart(part)
    return ConvertedPart(whole, reading._replace(fields=(*reading.fields, name)))


def unpacked(part: Part) -> Part:
    whole, reading = _taken_apart(part)
    return ConvertedPart(whole, reading._replace(unpacks=True))


def cast(part: Part, dtype: np.dtype) -> Part:
    if native_order(part.dtype) == dtype:
        return part
    whole, reading = _taken_apart(part)
    return ConvertedPart(whole, reading._replace(cast=dtype))


def _taken_apart(part: Part) -> tuple[Part, _Reading]:
    return (part.whole, part.reading) if isinstance(part, ConvertedPart) else (part, _Reading())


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
        self._packing = None
        if reading.unpacks and not reading.fields:
            self._packing = packing.packing_of(whole.dtype, whole.cf_attributes(), self.label)
        own = self._packing.unpacked if self._packing else self._field.base
        self.dtype = own if reading.cast is None else np.result_type(own, reading.cast)
        self._is_odd = bool(self._packing and not self._packing.has_one_precision)
        self.is_direct = whole.is_direct or self._is_odd or not (whole.shape and own.itemsize)

    @property
    def obstacle(self) -> str | None:  # type: ignore[override]
        if self._is_odd:
            return "it is unpacked in two precisions, which is left to NumPy"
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
    def is_indexed(self) -> bool:
        return self.whole.is_indexed

    @property
    def is_packed(self) -> bool:  # type: ignore[override]
        return not self.reading.unpacks and self.whole.is_packed

    @property
    def chunk_bytes(self) -> int:
        return self.whole.chunk_bytes

    def slabs(self, axis: int) -> Slabs:
        return self.whole.slabs(axis) if axis < len(self.whole.shape) else super().slabs(axis)

    def attributes(self) -> dict[str, Any]:
        spent = packing.ATTRIBUTES if self._packing else ()
        return {name: value for name, value in self.whole.attributes().items() if name not in spent}

    def chunk_map(self) -> _core.ChunkMap:
        stored, conversion, output = self._field.base, None, element_of(native_order(self.dtype))
        if self._packing:
            stored, work, missing, *factors = self._packing
            scale, offset = ([] if factor is None else [float(factor)] for factor in factors)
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

    def prepare(self) -> None:
        self.whole.prepare()

    def begin_pass(self) -> None:
        self.whole.begin_pass()

    def after_read(self) -> None:
        self.whole.after_read()

    def held(self) -> list[object]:
        return self.whole.held()

    def is_current(self) -> bool:
        return self.whole.is_current()
