"""Ranges from any other fsspec file system, through its blocking interface."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec.config import apply_config
from fsspec.core import url_to_fs

from fastloader.storage.requests import Config, Facts, Listing, Transient, timeout_s

# What the file systems call the things that change with a file's contents.
_VALIDATORS = (
    *("etag", "ETag", "generation", "md5Hash", "blob_id", "sha", "CRC"),
    *("mtime", "last_modified", "LastModified", "modify", "updated", "created"),
)
_SLOWEST_BYTES_PER_S = 100_000


def options_of(protocol: str, config: Config) -> dict[str, Any]:
    return dict(apply_config(fsspec.get_filesystem_class(protocol), {}, config))


def asynchronous_file_system(protocol: str, config: Config) -> Any:
    """One that nobody else has, for the running loop."""
    own = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False}
    return fsspec.filesystem(protocol, **options_of(protocol, config) | own)


def _open(url: str, config: Config) -> tuple[Any, str]:
    protocols = re.findall(r"(?:^|::)([\w+.-]+)(?=://|::)", url)
    return url_to_fs(url, **{protocol: options_of(protocol, config) for protocol in protocols})


def _describe(url: str, config: Config) -> Facts | None:
    files, path = _open(url, config)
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
    files, path = _open(url, config)
    try:
        data = bytes(files.cat_file(path, start=offset, end=offset + size))
    except FileNotFoundError:
        return b"", None
    # Asked afterwards, so that a change before or during the read shows.
    return data, _describe(url, config) if len(data) == size else None


def _children(url: str, config: Config) -> Listing:
    files, path = _open(url, config)
    files.invalidate_cache(path)
    entries = {entry["name"].rstrip("/"): entry["type"] for entry in files.ls(path, detail=True)}
    entries.pop(path.rstrip("/"), None)
    return {
        name.rpartition("/")[2]: "folder" if kind == "directory" else "file"
        for name, kind in entries.items()
    }


async def _in_thread(function: Callable[..., Any], *args: Any, size: int = 0) -> Any:
    try:
        limit_s = timeout_s() + size / _SLOWEST_BYTES_PER_S
        return await asyncio.wait_for(asyncio.to_thread(function, *args), limit_s)
    except ConnectionError as error:
        raise Transient(f"{type(error).__name__}: {error}") from error


class FsspecClient:
    def __init__(self, config: Config) -> None:
        self._config = config

    async def describe(self, url: str) -> Facts | None:
        return await _in_thread(_describe, url, self._config)

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        return await _in_thread(_fetch, url, self._config, offset, size, size=size)

    async def children(self, url: str) -> Listing:
        return await _in_thread(_children, url, self._config)

    async def close(self) -> None:
        pass
