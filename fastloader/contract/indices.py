"""Checks indices against a length, as NumPy does."""

from typing import Any

import numpy as np


def in_range(indices: Any, length: int, axis: int = 0) -> Any:
    """Checks an integer or an array of them, and counts negative ones from the end."""
    is_array = isinstance(indices, np.ndarray)
    if is_array and indices.size == 0:
        return indices.astype(np.int64)
    low, high = (int(indices.min()), int(indices.max())) if is_array else (indices, indices)
    if low < -length or high >= length:
        wrong = high if high >= length else low
        raise IndexError(f"index {wrong} is out of bounds for axis {axis} with size {length}")
    if is_array:
        indices = indices.astype(np.int64, copy=False)
    return indices % length if low < 0 else indices


def as_indices(indices: Any, length: int) -> np.ndarray:
    """Gives a batch's indices as int64, with negative ones counted from the end."""
    if type(indices) is list and indices and hasattr(indices[0], "untyped_storage"):
        # A Subset's tensor of indices could not be resized once NumPy had viewed an item of it.
        indices = [index.tolist() if hasattr(index, "tolist") else index for index in indices]
    values = np.asarray(indices)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        if values.dtype == object and all(isinstance(index, int) for index in indices):
            raise IndexError(f"an index is out of bounds for a dataset of {length} samples")
        raise TypeError(f"A dataset's indices must be integers, but got {indices!r:.80}.")
    return np.ascontiguousarray(in_range(values, length))
