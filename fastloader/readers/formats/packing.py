"""Applies CF's packing and missing values, with xarray's types and rounding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastloader.contract.pickles import storable
from fastloader.readers.formats.meaning import plain

_SCALING = ("scale_factor", "add_offset")
_MISSING = ("missing_value", "_FillValue")
ATTRIBUTES = (*_SCALING, *_MISSING, "_Unsigned")


@storable
class Packing(NamedTuple):
    stored: np.dtype  # It has the sign that `_Unsigned` gives it.
    unpacked: np.dtype
    missing: tuple[float, ...]
    scale: Any  # It keeps the attribute's own type, which decides how NumPy rounds.
    offset: Any

    @property
    def is_native(self) -> bool:
        """The extension scales only to float32 and float64."""
        return self.unpacked.char in "fd" or (self.scale is None and self.offset is None)

    def factors(self) -> list[list[float]]:
        """Gives the scale and the offset, if any, in the precision in which NumPy uses them."""
        one = np.ones(1, self.unpacked)
        return [[] if f is None else (one * f).tolist() for f in (self.scale, self.offset)]

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        values = stored.view(self.stored).astype(self.unpacked)
        if self.missing:
            values[np.isin(values, self.missing)] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def _factor(attributes: Mapping[str, Any], name: str, label: str) -> Any:
    value = attributes.get(name)
    if value is None:
        return None
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "iuf":
        raise ValueError(
            f"Cannot decode {label}: its {name} is {value!r:.80}, not one number. For the stored "
            "numbers, pass decode=False."
        )
    return np.ravel(value)[0] if np.ndim(value) else value


def _float_for(stored: np.dtype, scale: Any, offset: Any) -> np.dtype:
    if offset is None:
        own = np.dtype(type(scale))
        return own if own.kind == "f" else np.dtype(np.float64)
    are_single = type(scale) is type(offset) is np.float32
    return np.dtype("f4" if are_single and stored.str[1:] not in ("i4", "u4") else "f8")


def packing_of(dtype: np.dtype, attributes: Mapping[str, Any], label: str) -> Packing | None:
    scale, offset = (_factor(attributes, name, label) for name in _SCALING)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get(
        (dtype.kind, str(plain(attributes.get("_Unsigned")))), dtype.kind
    )
    stored = np.dtype(f"{dtype.str[0]}{kind}{dtype.itemsize}")
    given = {n: np.ravel(attributes[n]) for n in _MISSING if attributes.get(n) is not None}
    # Text marks no number as missing, but xarray makes room for NaN all the same.
    has_text = any(values.dtype.kind in "OSUT" for values in given.values())
    given = {name: values for name, values in given.items() if values.dtype.kind in "biuf"}
    if kind != dtype.kind and "_FillValue" in given:
        given["_FillValue"] = given["_FillValue"].astype(dtype).view(stored)
    missing = [value for values in given.values() for value in values if value == value]
    is_masked = bool(missing) or has_text

    is_scaled = scale is not None or offset is not None
    unpacked = np.dtype(stored.str[1:])
    if is_scaled and (is_masked or not given or kind != "f"):
        unpacked = _float_for(stored, scale, offset)
    elif is_masked and kind != "f":
        unpacked = np.dtype("f4" if stored.itemsize <= 2 else "f8")
    elif str(plain(attributes.get("dtype"))) == "bool":  # xarray stores them so in NetCDF.
        unpacked = np.dtype(bool)
    elif not (is_scaled or missing or kind != dtype.kind):
        return None
    with np.errstate(over="ignore"):
        rounded = [(np.array([value]).astype(unpacked), value) for value in missing]
    met = tuple(float(near[0]) for near, value in rounded if (near == value)[0])
    return Packing(stored, unpacked, met, scale, offset)
