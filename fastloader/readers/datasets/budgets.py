"""What some arrays have of their caches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastloader.readers.sampling.chunking import need_in_order
from fastloader.readers.storage.cache import default_bytes

if TYPE_CHECKING:
    from fastloader.readers.datasets.array import Array


def budget_of(arrays: Sequence[Array]) -> int:
    """The budget that these arrays can count on in order, whatever else the process has opened."""
    cached = [array for array in arrays if array._caches_chunks()] or arrays
    budgets = [a._cache.memory for a in cached if a._cache is not None and a._has_own_cache]
    sharing = [array for array in cached if not array._has_own_cache]
    if sharing:
        wanted = default_bytes(sum(need_in_order(array._parts) for array in sharing))
        limits = (a._cache._core.capacity_bytes for a in sharing if a._cache is not None)
        budgets.append(min([wanted, *limits]))
    return min(budgets)


def cache_names(arrays: Sequence[Array]) -> frozenset[str]:
    cached = (array for array in arrays if array._caches_chunks())
    return frozenset(array._cache._name for array in cached if array._cache is not None)
