"""Reads what a file says of an array besides numbers: its axes, units, categories and labels."""

import posixpath
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastloader.contract.pickles import storable

# Gives the array or group at a path of the same file, as h5py would, or None.
Find = Callable[[str], Any]

_OF_VALUES = ("units", "calendar", "flag_values", "flag_masks", "flag_meanings")


@storable
class Axis(NamedTuple):
    name: str | None = None
    attributes: Mapping[str, Any] = {}
    # These are its coordinates or labels. Axis 0 keeps only the first and the last.
    values: np.ndarray | None = None


@storable
class Meaning(NamedTuple):
    facts: Mapping[str, Any] = {}
    axes: Mapping[int, Axis] = {}
    # Each other coordinate is a single value, or lists the names of the columns.
    beside: Mapping[str, Any] = {}


def plain(value: Any) -> Any:
    """Gives Python's own numbers and text, which are equal whichever library read them."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return plain(value[0]) if len(value) == 1 else [*map(plain, value)]
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value.strip() if isinstance(value, str) else value


def facts_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: plain(attributes[name]) for name in _OF_VALUES if name in attributes}


def axis_of(number: int, name: str | None, coordinate: Any) -> Axis:
    """`coordinate` has `attrs`, `shape` and slicing, or is None."""
    if coordinate is None or not (length := _length_of(coordinate)):
        return Axis(name)
    pieces = [slice(0, length)] if number else [slice(0, 1), slice(length - 1, length)]
    values = np.concatenate([_as_line(coordinate[piece]) for piece in pieces])
    wanted = [key for key in ("units", "calendar", "axis", "bounds") if key in coordinate.attrs]
    attributes = {key: plain(coordinate.attrs[key]) for key in wanted}
    if values.dtype.kind in "iuf":
        values = values * plain(coordinate.attrs.get("scale_factor", 1.0))
        values = values + plain(coordinate.attrs.get("add_offset", 0.0))
    return Axis(name, attributes, values)


def _length_of(coordinate: Any) -> int:
    """Gives 0 unless it is a line. NetCDF's classic text has its letters on a second axis."""
    is_line = len(coordinate.shape) == 1 + (coordinate.dtype == "S1" and len(coordinate.shape) > 1)
    return int(coordinate.shape[0]) if is_line else 0


def _as_line(piece: Any) -> np.ndarray:
    values = np.ascontiguousarray(piece)
    return values.view(f"S{values.shape[1]}")[:, 0] if values.ndim == 2 else values


def with_coordinates(
    meaning: Meaning, path: str, attributes: Any, find: Find, first_axis_of: Callable[[Any], Any]
) -> Meaning:
    """Adds what CF's `coordinates` and `bounds` say. `first_axis_of` names that of an array."""
    folder, name = posixpath.split(path)
    rows, facts, beside = meaning.axes.get(0, Axis()), meaning.facts, {}
    if rows.attributes.get("bounds") == name:
        facts = {**facts_in(rows.attributes), **facts}
    for other in str(plain(attributes.get("coordinates", ""))).split():
        if not hasattr(found := find(posixpath.join(folder, other)), "dtype"):
            continue
        if not found.shape:
            beside[other] = plain(found[()])
        is_text = found.dtype.kind in "OSUT" and _length_of(found)
        if is_text and first_axis_of(found) not in (None, rows.name):
            beside[other] = [*map(plain, _as_line(found[0 : found.shape[0]]))]
    return meaning._replace(facts=facts, beside=beside)


def may_have_labels(path: str) -> bool:
    folder, name = posixpath.split(path)
    is_layer = posixpath.basename(folder) == "layers"
    return is_layer or name in ("X", "codes") or name.endswith("_values")


def with_labels(meaning: Meaning, path: str, find: Find) -> Meaning:
    """Adds the column labels or categories that AnnData and pandas keep beside the array."""
    if not may_have_labels(path):
        return meaning
    folder, name = posixpath.split(path)
    if posixpath.basename(folder) == "layers":
        labels = _variable_names(posixpath.dirname(folder), find)
    elif name == "X":
        labels = _variable_names(folder, find)
    elif name == "codes":
        categories = _values_at(posixpath.join(folder, "categories"), find)
        found = {} if categories is None else {"categories": plain(categories)}
        return meaning._replace(facts={**meaning.facts, **found})
    else:
        labels = _values_at(f"{path.removesuffix('_values')}_items", find)
    if labels is None:
        return meaning
    return meaning._replace(axes={**meaning.axes, 1: Axis(values=labels.astype(object))})


def _variable_names(owner: str, find: Find) -> np.ndarray | None:
    path = posixpath.join(owner, "var")
    if (table := find(path)) is None:
        return None
    if hasattr(table, "dtype"):  # AnnData stored records before 0.7.
        return table[:]["index"] if "index" in (table.dtype.names or ()) else None
    return _values_at(f"{path}/{plain(table.attrs.get('_index', '_index'))}", find)


def _values_at(path: str, find: Find) -> np.ndarray | None:
    found = find(path)
    if found is not None and not hasattr(found, "dtype"):  # It has a mask beside its values.
        found = find(f"{path}/values")
    is_line = found is not None and len(getattr(found, "shape", None) or ()) == 1
    return np.asarray(found[0 : found.shape[0]]) if is_line else None


def of_xarray(source: Any) -> Meaning:
    coordinates = dict(getattr(source, "coords", {}))  # Its own `get` makes up missing ones.
    axes = {
        number: axis_of(number, str(name), coordinates.get(name))
        for number, name in enumerate(source.dims)
    }
    return Meaning(facts_in(source.attrs), axes)


def of_netcdf4(variable: Any) -> Meaning:
    """Its library keeps attributes in `vars`, and scales what it reads."""
    axes = {}
    for number, dimension in enumerate(variable.get_dims()):
        axes[number] = Axis(dimension.name)
        found = dimension.group().variables.get(dimension.name)
        if number and found is not None and found.ndim == 1:
            units = {name: plain(value) for name, value in vars(found).items() if name == "units"}
            axes[number] = Axis(dimension.name, units, np.asarray(found[:]))
    return Meaning(facts_in(vars(variable)), axes)


def of_pandas(source: Any) -> Meaning:
    if not hasattr(source, "columns"):
        return Meaning()
    return Meaning(axes={1: Axis(values=source.columns.to_numpy(object))})
