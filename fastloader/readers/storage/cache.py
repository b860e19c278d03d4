"""Keeps one budget of decoded chunks and kept samples for a process and its workers."""

from __future__ import annotations

import atexit
import errno
import os
import shutil
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastloader import _core, system
from fastloader.contract.pickles import is_pickling_for_worker, storable
from fastloader.readers.storage.shared_memory import SharedBlock
from fastloader.readers.storage.sizes import format_size, parse_size
from fastloader.system.resources import memory_limit_bytes, memory_share_bytes

_DEFAULT_BYTES = 256 << 20
DEFAULT_NAME = "default"

_live: weakref.WeakValueDictionary[str, Cache] = weakref.WeakValueDictionary()

atexit.register(_core.stop_reading_ahead)


def _given_bytes() -> int | None:
    given = os.environ.get("FASTLOADER_CACHE")
    return parse_size(given, "FASTLOADER_CACHE", memory_share_bytes) if given else None


def default_bytes(need_bytes: int = 0) -> int:
    """Gives the default cache's budget, once arrays that need so much are read in order."""
    given_bytes = _given_bytes()
    return max(_DEFAULT_BYTES, need_bytes) if given_bytes is None else given_bytes


def nearest_existing(path: Path) -> Path:
    for folder in (path, *path.parents):
        if os.path.exists(folder):
            return folder
    raise FileNotFoundError(errno.ENOENT, f"There is no drive {path.anchor}", str(path))


@storable
class Cache:
    """Keeps decoded chunks, or a loader's samples, in shared memory for all that are given it.

    Memory is taken as they arrive, and is given back when the last user of the cache is gone.

    Args:
        memory: The budget: bytes, a string such as "4GiB" or "4 gb", or a percentage of this
            rank's share of the container's memory, such as "25%".
        directory: A local folder in which to keep what was read from a URL or a network drive,
            and the samples that do not fit in memory.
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
        folder = None if directory is None else Path(directory).expanduser().absolute()
        existing = folder and nearest_existing(folder)  # It raises if the drive is missing.
        self.directory = folder
        self.disk: int | None = None
        if disk is not None:
            if existing is None:
                raise ValueError("disk= limits the files in directory=, so pass that too.")
            self.disk = parse_size(disk, "disk", lambda: shutil.disk_usage(existing).total)
        self._memory = self._machine_bytes = memory_bytes
        if isinstance(memory, str) and "%" in memory:  # The ranks keep samples in one place.
            self._machine_bytes = parse_size(memory, "memory", memory_limit_bytes)
        self._allocate(min(memory_bytes, 4 * memory_limit_bytes()), uuid.uuid4().hex)
        self._core.grow_budget(memory_bytes)
        # A fork that has no use for it may still have it mapped.
        weakref.finalize(self, _clear_in, os.getpid(), self._core, memory_bytes).atexit = False

    def _allocate(self, capacity_bytes: int, identity: str) -> None:
        capacity_bytes = max(1, capacity_bytes)
        self._block = SharedBlock(_core.ChunkCache.block_bytes(capacity_bytes), is_sparse=True)
        self._core = _core.ChunkCache(self._block.core, capacity_bytes)
        self._identity = identity
        _live[identity] = self

    @property
    def memory(self) -> int:
        return self._memory

    @property
    def _name(self) -> str:
        return self._identity

    def __repr__(self) -> str:
        staging = f", directory={str(self.directory)!r}, disk={self.disk}" if self.directory else ""
        return f"Cache({format_size(self.memory)!r}{staging})"

    def __reduce__(self) -> tuple[Any, ...]:
        block = self._block if is_pickling_for_worker() else None
        return _restore, (type(self), self._identity, self.memory, self.directory, self.disk, block)

    def _reuse_state(self) -> tuple[object, list[object]]:
        return (self._identity, self.directory, self.disk), []


def _clear_in(pid: int, core: _core.ChunkCache, budget_bytes: int) -> None:
    if pid == os.getpid():
        core.clear(min(budget_bytes, 1 << 62))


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
        return the_default()
    cache = object.__new__(kind)
    cache._memory = cache._machine_bytes = memory_bytes
    cache.directory, cache.disk = directory, disk
    if block is None:
        cache._allocate(min(memory_bytes, 4 * memory_limit_bytes()), identity)
        cache._core.grow_budget(memory_bytes)
    else:
        cache._block, cache._core = block, _core.ChunkCache(block.core, 0)
        cache._identity = identity
        _live[identity] = cache
    return cache


class _DefaultCache(Cache):
    """Serves arrays that have no cache of their own. It can grow, unless the user has sized it."""

    def __init__(self) -> None:
        self.directory = self.disk = None
        self._pid, self._least_bytes = os.getpid(), default_bytes()
        self._needed_bytes, self._machine_bytes = 0, self._least_bytes
        self._holders: dict[object, Callable[[], bool]] = {}
        # It is all mapped at once.
        capacity_bytes = min(memory_share_bytes() // 4, system.address_limit_bytes() // 16)
        if _given_bytes() is not None:
            capacity_bytes = min(self._least_bytes, 4 * memory_limit_bytes())
        while True:
            try:
                self._allocate(capacity_bytes, uuid.uuid4().hex)
                break
            except OSError:  # Address space may be limited too.
                if capacity_bytes <= _DEFAULT_BYTES // 4:
                    raise
                capacity_bytes //= 4
        self._core.grow_budget(self._least_bytes)

    @property
    def memory(self) -> int:
        return self._core.budget_bytes

    @property
    def _name(self) -> str:
        return DEFAULT_NAME

    def hold(self, owner: object, need_bytes: int, is_user: Callable[[], bool]) -> None:
        self._holders[key := object()] = is_user
        self._needed_bytes += need_bytes
        self._core.grow_budget(min(self._needed_bytes, 1 << 62))
        weakref.finalize(owner, self._let_go, key, need_bytes).atexit = False

    def _let_go(self, key: object, need_bytes: int) -> None:
        del self._holders[key]
        self._needed_bytes -= need_bytes
        with suppress(RuntimeError):  # A holder has come or gone meanwhile.
            if not any(is_user() for is_user in self._holders.values()):
                _clear_in(self._pid, self._core, max(self._least_bytes, self._needed_bytes))


_default: weakref.WeakValueDictionary[None, _DefaultCache] = weakref.WeakValueDictionary()


def the_default() -> _DefaultCache:
    cache = _default.get(None)
    if cache is None:
        cache = _default[None] = _DefaultCache()
    return cache


def default_cache(
    owner: object, need_bytes: int, is_user: Callable[[], bool] = lambda: True
) -> Cache:
    """Gives the process's cache, with room for `need_bytes` while `owner` lives.

    It is emptied when no owner is left that is a user. `is_user` must not refer to the owner.
    """
    cache = the_default()
    cache.hold(owner, need_bytes, is_user)
    return cache


def cache_named(name: str) -> Cache | None:
    return _default.get(None) if name == DEFAULT_NAME else _live.get(name)


def check_cache(cache: object) -> None:
    if cache is not None and not isinstance(cache, Cache):
        raise TypeError(f"cache must be a fastloader.Cache, such as Cache('4GiB'), not {cache!r}.")
