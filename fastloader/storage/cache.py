"""One budget of decoded chunks for a process and its workers."""

from __future__ import annotations

import atexit
import errno
import os
import shutil
import uuid
import weakref
from pathlib import Path
from typing import Any

from fastloader import _core, system
from fastloader.resources import memory_limit_bytes, memory_share_bytes
from fastloader.storage.shared_memory import SharedBlock, is_pickling_for_worker
from fastloader.storage.sizes import format_size, parse_size

_DEFAULT_BYTES = 256 << 20

_live: weakref.WeakValueDictionary[str, Cache] = weakref.WeakValueDictionary()

atexit.register(_core.stop_reading_ahead)


def default_bytes(need_bytes: int = 0) -> int:
    """The budget of the default cache, for arrays that need so much to be read in order."""
    if given := os.environ.get("FASTLOADER_CACHE"):
        return max(parse_size(given, "FASTLOADER_CACHE", memory_share_bytes), need_bytes)
    return max(_DEFAULT_BYTES, need_bytes)


def nearest_existing(path: Path) -> Path:
    for folder in (path, *path.parents):
        if os.path.exists(folder):
            return folder
    raise FileNotFoundError(errno.ENOENT, f"There is no drive {path.anchor}", str(path))


def _disk_bytes(directory: Path) -> int:
    return shutil.disk_usage(nearest_existing(directory)).total


class Cache:
    """Keeps decoded chunks in shared memory, for all the arrays, loaders and workers given it.

    Memory is taken as chunks arrive, and is given back when the last user of the cache is gone.

    Args:
        memory: The budget: bytes, a string such as "4GiB" or "4 gb", or a percentage of this
            rank's share of the container's memory, such as "25%".
        directory: A local folder in which to keep what was read from a URL or a network drive.
        disk: The most that `directory` may hold. A percentage is of its file system's size.
    """

    def __init__(
        self,
        memory: int | str = "2GiB",
        *,
        directory: str | os.PathLike[str] | None = None,
        disk: int | str | None = None,
    ) -> None:
        memory_bytes = parse_size(memory, "memory", memory_share_bytes)
        self.directory = folder = (
            None if directory is None else Path(directory).expanduser().absolute()
        )
        if folder is not None:
            nearest_existing(folder)
        self.disk: int | None = None
        if disk is not None:
            if folder is None:
                raise ValueError("disk= limits the files in directory=, so pass that too.")
            self.disk = parse_size(disk, "disk", lambda: _disk_bytes(folder))
        self._memory = memory_bytes
        self._allocate(min(memory_bytes, 4 * memory_limit_bytes()), uuid.uuid4().hex)
        self._core.grow_budget(memory_bytes)

    def _allocate(self, capacity_bytes: int, identity: str) -> None:
        capacity_bytes = max(1, capacity_bytes)
        self._block = SharedBlock(_core.ChunkCache.block_bytes(capacity_bytes), is_sparse=True)
        self._core = _core.ChunkCache(self._block.core, capacity_bytes)
        self._identity = identity
        _live[identity] = self

    @property
    def memory(self) -> int:
        """The budget, in bytes."""
        return self._memory

    def __repr__(self) -> str:
        staging = f", directory={str(self.directory)!r}, disk={self.disk}" if self.directory else ""
        return f"Cache({format_size(self.memory)!r}{staging})"

    def __reduce__(self) -> tuple[Any, ...]:
        block = self._block if is_pickling_for_worker() else None
        return _restore, (type(self), self._identity, self.memory, self.directory, self.disk, block)

    def _reuse_state(self) -> tuple[object, list[object]]:
        return (self._identity, self.directory, self.disk), []


def _restore(
    kind: type[Cache],
    identity: str,
    memory_bytes: int,
    directory: Path | None,
    disk: int | None,
    block: SharedBlock | None,
) -> Cache:
    """A copy is the cache itself wherever that can be reached, so that the budget stays one."""
    if (cache := _live.get(identity)) is not None:
        return cache
    if block is None and kind is _DefaultCache:
        return _the_default()
    cache = object.__new__(kind)
    cache._memory, cache.directory, cache.disk = memory_bytes, directory, disk
    if block is None:
        cache._allocate(min(memory_bytes, 4 * memory_limit_bytes()), identity)
        cache._core.grow_budget(memory_bytes)
    else:
        cache._block, cache._core = block, _core.ChunkCache(block.core, 0)
        cache._identity = identity
        _live[identity] = cache
    return cache


class _DefaultCache(Cache):
    """For arrays opened without a cache. It grows with what they need to be read in order."""

    _needed_bytes = 0

    def __init__(self) -> None:
        self.directory = self.disk = None
        # It is all mapped at once.
        capacity_bytes = min(memory_share_bytes() // 4, system.address_limit_bytes() // 16)
        if os.environ.get("FASTLOADER_CACHE"):
            capacity_bytes = max(capacity_bytes, default_bytes())
        while True:
            try:
                self._allocate(capacity_bytes, uuid.uuid4().hex)
                break
            except OSError:  # Address space may be limited too.
                if capacity_bytes <= _DEFAULT_BYTES // 4:
                    raise
                capacity_bytes //= 4
        self._core.grow_budget(default_bytes())

    @property
    def memory(self) -> int:
        return self._core.budget_bytes

    def add_need(self, size_bytes: int) -> None:
        self._needed_bytes += size_bytes
        if size_bytes > 0:
            self._core.grow_budget(min(self._needed_bytes, 1 << 62))


_default: weakref.WeakValueDictionary[None, _DefaultCache] = weakref.WeakValueDictionary()


def _the_default() -> _DefaultCache:
    cache = _default.get(None)
    if cache is None:
        cache = _default[None] = _DefaultCache()
    return cache


def default_cache(owner: object, need_bytes: int) -> Cache:
    """The cache of this process and its workers, with room for `need_bytes` while `owner` lives."""
    cache = _the_default()
    cache.add_need(need_bytes)
    weakref.finalize(owner, cache.add_need, -need_bytes).atexit = False
    return cache


def check_cache(cache: object) -> None:
    if cache is not None and not isinstance(cache, Cache):
        raise TypeError(
            f"cache must be a fastloader.Cache, such as Cache('4GiB'), but got {cache!r}."
        )
