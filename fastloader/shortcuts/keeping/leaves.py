"""Turns an array's values into their smallest exact form, and back."""

import array
from typing import Any, NamedTuple

import numpy as np

from fastloader import _core

_WORTH_CODING_BYTES = 4096
_MOST_LANES = 4
_TRIED_FIRST = 8
# Floats are tried as these, times the scale. Sound is mostly stored as 16 bits.
_NARROWER: dict[np.dtype, list[tuple[str, float]]] = {
    np.dtype("f4"): [("i2", 2.0**15), ("i2", 1.0)],
    np.dtype("f8"): [("i2", 2.0**15), ("i2", 1.0), ("f4", 1.0)],
}


class Coded(NamedTuple):
    content: Any  # A contiguous buffer.
    way: int | tuple[str, float] | None  # A palette's lanes, a narrower dtype, or neither.


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def _widened(narrow: np.ndarray, scale: float, out: np.ndarray) -> np.ndarray:
    return np.multiply(narrow, 1 / scale, out=out, dtype=out.dtype)


def _may_narrow(some: list[float], dtype: str, scale: float) -> bool:
    """Rules most arrays out by a few of their values, which is quicker without NumPy."""
    if dtype == "f4":
        return array.array("f", some).tolist() == some
    return all((value * scale).is_integer() and abs(value * scale) <= 2**15 for value in some)


def _narrowed(values: np.ndarray, dtype: str, scale: float) -> np.ndarray | None:
    with np.errstate(all="ignore"):
        narrow = (values * values.dtype.type(scale)).astype(dtype)
        again = _widened(narrow, scale, np.empty_like(values))
    return narrow if np.array_equal(_bits(again), _bits(values)) else None


def smallest_form(values: np.ndarray) -> Coded:
    """The array must be contiguous, and the result may be a view of it."""
    flat = values.reshape(-1)
    as_it_is = Coded(flat.view(np.uint8), None)
    if values.nbytes < _WORTH_CODING_BYTES or values.itemsize not in (2, 4, 8):
        return as_it_is
    lanes = values.shape[-1] if values.shape[-1] <= _MOST_LANES else 1
    if coded := _core.with_palette(as_it_is.content, values.itemsize, lanes):
        return Coded(coded, lanes)
    ways = _NARROWER.get(values.dtype, ())
    spread = flat[:: len(flat) // _TRIED_FIRST + 1].tolist() if ways else []
    for way in ways:
        if _may_narrow(spread, *way) and (narrow := _narrowed(flat, *way)) is not None:
            return Coded(narrow.view(np.uint8), way)
    return as_it_is


def expand(content: Any, way: Any, address: int, size_bytes: int, dtype: np.dtype) -> None:
    """Writes the values end to end at that address."""
    if way is None:
        _core.view_at(address, size_bytes)[:] = content
    elif type(way) is int:
        _core.expand_palette(content, dtype.itemsize, way, address, size_bytes)
    else:
        out = np.frombuffer(_core.view_at(address, size_bytes), dtype)
        _widened(np.frombuffer(content, way[0]), way[1], out)
