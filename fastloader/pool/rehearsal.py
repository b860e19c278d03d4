"""Estimates whether `cache=` would keep some samples, and in how much room. No user's code runs."""

import contextlib
from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.compat.first_calls import Listening
from fastloader.randomness.generators import quick_states
from fastloader.transport.stacking import is_plain

_LOOKED_AT = 4  # The items of a longer list stand for the others.
_MOST_PARTS = 64
_TRIED_BYTES = 48 << 10  # It is a whole number of pixels of any size.
_LEAF_BYTES = 100
_MOST_WRAPPERS = 4
_GROWING = (dict, list, set, OrderedDict, defaultdict)


def signs(dataset: Any) -> list[object]:
    """They change with a draw, and with the counter or own cache of a dataset or one it wraps."""
    found: list[object] = []
    # Under a transform of torch.func, the generator's state cannot be read.
    with Listening(False), contextlib.suppress(AttributeError, KeyError, RuntimeError):
        found.append(quick_states())
        for _ in range(_MOST_WRAPPERS):
            members = object.__getattribute__(dataset, "__dict__")
            found += [len(it) if type(it) in _GROWING else id(it) for it in [*members.values()]]
            dataset = members["dataset"]
    return found


def verdict(dataset: Any, signs_before: list[object], samples: Any) -> int:
    """Gives a Timing's `batch_bytes`."""
    with Listening(False), contextlib.suppress(RuntimeError):  # A tensor may have no memory.
        return (_kept_bytes(samples) or 0) if signs(dataset) == signs_before else -1
    return 0


def _leaf_bytes(address: int, size_bytes: int, element_bytes: int) -> int:
    """Goes by whether a piece from the middle has few values, as planes or as pixels."""
    if address and size_bytes >= _TRIED_BYTES and element_bytes in (2, 4, 8):
        start = (size_bytes - _TRIED_BYTES) // 2 // element_bytes * element_bytes
        piece = _core.view_at(address + start, _TRIED_BYTES)
        if any(_core.with_palette(piece, element_bytes, lanes) for lanes in (1, 3)):
            return size_bytes // element_bytes
    return size_bytes


def _kept_bytes(samples: Any) -> int | None:
    """It is None if they hold anything but arrays, tensors and plain values."""
    pending, total_bytes = [(samples, 1.0)], 0.0
    for _ in range(_MOST_PARTS):
        if not pending:
            return int(total_bytes)
        value, copies = pending.pop()
        kind, size_bytes = type(value), 0
        if kind in (list, tuple, dict):
            members = list(value.values()) if kind is dict else value
            is_series = kind is list and len(members) > _LOOKED_AT
            members = members[:: len(members) // _LOOKED_AT] if is_series else members
            pending += [(member, copies * len(value) / len(members)) for member in members]
        elif kind is torch.Tensor and is_plain(value):
            size_bytes = value.nbytes
            if value.is_contiguous() or (
                value.ndim == 3 and value.permute(1, 2, 0).is_contiguous()
            ):
                size_bytes = _leaf_bytes(value.data_ptr(), size_bytes, value.itemsize)
        elif kind is np.ndarray and not value.dtype.hasobject:
            size_bytes = value.nbytes
            if value.flags.forc:
                size_bytes = _leaf_bytes(value.ctypes.data, size_bytes, value.itemsize)
        elif kind in (str, bytes):
            size_bytes = len(value)
        elif not (value is None or kind in (int, float, bool) or issubclass(kind, np.generic)):
            return None
        is_array = kind in (torch.Tensor, np.ndarray)
        total_bytes += copies * (size_bytes + (_LEAF_BYTES if is_array else 8))
    return None
