"""What `_core.SlowStorage` calls for the bytes behind URLs. Any thread may call it."""

import asyncio
import functools
import hashlib
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastloader.storage import io_thread
from fastloader.storage.requests import (
    Client,
    Config,
    Facts,
    Listing,
    all_or_first_error,
    max_in_flight,
    with_retries,
)
from fastloader.storage.secrets import Secrets, masked
from fastloader.storage.staging import Staging

Result = TypeVar("Result")

_ABSENT = (0, 0, True)


class _Connection:
    """A client, and the bound on its requests in flight."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.slots = asyncio.Semaphore(max_in_flight())

    async def close(self) -> None:
        await self.client.close()


class UrlBackend:
    def __init__(self, protocol: str, staging: Staging | None, config: Config) -> None:
        self.protocol = protocol
        self.config = config
        self.staging = staging
        # Whether it has met a file with no validator, whose version is then good for this object
        # and its copies only.
        self.has_guessed = False
        self._salt = os.urandom(8).hex()

    def describe(self, names: list[bytes]) -> list[tuple[int, int, bool]]:
        """For each file: its version, its size, and whether a change would show."""
        urls = list(map(self._url, names))
        found = self._request_all(lambda client, url: client.describe(url), [(u,) for u in urls])
        self.has_guessed |= any(facts and facts.validator is None for facts in found)
        return [
            (self._version(url, facts), facts.size, bool(facts.validator)) if facts else _ABSENT
            for url, facts in zip(urls, found, strict=True)
        ]

    def fetch(self, ranges: list[tuple[bytes, int, int, int]]) -> list[bytes | None]:
        """For each (name, version, offset, size): its bytes, or None if the file has changed."""

        async def fetch_one(client: Client, url: str, version: int, *span: int) -> bytes | None:
            data, facts = await client.fetch(url, *span)
            if facts is not None and self._version(url, facts) != version:
                # Some servers send a validator with only one of HEAD and GET.
                if facts.validator is None:
                    facts = await client.describe(url)
                else:
                    facts = facts._replace(validator=None)
            return data if facts is not None and self._version(url, facts) == version else None

        if self.staging is not None:
            self.staging.warn_if_failing()
        return self._request_all(fetch_one, [(self._url(name), *rest) for name, *rest in ranges])

    def children(self, name: str) -> Listing:
        call = (self.secrets.reveal(name),)
        return self._request_all(lambda client, url: client.children(url), [call])[0]

    @functools.cached_property
    def secrets(self) -> Secrets:
        return Secrets()

    def _url(self, name: bytes) -> str:
        return self.secrets.reveal(os.fsdecode(name))

    def _version(self, url: str, facts: Facts) -> int:
        text = f"{url}\0{facts.size}\0{facts.validator or self._salt}"
        digest = hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest()
        return int.from_bytes(digest, "little") or 1

    def _request_all(
        self, request: Callable[..., Awaitable[Result]], calls: list[tuple[Any, ...]]
    ) -> list[Result]:
        async def run_all(thread: io_thread.IoThread) -> list[Result]:
            # A client reads the environment when it is made, and a later open may mean another.
            if self._salt not in thread.clients:
                thread.clients[self._salt] = _Connection(self._new_client(calls[0][0]))
            connection = thread.clients[self._salt]

            async def run_one(call: tuple[Any, ...]) -> Result:
                async with connection.slots:
                    return await with_retries(call[0], lambda: request(connection.client, *call))

            return await all_or_first_error(map(run_one, calls))

        try:
            return io_thread.run(run_all)
        except Exception as error:
            if (text := masked(str(error))) == str(error) and not self.secrets:
                raise
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        raise kind(text)  # Out here it has no context, whose messages have the URL too.

    def _new_client(self, url: str) -> Client:
        try:
            from fastloader.storage.fsspec_client import FsspecClient, asynchronous_file_system

            if self.protocol not in ("http", "https", "s3", "s3a"):
                return FsspecClient(self.config)
            from fastloader.storage.http_client import HttpClient

            files = asynchronous_file_system(self.protocol, self.config)
            if self.protocol in ("http", "https"):
                return HttpClient(files, waits_out_fresh_files=self.staging is not None)
            from fastloader.storage.s3_client import S3Client

            return S3Client(files, self.protocol)
        except ImportError as error:
            raise ImportError(
                f"Reading {url!r} needs fastloader's `remote` extra (fsspec, aiohttp and s3fs): "
                f"{error}"
            ) from error
