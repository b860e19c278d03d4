"""Ranges over HTTP, on the aiohttp session that fsspec makes from the user's settings.

fsspec's own `cat_file` will not do: it tells neither which version of a file answered nor whether
the server honoured the range, so it could give bytes of a replaced file or of the wrong place.
"""

import asyncio
import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from fastloader.storage.requests import Facts, Transient, timeout_s

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+)")
_HEAD_REFUSED = (400, 401, 403, 405, 501)  # A signed URL is good for one method only.
_WASTE_WARNING_BYTES = 16 << 20


def validator_of(headers: Mapping[str, str]) -> str | None:
    return headers.get("etag", "").removeprefix("W/").strip('"') or headers.get("last-modified")


def check_status(url: str, status: int, reason: str | None) -> None:
    answer = f"the server answered {status} {reason or ''}".rstrip()
    if status in (408, 429) or (status >= 500 and status != 501):
        raise Transient(answer)
    if status not in (200, 206):
        kind = PermissionError if status in (401, 403) else OSError
        raise kind(f"Cannot read {url!r}: {answer}.")


@contextlib.contextmanager
def _network_errors(url: str) -> Iterator[None]:
    try:
        yield
    except asyncio.TimeoutError:
        raise
    except (aiohttp.ClientSSLError, aiohttp.InvalidURL, aiohttp.TooManyRedirects) as error:
        raise OSError(f"Cannot read {url!r}: {type(error).__name__}: {error}") from error
    except (aiohttp.ClientError, ConnectionError) as error:
        raise Transient(f"{type(error).__name__}: {error}") from error


class HttpClient:
    def __init__(self, files: HTTPFileSystem, *, waits_out_fresh_files: bool = False) -> None:
        """`files` is asynchronous, and becomes this client's."""
        self._files = files
        self._waits_out_fresh_files = waits_out_fresh_files
        if "timeout" not in files.client_kwargs:
            timeout = aiohttp.ClientTimeout(sock_connect=timeout_s(), sock_read=timeout_s())
            files.kwargs.setdefault("timeout", timeout)
        self._options = dict(files.kwargs)
        self._headers = {**self._options.pop("headers", {}), "Accept-Encoding": "identity"}
        self._connecting = asyncio.Lock()
        self._session: Any = None

    async def _connect(self) -> None:
        async with self._connecting:
            self._session = await self._files.set_session()

    async def _request(self, method: str, url: str, span: str | None = None) -> Any:
        if self._session is None:
            await self._connect()
        headers = self._headers if span is None else {**self._headers, "Range": f"bytes={span}"}
        address = self._files.encode_url(url)
        return await self._session.request(method, address, headers=headers, **self._options)

    async def describe(self, url: str) -> Facts | None:
        facts, is_fresh = await self._describe(url)
        if is_fresh and self._waits_out_fresh_files:
            # Modification times, and the ETags of some servers, count whole seconds. Another write
            # in this one would not show.
            await asyncio.sleep(1)
            facts, is_fresh = await self._describe(url)
        return facts

    async def _describe(self, url: str) -> tuple[Facts | None, bool]:
        with _network_errors(url):
            async with await self._request("HEAD", url) as response:
                if response.status not in _HEAD_REFUSED and (
                    response.status != 200 or response.content_length is not None
                ):
                    return _facts_of(url, response), _is_fresh(response.headers)
            async with await self._request("GET", url, "0-0") as response:
                return _facts_of(url, response), _is_fresh(response.headers)

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        with _network_errors(url):
            async with await self._request("GET", url, f"{offset}-{offset + size - 1}") as response:
                facts = _facts_of(url, response)
                if facts is None or facts.size < offset + size:
                    return b"", None
                skipped = offset - _first_byte(response)
                if skipped < 0:
                    raise OSError(f"Cannot read {url!r}: the server sent the wrong range.")
                if skipped > _WASTE_WARNING_BYTES:
                    warnings.warn(
                        f"{urlsplit(url).netloc} ignores range requests, so each read "
                        "downloads its file from the start. Use a server that honours them.",
                        stacklevel=1,
                    )
                try:
                    while skipped:
                        skipped -= len(await response.content.readexactly(min(skipped, 1 << 20)))
                    return await response.content.readexactly(size), facts
                except asyncio.IncompleteReadError as error:
                    raise Transient("the answer was cut short") from error

    async def children(self, url: str) -> list[str]:
        with _network_errors(url):
            await self._connect()
            links = await self._files._ls(url + "/", detail=False)
        names = (link.rstrip("/").removeprefix(url + "/") for link in links)
        return [name for name in names if re.fullmatch(r"[^/?#]+", name) and unquote(name) != ".."]

    async def glob(self, pattern: str) -> list[str]:
        if not re.search(r"[*\[]", urlsplit(pattern).path):
            return [pattern]  # Its question mark starts a query.
        with _network_errors(pattern):
            await self._connect()
            return [link.rstrip("/") for link in await self._files._glob(pattern)]

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


def _facts_of(url: str, response: aiohttp.ClientResponse) -> Facts | None:
    headers = response.headers
    is_listing = response.content_type == "text/html" and response.url.path.endswith("/")
    if response.status in (404, 410) or (response.status == 200 and is_listing):
        return None
    if response.status != 416:
        check_status(url, response.status, response.reason)
    if headers.get("Content-Encoding", "identity") != "identity":
        raise OSError(
            f"Cannot read {url!r}: the server sends it with Content-Encoding "
            f"{headers['Content-Encoding']}, which has no byte ranges."
        )
    # The header decides, as some servers (rclone's S3) send a range with status 200.
    span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    size = int(span[3]) if span else {200: response.content_length, 416: 0}.get(response.status)
    if size is None:
        raise OSError(f"Cannot read {url!r}: the server does not tell its size.")
    return Facts(size, validator_of(headers))


def _first_byte(response: aiohttp.ClientResponse) -> int:
    span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return int(span[1] or 0) if span else 0


def _is_fresh(headers: Mapping[str, str]) -> bool:
    try:
        now, modified = (parsedate_to_datetime(headers[key]) for key in ("Date", "Last-Modified"))
    except (KeyError, ValueError):
        return False
    return now == modified
