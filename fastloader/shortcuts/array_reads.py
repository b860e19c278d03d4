"""Reads a selection of an h5py or zarr array in C++, for the shortcuts of both libraries."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastloader import _core
from fastloader.readers.formats.part import Part, Shape, native_order, tiled
from fastloader.readers.sampling.shuffle_cost import CostlyReads
from fastloader.readers.storage.cache import Cache, default_cache
from fastloader.readers.storage.counters import SharedCounters
from fastloader.shortcuts.decision import Reporter

ERRORS = (OSError, ValueError, KeyError, RuntimeError, TypeError, OverflowError, IndexError)
REMEMBERED = 4096  # Arrays, in each worker.

_INTEGERS = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})
_BOUNDS = _INTEGERS | {type(None)}
_READS_BETWEEN_LOOKS = 16
_SMALL_CHUNK_BYTES = 32 << 10


class Rules(NamedTuple):
    """Says which keys one method of a library takes. Each list picks on its own axis."""

    name: str
    most_lists: int = 0
    needs_rising_lists: bool = False
    takes_list_beside_ellipsis: bool = True


def _positions(entry: Any, length: int, rules: Rules) -> np.ndarray | None:
    if type(entry) is list:
        entry = np.array(entry) if {*map(type, entry)} <= _INTEGERS else None
    if entry is None or entry.ndim != 1 or not entry.size or entry.dtype.kind not in "iu":
        return None
    if entry.min() < 0 or entry.max() >= length:
        return None
    positions = np.array(entry, np.int64)
    return None if rules.needs_rising_lists and (np.diff(positions) < 1).any() else positions


def parse(key: tuple[Any, ...], shape: Shape, rules: Rules) -> tuple[list[Any], list[int]] | None:
    """Gives a key's picks on the first axes and the result's shape. An odd key gives None."""
    picks: list[Any] = []
    extents: list[int] = []
    lists = ellipses = 0
    for entry in key:
        kind = type(entry)
        if entry is Ellipsis:
            ellipses += 1
            whole = shape[len(picks) : len(picks) + max(0, len(shape) + 1 - len(key))]
            picks += map(range, whole)
            extents += whole
            continue
        if len(picks) == len(shape):
            return None
        length = shape[len(picks)]
        if kind in _INTEGERS:
            if not -length <= (index := int(entry)) < length:
                return None
            picks.append(range(index % length, index % length + 1))
            continue
        picked: Any = None
        if kind is slice and {type(entry.start), type(entry.stop), type(entry.step)} <= _BOUNDS:
            picked = range(length)[entry] if entry.step is None or entry.step > 0 else None
        elif kind is list or kind is np.ndarray:
            lists += 1
            picked = _positions(entry, length, rules)
        if picked is None or not len(picked):
            return None
        picks.append(picked)
        extents.append(len(picked))
    most_lists = rules.most_lists if rules.takes_list_beside_ellipsis or not ellipses else 0
    if ellipses > 1 or lists > most_lists:
        return None
    return picks, [*extents, *shape[len(picks) :]]


def _has_used_cache(counters: SharedCounters) -> bool:
    totals = counters.totals()
    return totals["cache_hits"] + totals["cache_misses"] > 0


class SharedReads:
    """Holds the cache and the counters that the workers of one loader share."""

    def __init__(self) -> None:
        self.counters = counters = SharedCounters()
        # Most loaders hold it only in case a worker opens an array.
        self.cache = default_cache(self, 0, lambda: _has_used_cache(counters))
        # By what has been compared with the library in this worker: whether it gave a scalar.
        self.checked: dict[object, bool] = {}
        self.stored_bytes: dict[str, int] = {}  # Of each array that this worker has met.


class Selector:
    """Reads one array, as `dtype`, whose byte order is the one that its library gives."""

    def __init__(
        self,
        part: Part,
        chunks: _core.ChunkMap,
        dtype: np.dtype,
        cache: Cache,
        counters: _core.Counters,
    ) -> None:
        # A chunk that one read uses up may be wanted again, by a window or in the next epoch.
        fits = math.prod(part.shape) * part.dtype.itemsize <= cache.memory
        keeps_all = fits or part.chunk_bytes > _SMALL_CHUNK_BYTES
        array = _core.JoinedArray([chunks], cache._core, keeps_all)
        self._read = tiled(array, part.shape, part.dtype).read
        self._counters = counters
        self._shape, self._dtype, self._delivered = part.shape, dtype, native_order(dtype)
        self._is_swapped = self._delivered != dtype or dtype.metadata is not None
        self.layout = part.format, part.dtype, part.chunks, part.codecs, len(part.shape)

    def read(self, key: tuple[Any, ...], rules: Rules) -> np.ndarray | None:
        if (parsed := parse(key, self._shape, rules)) is None:
            return None
        values = np.empty(parsed[1], self._delivered)
        self._read(parsed[0], values, self._counters)
        return values.astype(self._dtype) if self._is_swapped else values


def _are_same(values: Any, wanted: Any) -> bool:
    if type(values) is not type(wanted):
        return False
    forms = [(each.dtype, each.shape, each.tobytes()) for each in (values, wanted)]
    return forms[0] == forms[1]


def agrees(part: Part, keys: list[Any], rules: Rules, by_library: Callable[[Any], Any]) -> bool:
    selector = Selector(part, part.chunk_map(), part.dtype, Cache(0), _core.Counters.private())
    return all(_are_same(selector.read(key, rules), by_library(key)) for key in keys)


class Server:
    """Serves the reads of one worker in one pass."""

    def __init__(self, shared: SharedReads, reporter: Reporter) -> None:
        self._shared, self._reporter = shared, reporter
        self._reads_to_look = _READS_BETWEEN_LOOKS
        self._has_served = False
        self._when_full: dict[str, int] | None = None

    def selector(self, part: Part, chunks: _core.ChunkMap, dtype: np.dtype) -> Selector:
        if part.is_cached:
            self._shared.stored_bytes[part.label] = math.prod(part.grid) * part.chunk_bytes
        return Selector(part, chunks, dtype, self._shared.cache, self._shared.counters.core)

    def read(
        self, selector: Selector, key: Any, rules: Rules, by_library: Callable[[], Any]
    ) -> Any:
        """Returns None if the library must read. The first read of each kind is made both ways."""
        is_tuple = type(key) is tuple
        if (values := selector.read(key if is_tuple else (key,), rules)) is None:
            self._reporter.gave_way("a selection is not made of integers, slices and a sorted list")
            return None
        # Which forms of key a method takes, and when it gives a scalar, depends on its version.
        kind = selector.layout, rules.name, (*map(type, key),) if is_tuple else type(key)
        if (is_scalar := self._shared.checked.get(kind)) is None:
            wanted = by_library()
            is_scalar = isinstance(wanted, np.generic)
            if not _are_same(values[()] if is_scalar else values, wanted):
                self._reporter.differed("on your data")
                return wanted
            self._shared.checked[kind] = is_scalar
        if not self._has_served:
            self._has_served = True
            self._reporter.used()
        self._reads_to_look -= 1
        if not self._reads_to_look:
            self._look_for_waste()
        return values[()] if is_scalar else values

    def _look_for_waste(self) -> None:
        """Counts from when the cache is full, since filling it always decodes more than is used."""
        self._reads_to_look = _READS_BETWEEN_LOOKS
        now, budget_bytes = self._shared.counters.totals(), self._shared.cache.memory
        if self._when_full is None:
            self._when_full = now if now["bytes_decoded"] > budget_bytes else None
            return
        decoded, delivered = (
            now[name] - self._when_full[name] for name in ("bytes_decoded", "bytes_delivered")
        )
        if decoded > budget_bytes / 2:
            self._reads_to_look = -1
            stored_bytes = sum(self._shared.stored_bytes.values())
            self._reporter.say(CostlyReads(decoded / max(1, delivered), budget_bytes, stored_bytes))
