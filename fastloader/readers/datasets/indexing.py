"""Splits a NumPy index into a read that the engine can do and an index for what it returns."""

import operator
from typing import Any, NamedTuple

import numpy as np

from fastloader.contract.indices import in_range
from fastloader.contract.pickles import storable
from fastloader.readers.formats.part import Shape


class Selection(NamedTuple):
    """`array[key]` is `array[rows][:, box][rest]`, where the box has the given origin and shape."""

    rows: range | np.ndarray
    origin: Shape
    shape: Shape
    rest: tuple[Any, ...]


def _normalised(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return operator.index(entry)
    values = np.asarray(entry)
    if values.size == 0 and not isinstance(entry, np.ndarray):
        values = values.astype(np.intp)
    if values.dtype.kind not in "biu":
        raise IndexError(
            "only integers, slices, `...`, None and arrays of integers or bools are valid "
            f"indices, but got {entry!r:.80}"
        )
    return int(values) if values.ndim == 0 and values.dtype.kind != "b" else values


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, np.ndarray) and entry.dtype.kind == "b"


def _axes_taken(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.ndim if _is_mask(entry) else 1


def _entries(key: Any, shape: Shape) -> list[Any]:
    """Turns masks into integer arrays, and adds a slice for each axis that is left out."""
    entries = [_normalised(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    taken = sum(map(_axes_taken, entries))
    ellipses = sum(entry is Ellipsis for entry in entries)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if taken > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {taken} were indexed"
        )
    left_out = [slice(None)] * (len(shape) - taken)
    expanded: list[Any] = []
    for entry in entries:
        axis = sum(map(_axes_taken, expanded))
        if entry is Ellipsis:
            expanded += [entry, *left_out]  # Even with no axes, it parts its neighbours.
        elif _is_mask(entry) and entry.ndim:
            if entry.shape != shape[axis : axis + entry.ndim]:
                raise IndexError(
                    f"a boolean index of shape {entry.shape} does not match axis {axis} onward "
                    f"of an array of shape {shape}"
                )
            expanded += entry.nonzero()
        else:
            expanded.append(entry)
    return expanded if ellipses else expanded + left_out


@storable
class ViewKey(NamedTuple):
    entries: tuple[int | slice | np.ndarray | None, ...]
    list_first: bool  # NumPy's rule for a list and an integer that are not neighbours.

    @property
    def rank(self) -> int:
        return sum(entry is not None for entry in self.entries)


def view_key(key: Any, shape: Shape) -> ViewKey:
    given = key if isinstance(key, list | tuple) else ()
    if any(isinstance(entry, str) for entry in given):
        raise IndexError(
            "A view takes one field's name, by itself. For several as columns, use "
            "fastloader.stack([array.view[name] for name in names], axis=-1)."
        )
    entries = _entries(key, shape)
    lists = [entry for entry in entries if isinstance(entry, np.ndarray)]
    if len(lists) > 1 or any(entry.ndim != 1 for entry in lists):
        raise IndexError(
            "A view takes one flat list, since NumPy would pair the entries of several. To choose "
            "on two axes, take a view of a view: array.view[rows].view[:, columns]."
        )
    advanced = [at for at, entry in enumerate(entries) if isinstance(entry, int | np.ndarray)]
    list_first = bool(lists) and advanced[-1] - advanced[0] >= len(advanced)
    copied = (entry.copy() if isinstance(entry, np.ndarray) else entry for entry in entries)
    return ViewKey(tuple(entry for entry in copied if entry is not Ellipsis), list_first)


def select(key: Any, shape: Shape) -> Selection:
    entries = _entries(key, shape)
    arrays = sum(isinstance(entry, np.ndarray) for entry in entries)
    rows: range | np.ndarray = range(1)
    origin: list[int] = []
    extents: list[int] = []
    rest: list[Any] = []
    axis = 0
    for entry in entries:
        if not _axes_taken(entry):
            rest.append(entry)
            continue
        if isinstance(entry, slice):
            picked = range(shape[axis])[entry]
            low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
            wanted: range | np.ndarray = picked
            rest.append(slice(None, None, picked.step if axis else None))
        elif isinstance(entry, int):
            low = high = in_range(entry, shape[axis], axis)
            wanted = range(low, low + 1)
            rest.append(0)
        else:
            entry = in_range(entry, shape[axis], axis)
            low, high = (int(entry.min()), int(entry.max())) if entry.size else (0, -1)
            if axis:
                rest.append(entry - low)
            elif arrays == entry.ndim == 1 and not any(isinstance(e, int) for e in entries):
                wanted = entry  # It is already in place, which saves a copy.
                rest.append(slice(None))
            else:
                wanted, positions = np.unique(entry, return_inverse=True)
                rest.append(positions.reshape(entry.shape))
        if axis:
            origin.append(low)
            extents.append(high + 1 - low)
        else:
            rows = wanted
        axis += 1
    return Selection(rows, tuple(origin), tuple(extents), tuple(rest))
