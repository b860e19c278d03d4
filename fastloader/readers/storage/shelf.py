"""Sets up the part of a Cache in which a loader's `cache=` keeps results: csrc/cache/shelf.h.

All the ranks on a machine use one. The first to need it makes it, and the others find it there.
"""

import hashlib
import os
import shutil
import weakref
from pathlib import Path
from typing import Any

from fastloader import _core, system
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.counters import SharedCounters
from fastloader.readers.storage.shared_memory import SharedBlock
from fastloader.readers.storage.sizes import parse_size
from fastloader.system import resources

_SHARE_OF_FREE_MEMORY = 0.8
_LARGEST_BYTES = 1 << 50

_by_size: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
_shelves: weakref.WeakKeyDictionary[Cache, "Shelf"] = weakref.WeakKeyDictionary()
# A program may build a loader for each epoch, so the dataset holds the cache too. By its id.
_held_for_datasets: dict[int, Cache] = {}


def cache_for(given: Any) -> Cache:
    """Gives the Cache that a loader's `cache=` means. Loaders that give one size share it."""
    if isinstance(given, Cache):
        return given
    size_bytes = parse_size(given, "cache", resources.memory_limit_bytes)
    if (cache := _by_size.get(size_bytes)) is None:
        cache = _by_size[size_bytes] = Cache(f"{size_bytes} bytes")
    return cache


def shelf_of(cache: Cache, dataset: Any) -> "Shelf":
    if type(dataset).__weakrefoffset__:
        if id(dataset) not in _held_for_datasets:
            weakref.finalize(dataset, _held_for_datasets.pop, id(dataset)).atexit = False
        _held_for_datasets[id(dataset)] = cache
    shelf, ranks = _shelves.get(cache), resources.local_ranks()
    if shelf is None or shelf.ranks != ranks:  # A script may start the other ranks itself.
        shelf = _shelves[cache] = Shelf(cache, ranks)
    return shelf


def _label_of_run(cache: Cache) -> str:
    """The ranks of a run have one port to meet at, or else one parent."""
    meeting = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")]
    facts = (
        meeting if meeting[1] else os.getppid(),
        cache._machine_bytes,
        cache.directory,
        cache.disk,
    )
    return f"fastloader-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]}"


def _disk_bytes(folder: Path, given_bytes: int | None) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(folder).free // 2 if given_bytes is None else given_bytes
    except OSError as error:
        message = f"Cannot keep samples in Cache(directory={str(folder)!r}): {error.strerror}"
        raise ValueError(message) from None


class Shelf:
    """Pickle it only for a worker. A file on the disk has no name, so it ends with the run."""

    def __init__(self, cache: Cache, ranks: int) -> None:
        self.ranks, self._sharers = ranks, 1
        label, folder = _label_of_run(cache), cache.directory
        disk_bytes = min(_disk_bytes(folder, cache.disk), _LARGEST_BYTES) if folder else 0
        kinds = ["memory", *["index", "disk"] * bool(disk_bytes)]
        self._block, self._index_block, self._file = cache._block, None, None
        with system.meeting(label, kinds if ranks > 1 else []) as files:
            if files:
                self._block = SharedBlock.on(files["memory"])
                if disk_bytes:
                    self._index_block, self._file = SharedBlock.on(files["index"]), files["disk"]
            elif files is not None:
                memory_bytes = min(cache._machine_bytes, resources.memory_limit_bytes())
                self._block = _new_cache(f"{label}-memory", memory_bytes, True)
            else:
                self._sharers = ranks
            if disk_bytes and not files:
                self._index_block = _new_cache(
                    files is not None and f"{label}-index", disk_bytes // self._sharers, False
                )
                self._file = system.unnamed_file(f"{label}-disk", folder)
        self._most_bytes = cache._machine_bytes // self._sharers
        self._open()

    def _open(self) -> None:
        self._memory, index = _core.ChunkCache(self._block.core, 0), self._index_block
        self._index = _core.ChunkCache(index.core, 0, has_memory=False) if index else None

    def __getstate__(self) -> tuple[Any, ...]:
        sent = self._file and system.sendable(system.handle_of(self._file.fileno()))
        return self._block, self._index_block, sent

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._block, self._index_block, sent = state
        self._file = sent and system.own_file(sent.detach())
        self._open()

    def core(self, counters: SharedCounters) -> _core.Shelf:
        handle = system.handle_of(self._file.fileno()) if self._file else -1
        return _core.Shelf(self._memory, counters.core, self._index, handle)

    def begin_pass(self) -> None:
        """A budget that the machine cannot meet must only mean fewer hits."""
        spare_bytes = int(_SHARE_OF_FREE_MEMORY * resources.free_memory_bytes() / self._sharers)
        self._memory.limit_kept(min(self._most_bytes, self._memory.kept_bytes + spare_bytes))
        if self._index:
            self._index.limit_kept(_LARGEST_BYTES)

    def kept_bytes(self) -> dict[str, int]:
        on_disk = self._index.kept_bytes if self._index else 0
        return {"cache": self._memory.kept_bytes, "cache on disk": on_disk}


def _new_cache(label: Any, capacity_bytes: int, has_memory: bool) -> SharedBlock:
    capacity_bytes = max(1, capacity_bytes)
    size_bytes = _core.ChunkCache.block_bytes(capacity_bytes, has_memory)
    if label:
        os.ftruncate((file := system.unnamed_file(label)).fileno(), size_bytes)
    block = SharedBlock.on(file) if label else SharedBlock(size_bytes, is_sparse=True)
    _core.ChunkCache(block.core, capacity_bytes, has_memory).grow_budget(capacity_bytes)
    return block
