"""Describes a dataset to the native lane, whose C++ threads then make its batches."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader import _core
from fastloader.contract.indices import as_indices

Freeze = Callable[[Any], Any]  # Gives an array or tensor that no later write to this one reaches.


class Form(NamedTuple):
    """Holds the dtype and shape of one field of a sample."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Varying(NamedTuple):
    """Marks a field of bytes, as many as each sample has. A batch has a list of them."""

    decode: Callable[[bytes], Any] | None = None
    is_collated: bool = False  # They decode to numbers, of which a batch has a tensor.


class Transformed(NamedTuple):
    """Marks a field of images with their transform, which a shortcut must turn into a Form."""

    transform: Any
    pixels: _core.Bitmap | None = None  # It is None if the source gives each file's bytes.


@dataclasses.dataclass
class NativeSource:
    """Holds all that the native lane needs to make a dataset's batches."""

    core: _core.BatchSource
    fields: Sequence[Form | Varying | Transformed]
    length: int
    keys: int | tuple[Any, ...] | None  # None for an array, n for a tuple of n, or a dict's keys.
    remark: str = ""  # stats() shows this beside the lane.
    translate: Callable[[Any], np.ndarray] | None = None  # Maps the dataset's indices to `core`'s.
    draws: bool = False  # Whether it draws from the generators that torch's worker would have.
    keeps: bool = False  # Whether it uses the loader's `cache=`.
    takes_turns: bool = False  # See pass_seed.py. C++ counts the turns of all samples or of none.
    dataset: Any = None  # A twin of the user's, from which Python gets the same samples.
    in_memory: Sequence[Any] = ()  # The arrays and tensors that it reads in place.
    # For persistent workers: describes the twin anew, since its files may have changed.
    renew: Callable[[], "NativeSource"] | None = None

    def locate(self, indices: Any) -> np.ndarray:
        return self.translate(indices) if self.translate else as_indices(indices, self.length)

    def assemble(self, columns: Sequence[Any]) -> Any:
        if self.keys is None:
            return columns[0]
        if isinstance(self.keys, int):
            return list(columns)
        return dict(zip(self.keys, columns, strict=True))

    def layout(self) -> object:
        """Sources can be joined end to end only if this is equal."""
        return self.fields, self.keys, self.core.field_bytes
