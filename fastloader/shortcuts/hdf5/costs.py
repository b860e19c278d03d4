"""Decides when an HDF5 dataset is worth describing, by what has been read and never by a clock.

Costs are estimates in microseconds. Only their ratios matter.
"""

from __future__ import annotations

import math
from typing import Any

from fastloader.readers.formats.hdf5_index import QUICK_CHUNKS

_DESCRIBING_US, _LISTING_A_CHUNK_US = 1500, 0.4
# Of a read by h5py, through an object that it has read before, and through a new one.
_READ_US, _FIRST_READ_US = 20, 100
_DECODED_BYTES_PER_US = 500
_H5PYS_CHUNK_CACHE_BYTES = 8 << 20
# Describing on a guess may take this share of h5py's work, and this many datasets for a start.
_GUESSING_SHARE, _FIRST_GUESSES = 0.05, 8
_SAVED_SHARE = 0.5  # C++ saves this much of h5py's work when it reads in its place.
_READS_OF_A_HABIT = 4
# Decoding this much takes h5py about as long as describing a dataset.
_LARGE_READ_BYTES, _DATASETS_OF_A_SAMPLE = 512 << 10, 3


class Use:
    """Adds up what h5py has done for one dataset."""

    price_us: float = _DESCRIBING_US
    reads = _read_bytes = _chunk_bytes = 0
    _size_bytes = -1  # It is not yet known.
    _spent_us = 0.0

    def study(self, dataset: Any) -> None:
        """Finds out how it is stored, which costs a third as much as a read."""
        if self._size_bytes >= 0:
            return
        properties, shape = dataset.id.get_create_plist(), dataset.shape or ()
        chunks = dataset.chunks if properties.get_nfilters() else None
        self._size_bytes = math.prod(shape) * (itemsize := dataset.dtype.itemsize)
        self._chunk_bytes = math.prod(chunks) * itemsize if chunks else 0
        listed = math.prod(shape) / max(1, math.prod(dataset.chunks or shape))
        self.price_us = _DESCRIBING_US + min(listed, 16 * QUICK_CHUNKS) * _LISTING_A_CHUNK_US

    def add(self, read_bytes: int, is_new_object: bool) -> float:
        """Returns what the read costs h5py."""
        cost_us: float = _FIRST_READ_US if is_new_object else _READ_US
        if self._chunk_bytes:
            is_missed = is_new_object or self._size_bytes > _H5PYS_CHUNK_CACHE_BYTES
            cost_us += max(read_bytes, self._chunk_bytes * is_missed) / _DECODED_BYTES_PER_US
        self.reads += 1
        self._read_bytes += read_bytes
        self._spent_us += cost_us
        return cost_us

    @property
    def is_sure_to_pay(self) -> bool:
        """Tells whether it has cost as much as describing it, and far more reads are likely."""
        is_barely_begun = (
            self.reads >= _READS_OF_A_HABIT and 4 * self._read_bytes < self._size_bytes
        )
        return self._spent_us * (1 if is_barely_begun else _GUESSING_SHARE) >= self.price_us


class Account:
    """Bounds what one worker loses in a pass by describing datasets that are not read again."""

    def __init__(self) -> None:
        self._credit_us: float = _FIRST_GUESSES * _DESCRIBING_US
        self._eager_for = 0

    def note_size(self, read_bytes: int) -> None:
        if read_bytes >= _LARGE_READ_BYTES:
            self._eager_for = _DATASETS_OF_A_SAMPLE

    def expects_large_read(self) -> bool:
        """Ask once for each object. After a large read, the next few are likely to be large."""
        self._eager_for -= 1
        return self._eager_for >= 0

    def earn(self, cost_us: float, is_served: bool) -> None:
        self._credit_us += cost_us * (_SAVED_SHARE if is_served else _GUESSING_SHARE)

    def pays_for(self, dataset: Any, use: Use) -> bool:
        if use.price_us <= self._credit_us or use.reads >= _READS_OF_A_HABIT // 2:
            use.study(dataset)
        if use.price_us > self._credit_us:
            return use.is_sure_to_pay
        self._credit_us -= use.price_us
        return True
