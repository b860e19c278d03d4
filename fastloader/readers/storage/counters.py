"""Keeps a dataset's running totals, summed over its workers."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterable
from typing import Any

from fastloader import _core
from fastloader.contract.pickles import is_pickling_for_worker, storable
from fastloader.readers.storage.shared_memory import SharedBlock

NAMES = (
    "bytes_read",
    "bytes_decoded",
    "bytes_delivered",
    "cache_hits",
    "cache_misses",
    "bytes_refused",
)
_SLOTS = 1 << 14


class _Page:
    """Slots for many datasets behind one descriptor, handed out by the process that made it."""

    def __init__(self) -> None:
        self.block = SharedBlock(_SLOTS * _core.COUNTERS_BYTES)
        self.slots = itertools.count()


_pages: weakref.WeakValueDictionary[int, _Page] = weakref.WeakValueDictionary()


@storable
class SharedCounters:
    """A worker's copy shares these counters. Any other copy starts at zero."""

    def __init__(self) -> None:
        page = _pages.get(os.getpid())
        if page is None or (slot := next(page.slots)) >= _SLOTS:
            page = _pages[os.getpid()] = _Page()
            slot = next(page.slots)
        self._page = page
        self.__setstate__((page.block, slot))
        self.is_received = False

    def totals(self, others: Iterable[SharedCounters] = ()) -> dict[str, int]:
        columns = zip(*(each.core.totals() for each in (self, *others)), strict=True)
        return dict(zip(NAMES, map(sum, columns), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        if is_pickling_for_worker():
            return object.__new__, (SharedCounters,), (self._block, self._slot)
        return SharedCounters, ()

    def __setstate__(self, state: tuple[SharedBlock, int]) -> None:
        self._block, self._slot = state
        self.is_received = True
        self.core = _core.Counters.in_block(self._block.core, self._slot)

    def _reuse_state(self) -> tuple[object, list[object]]:
        return (id(self._block), self._slot), []
