"""Ranges from any other fsspec file system, through its blocking interface."""

import asyncio
from collections.abc import Callable
from typing import Any

from fsspec.core import url_to_fs

from fastloader.storage.requests import Facts, Transient, timeout_s

# What the file systems call the things that change with a file's contents.
_VALIDATORS = (
    *("etag", "ETag", "generation", "md5Hash", "blob_id", "sha", "CRC"),
    *("mtime", "last_modified", "LastModified", "modify", "updated", "created"),
)
_SLOWEST_BYTES_PER_S = 100_000


def _describe(url: str) -> Facts | None:
    files, path = url_to_fs(url)
    files.invalidate_cache(path)
    try:
        info = files.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if info["type"] == "directory":
        return None
    validators = [f"{key}={info[key]}" for key in _VALIDATORS if info.get(key)]
    return Facts(int(info["size"]), " ".join(validators) or None)


def _fetch(url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
    files, path = url_to_fs(url)
    try:
        data = bytes(files.cat_file(path, start=offset, end=offset + size))
    except FileNotFoundError:
        return b"", None
    # Asked afterwards, so that a change before or during the read shows.
    return data, _describe(url) if len(data) == size else None


def _children(url: str) -> list[str]:
    files, path = url_to_fs(url)
    files.invalidate_cache(path)
    paths = (child.rstrip("/") for child in files.ls(path, detail=False))
    return [child.rpartition("/")[2] for child in paths if child != path.rstrip("/")]


def _glob(pattern: str) -> list[str]:
    files, path = url_to_fs(pattern)
    files.invalidate_cache()
    # The paths of some file systems leave out the host, so take what precedes them from the URL.
    prefix, found, chained = pattern.partition(path.lstrip("/"))
    if not found:
        return [files.unstrip_protocol(match) for match in files.glob(path)]
    return [prefix + match.lstrip("/") + chained for match in files.glob(path)]


async def _in_thread(function: Callable[..., Any], *args: Any, size: int = 0) -> Any:
    try:
        limit_s = timeout_s() + size / _SLOWEST_BYTES_PER_S
        return await asyncio.wait_for(asyncio.to_thread(function, *args), limit_s)
    except ConnectionError as error:
        raise Transient(f"{type(error).__name__}: {error}") from error


class FsspecClient:
    async def describe(self, url: str) -> Facts | None:
        return await _in_thread(_describe, url)

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        return await _in_thread(_fetch, url, offset, size, size=size)

    async def children(self, url: str) -> list[str]:
        return await _in_thread(_children, url)

    async def glob(self, pattern: str) -> list[str]:
        return await _in_thread(_glob, pattern)

    async def close(self) -> None:
        pass
