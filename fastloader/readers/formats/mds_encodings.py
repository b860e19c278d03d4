"""Decodes MDS's columns to the values that mosaicml-streaming gives."""

import io
import json
import math
import operator
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from fastloader import system
from fastloader._core import ColumnEncoding

_NUMBER_TYPES = [f"{kind}int{bits}" for kind in ("u", "") for bits in (8, 16, 32, 64)]
_NUMBER_TYPES += ["float16", "float32", "float64"]


@dataclass(frozen=True)
class Encoding:
    layout: ColumnEncoding
    # It makes the value from the layout's bytes or array, unless they are the value.
    finish: Callable[[Any], Any] | None = None
    dtype: np.dtype = np.dtype(np.uint8)  # noqa: RUF009
    shape: tuple[int, ...] = ()
    is_sequence: bool = False  # Not an array, but it has a length and can be sliced.

    @property
    def may_be_array(self) -> bool:
        if self.layout is ColumnEncoding.BARE_ARRAY:
            return bool(self.shape)
        return self.layout is not ColumnEncoding.BYTES

    @property
    def is_varying(self) -> bool:
        """Is true if the native lane can take it as bytes: text, bytes, or an image's file."""
        is_bytes = self.layout is ColumnEncoding.BYTES
        return is_bytes and self.finish in (None, bytes.decode, system.decode_name, image_file)

    @property
    def fixed_bytes(self) -> int | None:
        is_fixed = self.layout is ColumnEncoding.BARE_ARRAY
        return math.prod(self.shape) * self.dtype.itemsize if is_fixed else None


def parse_encoding(name: str) -> Encoding | None:
    if name == "int":
        return Encoding(ColumnEncoding.BARE_ARRAY, int, np.dtype("<i8"))
    if name in _NUMBER_TYPES:
        return Encoding(ColumnEncoding.BARE_ARRAY, operator.itemgetter(()), _little_endian(name))
    if name in ("ndarray", "ndarray:"):
        return Encoding(ColumnEncoding.TAGGED_ARRAY)
    if name == "pkl":
        return Encoding(ColumnEncoding.PICKLE)
    if name in _DECODERS:
        is_sequence = name.startswith("list[") or name in ("json", "jpeg_array", "jpegarray")
        return Encoding(ColumnEncoding.BYTES, _DECODERS[name], is_sequence=is_sequence)
    extent = r"\s*[1-9]\d{0,9}\s*"
    match = re.fullmatch(rf"ndarray:(\w+)(?::({extent}(?:,{extent}){{0,62}}))?", name, re.ASCII)
    if match is None or match[1] not in _NUMBER_TYPES:
        return None
    if match[2] is None:
        return Encoding(ColumnEncoding.SHAPED_ARRAY, None, _little_endian(match[1]))
    shape = tuple(map(int, match[2].split(",")))
    return Encoding(ColumnEncoding.BARE_ARRAY, None, _little_endian(match[1]), shape)


def _little_endian(name: str) -> np.dtype:
    return np.dtype(name).newbyteorder("<")


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("MDS columns of images need Pillow: `pip install pillow`.") from error
    return Image


def _raw_image(data: bytes) -> Any:
    width, height, mode_bytes = struct.unpack_from("<3I", data)
    pixels = data[12 + mode_bytes :]
    if width * height > 8 * len(pixels):  # Pillow would allocate the image before it looked.
        raise ValueError(f"an image of {width} x {height} has only {len(pixels)} bytes")
    return _pillow().frombytes(data[12 : 12 + mode_bytes].decode(), (width, height), pixels)


def image_file(data: bytes) -> Any:
    return _pillow().open(io.BytesIO(data))


def _list_of(decode: Callable[[bytes], Any], count_at: int, data: bytes) -> list[Any]:
    """Parses a count, the size of each item, and then the items."""
    (count,) = struct.unpack_from("<I", data, count_at)
    sizes = np.frombuffer(data, "<u4", count, count_at + 4).tolist()
    offset, items = count_at + 4 + 4 * count, []
    if offset + sum(sizes) != len(data):
        raise ValueError("the sizes of its items do not add up")
    for size in sizes:
        items.append(decode(data[offset : offset + size]))
        offset += size
    return items


_DECODERS: dict[str, Callable[[bytes], Any] | None] = {
    "bytes": None,
    "str": bytes.decode,
    "file name": system.decode_name,  # This is ours, for a table's keys.
    "str_int": lambda data: int(data.decode()),
    "str_float": lambda data: float(data.decode()),
    "str_decimal": lambda data: Decimal(data.decode()),
    "json": lambda data: json.loads(data.decode()),
    "pil": _raw_image,
    "jpeg": image_file,
    "png": image_file,
    "list[pil]": partial(_list_of, _raw_image, 4),
    "list[jpeg]": partial(_list_of, image_file, 4),
    "list[png]": partial(_list_of, image_file, 4),
    "jpeg_array": partial(_list_of, image_file, 0),
    "jpegarray": partial(_list_of, image_file, 0),
}
