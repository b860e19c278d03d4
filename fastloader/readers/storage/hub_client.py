"""Reads from the Hugging Face hub, which allows only so many requests in five minutes.

huggingface_hub asks the hub for every range. Here it only finds a file's address and the token, and
the ranges go straight to where that address redirects.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import aiohttp
from huggingface_hub import hf_hub_url
from huggingface_hub.utils import HfHubHTTPError, build_hf_headers

from fastloader.readers.storage.fsspec_client import FsspecClient, in_thread, open_file_system
from fastloader.readers.storage.http_client import (
    HttpClient,
    check_status,
    is_proxied,
    private_client,
)
from fastloader.readers.storage.requests import Config, Facts, Listing
from fastloader.readers.storage.stores import not_found


@contextlib.contextmanager
def _hub_errors(url: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code == 404:
            raise not_found(url) from error
        check_status(url, error.response.status_code, None, error.response.headers)
        raise


class HubClient(FsspecClient):
    """Leaves it all to huggingface_hub where only that knows the proxy or the certificate."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._resolving = asyncio.Lock()
        self._files: Any = None
        self._http: HttpClient | None = None
        self._addresses: dict[str, str | None] = {}

    def _resolve(self, url: str) -> str | None:
        try:
            found = self._files.resolve_path(url)
        except FileNotFoundError:
            return None
        if not hasattr(found, "repo_id"):
            return self._files.url(url)
        place = {"repo_type": found.repo_type, "revision": found.revision}
        # The file system's url() would list the whole folder.
        return found.path_in_repo and hf_hub_url(
            found.repo_id, found.path_in_repo, endpoint=self._files.endpoint, **place
        )

    async def _address(self, url: str) -> str | None:
        if url not in self._addresses:
            async with self._resolving:  # Only the first of a repository asks the hub.
                if self._files is None:
                    self._files, _ = await in_thread(open_file_system, url, self._config)
                    if not is_proxied(self._files.endpoint):
                        headers = build_hf_headers(token=self._files.token)
                        self._http = private_client(headers=headers)
                self._addresses[url] = await in_thread(self._resolve, url)
        return self._addresses[url]

    async def describe(self, url: str) -> Facts | None:
        with _hub_errors(url):
            if not (address := await self._address(url)):
                self._addresses.pop(url, None)  # It may be there next time.
                return None
            if http := self._http:
                try:
                    return await http.describe(address)
                except OSError as error:
                    if not isinstance(error.__cause__, aiohttp.ClientSSLError):
                        raise
                self._http = None
                await http.close()
            return await super().describe(url)

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        with _hub_errors(url):
            if (address := await self._address(url)) and self._http:
                return await self._http.fetch(address, offset, size)
            return await super().fetch(url, offset, size)

    async def children(self, url: str) -> Listing:
        with _hub_errors(url):
            return await super().children(url)

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()
