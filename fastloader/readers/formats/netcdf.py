"""Knows where NetCDF-4's variables differ from the HDF5 datasets that hold them."""

from typing import Any

import numpy as np

from fastloader.readers.formats import meaning
from fastloader.readers.formats.part import Shape

# A variable gets this prefix if it has a dimension's name, and is not its coordinate.
RENAMED = "_nc4_non_coord_"
# These come from netcdf.h.
_DEFAULT_FILLS: dict[str, Any] = {
    **{f"i{size}": 1 - 2 ** (8 * size - 1) for size in (1, 2, 4)},
    **{f"u{size}": 2 ** (8 * size) - 1 for size in (1, 2, 4)},
    **dict.fromkeys(("f4", "f8"), 9.9692099683868690e36),
    "i8": 2 - 2**63,
    "u8": 2**64 - 2,
}
_OWN_ATTRIBUTES = {"_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict", "_NCProperties"}
_OF_SCALES = {"DIMENSION_LIST", "REFERENCE_LIST"}  # These mean nothing outside the file.


def attributes_of(member: Any) -> dict[str, Any]:
    """Follows h5py, or in a NetCDF file its library, which gives str and bare numbers."""
    names = [name for name in member.attrs if name not in _OF_SCALES]
    if "_NCProperties" not in member.file.attrs and not _OWN_ATTRIBUTES & {*names}:
        return {name: member.attrs[name] for name in names}
    hidden = _OWN_ATTRIBUTES | ({"CLASS", "NAME"} if "CLASS" in names else set())
    return values_of(member, [name for name in names if name not in hidden])


def values_of(member: Any, names: list[str]) -> dict[str, Any]:
    return {name: _plain(member.attrs[name]) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    elif type(value).__name__ == "Empty":
        return "" if value.dtype.kind == "S" else np.array([], value.dtype)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def axes_of(dataset: Any) -> dict[int, meaning.Axis]:
    """Goes by dimension scales and their labels, which plain HDF5 files may have too."""
    axes = {}
    for number, dimension in enumerate(dataset.dims):
        scale = dimension[0] if len(dimension) else None
        name = dimension.label or None
        if scale is not None and name is None:
            is_netcdf = "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in scale.file.attrs
            given = None if is_netcdf else meaning.plain(scale.attrs.get("NAME"))
            name = given or scale.name.rpartition("/")[2]
        elif dataset.is_scale and dataset.ndim == 1:
            scale = dataset
        is_empty = scale is None or is_bare_dimension(scale)
        axes[number] = meaning.axis_of(number, name, None if is_empty else scale)
    return axes


def is_bare_dimension(dataset: Any) -> bool:
    """A dimension without coordinates is stored as a dataset that holds nothing."""
    name = dataset.attrs.get("NAME") if "NAME" in dataset.attrs else None
    return isinstance(name, bytes) and name.startswith(b"This is a netCDF dimension but not")


def variable_shape(dataset: Any) -> Shape:
    """An unlimited dimension is as long as its longest variable, which HDF5 does not know."""
    shape = list(dataset.shape)
    for axis in (axis for axis, limit in enumerate(dataset.maxshape) if limit is None):
        if "DIMENSION_LIST" in dataset.attrs:
            references = dataset.attrs["DIMENSION_LIST"][axis]
            scale = dataset.file[references[0]] if len(references) else None
        else:
            scale = dataset if axis == 0 else None
        if scale is not None and _is_dimension(scale):
            users = scale.attrs.get("REFERENCE_LIST", ())
            lengths = [dataset.file[user].shape[its_axis] for user, its_axis in users]
            shape[axis] = max(shape[axis], *lengths, 0 if is_bare_dimension(scale) else len(scale))
    return tuple(shape)


def _is_dimension(scale: Any) -> bool:
    """Plain HDF5 files have dimension scales too."""
    is_netcdf = "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in scale.file.attrs
    return scale.maxshape[:1] == (None,) and (is_netcdf or is_bare_dimension(scale))


def fill_value(dataset: Any) -> Any:
    if "_FillValue" in dataset.attrs:
        return np.ravel(dataset.attrs["_FillValue"])[0]
    return _DEFAULT_FILLS.get(dataset.dtype.str[1:], dataset.fillvalue or b"")
