"""Copies arrays in private memory, to see them as a worker that was forked now would.

A large copy is made once, and serves every loader and pass until its original is written to.
"""

import mmap
import weakref
from typing import Any

import numpy as np
import torch

from fastloader.reuse.buffers import base_of, digest_array, is_within
from fastloader.system import resources
from fastloader.system.written_pages import watch_writes

_KEPT_FROM_BYTES = 1 << 20


def _owner(array: np.ndarray) -> Any:
    """Finds what lends an array its memory, or None if NumPy has allocated that."""
    return base.obj if isinstance(base := base_of(array).base, memoryview) else base


def is_shared(array: np.ndarray) -> bool:
    """Tells whether a fork would go on seeing what is written to an array."""
    if (owner := _owner(array)) is None or isinstance(owner, bytearray):
        return False
    if isinstance(owner, bytes):  # Nothing can be.
        return True
    if (answer := is_within(resources.shared_address_bounds(), array.ctypes.data)) is not None:
        return answer
    if isinstance(owner, torch.Tensor):
        return bool(owner.is_shared())
    return isinstance(owner, mmap.mmap) and getattr(base_of(array), "mode", None) != "c"


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Cuts each axis that is only broadcast to one element."""
    cuts = (slice(None) if step else slice(1) for step in array.strides)
    return np.asarray(array)[(*cuts, ...)]


def _is_dense(array: np.ndarray) -> bool:
    axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    return array.transpose(axes).flags.c_contiguous


class Copy:
    """Holds `values`, with the original's order in memory. Get one from `copy_of`."""

    def __init__(self, array: np.ndarray, is_kept: bool) -> None:
        # A private map of a file can change with no write. The watch begins before the copying.
        may_watch = is_kept and not isinstance(_owner(array), mmap.mmap)
        self._watch = watch_writes(array.ctypes.data, array.nbytes) if may_watch else None
        self.values = array.copy("K")
        self._digest = digest_array(self.values) if is_kept and self._watch is None else None

    def is_like(self, array: np.ndarray) -> bool:
        """Tells whether the original is still as it was. If not, it may never say so again."""
        if self._watch is None:
            return self._digest == digest_array(array)
        if not (is_unwritten := self._watch.is_unwritten()):
            self._watch.close()  # So that the next copy can have one.
        return is_unwritten


_copies: weakref.WeakValueDictionary[object, Copy] = weakref.WeakValueDictionary()


def copy_of(array: np.ndarray) -> Copy:
    """Returns an earlier copy if somebody still holds that and the array has not changed since."""
    if array.nbytes < _KEPT_FROM_BYTES or array.dtype.hasobject or not _is_dense(array):
        return Copy(array, is_kept=False)
    place = array.ctypes.data, array.shape, array.strides, array.dtype
    if (copy := _copies.get(place)) is None or not copy.is_like(array):
        copy = _copies[place] = Copy(array, is_kept=True)
    return copy
