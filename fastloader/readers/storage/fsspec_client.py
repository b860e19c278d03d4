"""Fetches ranges from any other fsspec file system, through its blocking interface."""

import asyncio
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec.config import apply_config
from fsspec.core import url_to_fs

from fastloader.readers.storage.requests import UNTOLD, Config, Facts, Listing, Transient, timeout_s

# Under these names, file systems give what changes with a file's contents.
_VALIDATORS = (
    *("etag", "ETag", "generation", "md5Hash", "blob_id", "sha", "CRC"),
    *("mtime", "last_modified", "LastModified", "modify", "updated", "created"),
)
_SLOWEST_BYTES_PER_S = 100_000


def options_of(protocol: str, config: Config) -> dict[str, Any]:
    return dict(apply_config(fsspec.get_filesystem_class(protocol), {}, config))


def asynchronous_file_system(protocol: str, config: Config) -> Any:
    """Makes a file system for the running loop that nobody else has."""
    own = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False}
    return fsspec.filesystem(protocol, **options_of(protocol, config) | own)


def options_by_protocol(url: str, config: Config) -> Config:
    protocols = re.findall(r"(?:^|::)([\w+.-]+)(?=://|::)", url)
    found = {protocol: options_of(protocol, config) for protocol in protocols}
    for protocol in found.keys() & {"http", "https"}:
        from fsspec.implementations.http import get_client

        from fastloader.readers.storage.http_session import GuardedSession

        users = found[protocol].get("get_client", get_client)
        found[protocol]["get_client"] = functools.partial(GuardedSession.wrapping, users)
    return found


def open_file_system(url: str, config: Config) -> tuple[Any, str]:
    return url_to_fs(url, **options_by_protocol(url, config))


def _describe(url: str, config: Config) -> Facts | None:
    files, path = open_file_system(url, config)
    files.invalidate_cache(path)
    try:
        info = files.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if info["type"] == "directory":
        return None
    validators = [f"{key}={info[key]}" for key in _VALIDATORS if info.get(key)]
    return Facts(int(info["size"]), " ".join(validators) or None)


def _fetch(url: str, config: Config, offset: int, size: int) -> tuple[bytes, Facts | None]:
    files, path = open_file_system(url, config)
    # Unless it has its own, cat_file opens a buffered file, which would read megabytes ahead.
    is_buffered = type(files).cat_file is fsspec.AbstractFileSystem.cat_file
    options = {"cache_type": "none"} if is_buffered and _takes_cache_type(files) else {}
    try:
        data = bytes(files.cat_file(path, start=offset, end=offset + size, **options))
    except FileNotFoundError:
        return b"", None
    # It does not tell which version it has read, so the caller asks afterwards.
    return data, UNTOLD if len(data) == size else None


def _takes_cache_type(files: Any) -> bool:
    parameters = inspect.signature(files._open).parameters.values()
    return any(one.name == "cache_type" or one.kind is one.VAR_KEYWORD for one in parameters)


def _children(url: str, config: Config) -> Listing:
    files, path = open_file_system(url, config)
    files.invalidate_cache(path)
    entries = {entry["name"].rstrip("/"): entry["type"] for entry in files.ls(path, detail=True)}
    entries.pop(path.rstrip("/"), None)
    return {
        name.rpartition("/")[2]: "folder" if kind == "directory" else "file"
        for name, kind in entries.items()
    }


async def in_thread(function: Callable[..., Any], *args: Any, size: int = 0) -> Any:
    try:
        limit_s = timeout_s() + size / _SLOWEST_BYTES_PER_S
        return await asyncio.wait_for(asyncio.to_thread(function, *args), limit_s)
    except ConnectionError as error:
        raise Transient(f"{type(error).__name__}: {error}") from error


class FsspecClient:
    def __init__(self, config: Config) -> None:
        self._config = config

    async def describe(self, url: str) -> Facts | None:
        return await in_thread(_describe, url, self._config)

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        return await in_thread(_fetch, url, self._config, offset, size, size=size)

    async def children(self, url: str) -> Listing:
        return await in_thread(_children, url, self._config)

    async def close(self) -> None:
        pass
