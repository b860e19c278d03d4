"""Stacks and joins arrays without reading them."""

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from fastloader.readers.datasets.array import Array, Derived
from fastloader.readers.datasets.tiling import Tiling
from fastloader.readers.formats import converted


class _Stack(Derived):
    def _arrange(self, members: list[Tiling]) -> Tiling:
        _check_shapes("stack", self._members, first_axis=0)
        return Tiling.stacked(members, self._how)

    @property
    def _label(self) -> str:
        return f"a stack of {self._members[0]._label} and {len(self._members) - 1} more"

    @property
    def ends(self) -> np.ndarray:
        return self._members[0].ends if self._how else np.array([len(self)])


class _Join(Derived):
    def _arrange(self, members: list[Tiling]) -> Tiling:
        _check_shapes("join along axis 0", self._members, first_axis=1)
        return Tiling.joined(members)

    @property
    def _label(self) -> str:
        return f"{self._members[0]._label} and {len(self._members) - 1} more"

    @property
    def ends(self) -> np.ndarray:
        return np.concatenate([np.diff(m.ends, prepend=0) for m in self._members]).cumsum()


def _check_shapes(action: str, members: Sequence[Array], first_axis: int) -> None:
    first = members[0]
    for other in members:
        if other.shape[first_axis:] != first.shape[first_axis:] or other.ndim < first_axis:
            raise ValueError(
                f"Cannot {action}: {first._label} has shape {first.shape}, but {other._label} "
                f"has {other.shape}."
            )


def _differing(action: str, members: Sequence[Array]) -> str:
    first, other = members[0], next(it for it in members if it.dtype != members[0].dtype)
    return f"Cannot {action}: {first._label} is {first.dtype}, but {other._label} is {other.dtype}."


def join(members: Sequence[Array]) -> Array:
    if len({member.dtype for member in members}) > 1:
        raise ValueError(_differing("join along axis 0", members))
    return _Join(members)


def stacked(arrays: Iterable[Array], axis: int) -> Array:
    members = list(arrays)
    if not members:
        raise ValueError("stack needs at least one array.")
    rank = members[0].ndim + 1
    if not -rank <= operator.index(axis) < rank:
        raise np.exceptions.AxisError(axis, rank)
    if len(dtypes := {member.dtype for member in members}) > 1:
        if any(dtype.kind not in "biuf" or dtype.itemsize > 8 for dtype in dtypes):
            raise TypeError(f"{_differing('stack', members)} Only real numbers are promoted.")
        common = np.result_type(*dtypes)
        promote = functools.partial(converted.cast, dtype=common)
        members = [m if m.dtype == common else m._with_parts(promote) for m in members]
    return _Stack(members, operator.index(axis) % rank)
