"""Makes values of what the extension has located: arrays, and pickles that are not arrays."""

import pickle
from typing import Any

import numpy as np


class UnsafePickle(ValueError):
    pass


def build_array(
    data: np.ndarray,
    dtype: str,
    shape: list[int],
    axes: list[int],
    is_latin1: bool,
    to_native_order: bool,
) -> np.ndarray:
    if is_latin1:
        data = np.frombuffer(bytearray(data.tobytes().decode(), "latin1"), np.uint8)
        array = data.view(dtype).reshape(shape)
    else:
        array = np.ndarray(shape, dtype, data)
    if to_native_order and dtype[0] == ">":
        array = array.astype(array.dtype.newbyteorder("="))
    return array.transpose(axes) if axes else array


def load_pickle(data: bytes, why_not_plain: str, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise UnsafePickle(
            "it is a pickle, and not of a plain NumPy array"
            + (f" ({why_not_plain})" if why_not_plain else "")
            + ". Loading it can run any code: pass allow_pickle=True if you trust the file, or "
            "leave it out with columns="
        )
    return pickle.loads(data)
