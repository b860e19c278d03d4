"""Fetches the bytes behind URLs for `_core.SlowStorage`. Any thread may call it."""

import asyncio
import contextlib
import functools
import hashlib
import os
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

from fastloader.compat.once import once
from fastloader.contract.pickles import storable
from fastloader.readers.storage import io_thread
from fastloader.readers.storage.requests import (
    Client,
    Config,
    Facts,
    Listing,
    all_or_first_error,
    max_in_flight,
    remember,
    with_retries,
)
from fastloader.readers.storage.secrets import Secrets, masked
from fastloader.readers.storage.staging import Staging

Result = TypeVar("Result")
_Comparison = Literal["same", "mirror", "changed"]

_WEB = ("http", "https")
_ABSENT = (0, 0, True)
# A web server is asked so often for a version, for each other one that it answers with.
_TRIES_A_MIRROR = 8
_MAX_TRIES = 64


class _Connection:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.slots = asyncio.Semaphore(max_in_flight())
        self.successes = 0

    async def close(self) -> None:
        await self.client.close()


class _Answers:
    def __init__(self) -> None:
        self.versions: dict[str, int] = {}
        self.validators: dict[int, str | None] = {}  # Each came with a version's first bytes.
        self.mirrored_hosts: set[str] = set()  # They have answered with versions in turn.


@storable
class UrlBackend:
    """Mirrors may have an ETag each. Nothing shows that they hold the same bytes, so it keeps to
    the version that it met first, for as long as some mirror answers with it."""

    def __init__(self, protocol: str, staging: Staging | None, config: Config) -> None:
        self.protocol = protocol
        self.config = config
        self.staging = staging
        # It is true once a file had no validator. That file's version is good for this object
        # and its copies only.
        self.has_guessed = False
        self._salt = os.urandom(8).hex()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_seen"}

    def describe(self, names: list[bytes]) -> list[tuple[int, int, bool]]:
        """Gives each file's version and size, and whether a change would show."""
        urls = list(map(self._url, names))
        found = self._request_all(self._describe, [(u, self._seen.versions.get(u)) for u in urls])
        self.has_guessed |= any(facts and facts.validator is None for facts in found)
        return [
            (self._version(url, facts), facts.size, bool(facts.validator)) if facts else _ABSENT
            for url, facts in zip(urls, found, strict=True)
        ]

    def fetch(self, ranges: list[tuple[bytes, int, int, int]]) -> list[bytes | None]:
        """Gives the bytes of each (name, version, offset, size), or None if its file changed."""

        if self.staging is not None:
            self.staging.warn_if_failing()
        calls = [(self._url(name), version, at, size) for name, version, at, size in ranges]
        results: list[bytes | None] = [None] * len(calls)
        pending = list(range(len(calls)))
        for _ in range(_MAX_TRIES):
            answers = self._request_all(self._fetch, [calls[number] for number in pending])
            doubts: dict[tuple[str, int, Facts], list[int]] = {}
            for number, (data, facts) in zip(pending, answers, strict=True):
                url, version = calls[number][:2]
                results[number] = None if facts is None else data
                if facts is not None and not self._is_of(version, url, facts):
                    doubts.setdefault((url, version, facts), []).append(number)
            outcomes = self._request_all(self._compare_versions, list(doubts)) if doubts else []
            pending = []
            for numbers, outcome in zip(doubts.values(), outcomes, strict=True):
                for number in numbers if outcome != "same" else ():
                    results[number] = None
                    pending.append(number)
            if not pending or "changed" in outcomes:
                break
        return results

    async def _describe(self, client: Client, url: str, wanted: int | None) -> Facts | None:
        """Finds the `wanted` version if a mirror still has it."""
        others = set[Facts]()
        is_web = self.protocol in _WEB
        for tries in range(1, _MAX_TRIES + 1):
            facts = await client.describe(url)
            if facts is None or not is_web:
                return facts
            if wanted in (None, version := self._version(url, facts)):
                if others:
                    self._seen.mirrored_hosts.add(_host(url))
                break
            others.add(facts)
            is_mirrored = _host(url) in self._seen.mirrored_hosts
            if tries >= _TRIES_A_MIRROR * (len(others) + 2 * is_mirrored):
                break
        remember(self._seen.versions, url, version)
        return facts

    async def _fetch(
        self, client: Client, url: str, version: int, offset: int, size: int
    ) -> tuple[bytes, Facts | None]:
        mirrored = self._seen.mirrored_hosts
        for _ in range(_TRIES_A_MIRROR if mirrored and _host(url) in mirrored else 1):
            data, facts = await client.fetch(url, offset, size)
            if facts is None or self._is_of(version, url, facts):
                break
        return data, facts

    def _is_of(self, version: int, url: str, facts: Facts) -> bool:
        """An answer to HEAD may have had only the time, or nothing, where this has an ETag."""
        for validator in (facts.validator, facts.modified, None):
            if self._version(url, facts._replace(validator=validator)) == version:
                return self._is_first_validator(version, facts) or validator == facts.validator
        return False

    def _is_first_validator(self, version: int, facts: Facts) -> bool:
        if version not in self._seen.validators:
            remember(self._seen.validators, version, facts.validator)
        return self._seen.validators[version] == facts.validator

    async def _compare_versions(
        self, client: Client, url: str, version: int, got: Facts
    ) -> _Comparison:
        """Decides on bytes that came with `got`, which is not how `version` was described."""
        now = await self._describe(client, url, version)
        if now is None or self._version(url, now) != version:
            return "changed"
        if got.validator is None or got.validator == got.modified == now.modified:
            return "same"  # It came without the ETag, and the file has not changed since.
        if self.protocol not in _WEB:
            return "changed"
        if _host(url) not in self._seen.mirrored_hosts:
            is_known = self._seen.validators.get(version) == got.validator
            others = {await client.describe(url) for _ in range(0 if is_known else _TRIES_A_MIRROR)}
            if not others - {now}:  # HEAD and GET have an ETag each.
                times = {got.modified, now.modified} - {None}
                agrees = got.size == now.size and len(times) < 2
                return "same" if agrees and self._is_first_validator(version, got) else "changed"
            self._seen.mirrored_hosts.add(_host(url))
            await self._describe(client, url, version)  # A redirect then leads to that mirror.
        return "mirror"

    def children(self, name: str) -> Listing:
        call = (self.secrets.reveal(name),)
        return self._request_all(lambda client, url: client.children(url), [call])[0]

    @once
    def secrets(self) -> Secrets:
        return Secrets()

    @once
    def _seen(self) -> _Answers:
        return _Answers()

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
                    attempt = functools.partial(request, connection.client, *call)
                    result = await with_retries(call[0], attempt, lambda: connection.successes)
                connection.successes += 1
                return result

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
            from fastloader.readers.storage import fsspec_client

            if self.protocol == "hf":
                with contextlib.suppress(ImportError):  # huggingface_hub does not need aiohttp.
                    from fastloader.readers.storage.hub_client import HubClient

                    return HubClient(self.config)
            if self.protocol not in (*_WEB, "s3", "s3a"):
                return fsspec_client.FsspecClient(self.config)
            from fastloader.readers.storage.http_client import HttpClient

            files = fsspec_client.asynchronous_file_system(self.protocol, self.config)
            if self.protocol in _WEB:
                return HttpClient(files, waits_out_fresh_files=self.staging is not None)
            from fastloader.readers.storage.s3_client import S3Client

            return S3Client(files)
        except ImportError as error:
            raise ImportError(
                f"Reading {url!r} needs fastloader's `remote` extra (fsspec, aiohttp and s3fs): "
                f"{error}"
            ) from error


def _host(url: str) -> str:
    return urlsplit(url).netloc
