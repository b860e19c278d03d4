"""Ranges over HTTP, on the aiohttp session that fsspec makes from the user's settings.

fsspec's own `cat_file` will not do: it tells neither which version of a file answered nor whether
the server honoured the range, so it could give bytes of a replaced file or of the wrong place.
"""

import asyncio
import contextlib
import errno
import html
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from fastloader.storage.requests import Facts, Listing, Transient, timeout_s

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+)")
_HEAD_REFUSED = (400, 401, 403, 405, 501)  # A signed URL is good for one method only.
_ABSENT = (404, 410)
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_PRIVATE = {"auth", "cookies", "params"}  # Options of a request that stay with the URL's origin.
_HARMLESS = ("user-agent", "accept")  # Headers that do not.
_LINK = re.compile(
    r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))"""
    r"""|(https?://[^\s"'<>]+)""",
    re.IGNORECASE,
)
_WASTE_WARNING_BYTES = 16 << 20


def validator_of(headers: Mapping[str, str]) -> str | None:
    return headers.get("etag", "").removeprefix("W/").strip('"') or headers.get("last-modified")


def check_status(url: str, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
    answer = f"the server answered {status} {reason or ''}".rstrip()
    if status in (408, 429) or (status >= 500 and status != 501):
        wait_s = _asked_wait_s(headers)
        error = Transient(answer + f", and asks to wait {wait_s:g} s" * bool(wait_s))
        error.wait_s = wait_s
        raise error
    if status not in (200, 206):
        kind = PermissionError if status in (401, 403) else OSError
        raise kind(f"Cannot read {url!r}: {answer}.")


@contextlib.contextmanager
def _network_errors(url: str) -> Iterator[None]:
    try:
        yield
    except asyncio.TimeoutError:
        raise
    except (aiohttp.ClientSSLError, aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
        raise OSError(f"Cannot read {url!r}: {type(error).__name__}: {error}") from error
    except (aiohttp.ClientError, ConnectionError) as error:
        raise Transient(f"{type(error).__name__}: {error}") from error


class HttpClient:
    def __init__(
        self,
        files: HTTPFileSystem,
        *,
        waits_out_fresh_files: bool = False,
        trusts_head: bool = False,
    ) -> None:
        """`files` is asynchronous, and becomes this client's.

        Some servers answer 404 to every HEAD, so that proves nothing unless `trusts_head`.
        """
        self._files = files
        self._waits_out_fresh_files = waits_out_fresh_files
        self._head_refusals = _HEAD_REFUSED if trusts_head else _HEAD_REFUSED + _ABSENT
        if "timeout" not in files.client_kwargs:
            timeout = aiohttp.ClientTimeout(sock_connect=timeout_s(), sock_read=timeout_s())
            files.kwargs.setdefault("timeout", timeout)
        self._options = dict(files.kwargs)
        self._follows_redirects = self._options.pop("allow_redirects", True)
        # What may hold a credential is kept out of the session, which would send it everywhere.
        files.client_kwargs = dict(files.client_kwargs)
        self._private = {name: files.client_kwargs.pop(name, None) for name in ("auth", "cookies")}
        self._private |= {name: self._options.pop(name) for name in _PRIVATE & self._options.keys()}
        self._headers = dict(self._options.pop("headers", None) or {})
        self._connecting = asyncio.Lock()
        self._session: Any = None

    async def _connect(self) -> None:
        async with self._connecting:
            if self._session is None:
                session = await self._files.set_session()
                self._headers = {**session.headers, **self._headers}
                session.headers.clear()
                self._session = session

    async def _request(self, method: str, url: str, span: str | None = None) -> Any:
        """Follows redirects itself: aiohttp drops only Authorization on leaving the origin."""
        if self._session is None:
            await self._connect()
        own = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
        first = address = yarl.URL(self._files.encode_url(url))
        headers, private = self._headers, self._private
        for _ in range(_MAX_REDIRECTS):
            response = await self._session.request(
                method,
                address,
                headers=headers | own,
                allow_redirects=False,
                **private,
                **self._options,
            )
            location = response.headers.get("Location") if response.status in _REDIRECTS else None
            if not (location and self._follows_redirects):
                return response
            response.release()
            # As it is: quoting it again would spoil a signature.
            address = address.join(
                yarl.URL(location, encoded=location.isascii() and " " not in location)
            )
            private = {name: value for name, value in private.items() if name != "params"}
            if not _is_same_origin(first, address):
                headers, private = {k: v for k, v in headers.items() if k.lower() in _HARMLESS}, {}
            elif first.user and not address.user:
                address = address.with_user(first.user).with_password(first.password)
        raise OSError(f"Cannot read {url!r}: it redirects more than {_MAX_REDIRECTS} times.")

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
                if response.status not in self._head_refusals and (
                    response.status != 200 or response.content_length is not None
                ):
                    return self._facts_of(url, response), _is_fresh(response.headers)
            async with await self._request("GET", url, "0-0") as response:
                facts = self._facts_of(url, response)
                if (response.content_length or 0) < 1 << 16:
                    await response.read()  # So that the connection can be used again.
                return facts, _is_fresh(response.headers)

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        data, facts = await self._fetch_start(url, offset, size)
        parts, done = [data], len(data)
        while facts is not None and done < size:  # A server may send less than it is asked for.
            data, later = await self._fetch_start(url, offset + done, size - done)
            facts = facts if later == facts else None
            parts.append(data)
            done += len(data)
        return b"".join(parts), facts

    async def _fetch_start(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        with _network_errors(url):
            async with await self._request("GET", url, f"{offset}-{offset + size - 1}") as response:
                facts = self._facts_of(url, response)
                if facts is None or facts.size < offset + size:
                    return b"", None
                span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
                first, end = (
                    (int(span[1]), int(span[2]) + 1) if span and span[1] else (0, facts.size)
                )
                if not first <= offset < end:
                    raise OSError(f"Cannot read {url!r}: the server sent the wrong range.")
                if (skipped := offset - first) > _WASTE_WARNING_BYTES:
                    warnings.warn(
                        f"{response.url.host} ignores range requests, so each read downloads its "
                        "file from the start. Use a server that honours them.",
                        stacklevel=1,
                    )
                try:
                    while skipped:
                        skipped -= len(await response.content.readexactly(min(skipped, 1 << 20)))
                    return await response.content.readexactly(min(size, end - offset)), facts
                except asyncio.IncompleteReadError as error:
                    raise Transient("the answer was cut short") from error

    async def children(self, url: str) -> Listing:
        folder = url.rstrip("/") + "/"
        with _network_errors(url):
            async with await self._request("GET", folder) as response:
                if response.status in _ABSENT:
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
                check_status(url, response.status, response.reason, response.headers)
                self._refuse_other_pages(folder, response)
                page = (await response.read()).decode(errors="replace")
        inside = unquote(urlsplit(str(response.url)).path).rpartition("/")[0]
        found: Listing = {}
        for link in _LINK.findall(page):
            target = urlsplit(urljoin(str(response.url), html.unescape("".join(link))))
            parent, _, name = target.path.rstrip("/").rpartition("/")
            is_here = target.hostname == response.url.host and unquote(parent) == inside
            if is_here and not target.query and unquote(name) not in ("", ".."):
                found[name] = "folder" if target.path.endswith("/") else found.get(name, "file")
        return found

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _refuse_other_pages(self, url: str, response: aiohttp.ClientResponse) -> None:
        """A redirect may lead to the same name elsewhere, or to the listing of the folder."""
        if response.status != 200 or response.content_type != "text/html":
            return
        asked = yarl.URL(self._files.encode_url(url)).path.rstrip("/").rpartition("/")[2]
        path = response.url.path.removesuffix("/index.html").rstrip("/")
        if path.rpartition("/")[2] != asked != "index.html":
            raise PermissionError(
                f"Cannot read {url!r}: the server redirects to the web page "
                f"{str(response.url.with_query(None))!r}. A login may have expired."
            )

    def _facts_of(self, url: str, response: aiohttp.ClientResponse) -> Facts | None:
        headers = response.headers
        self._refuse_other_pages(url, response)
        is_listing = response.content_type == "text/html" and response.url.path.endswith("/")
        if response.status in _ABSENT or (response.status == 200 and is_listing):
            return None
        if response.status != 416:
            check_status(url, response.status, response.reason, headers)
        if headers.get("Content-Encoding", "").strip().lower() not in ("", "identity"):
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


def _is_same_origin(first: yarl.URL, now: yarl.URL) -> bool:
    """A move from HTTP to HTTPS counts as the same."""
    is_upgrade = (first.scheme, first.port, now.scheme, now.port) == ("http", 80, "https", 443)
    return first.host == now.host and (
        is_upgrade or (first.scheme, first.port) == (now.scheme, now.port)
    )


def _date(headers: Mapping[str, str], name: str) -> float | None:
    try:
        return parsedate_to_datetime(headers[name]).timestamp()
    except (KeyError, ValueError):
        return None


def _is_fresh(headers: Mapping[str, str]) -> bool:
    return _date(headers, "date") == _date(headers, "last-modified") is not None


def _asked_wait_s(headers: Mapping[str, str]) -> float:
    if (text := headers.get("retry-after", "").strip()).isdecimal():
        return float(text)
    until = _date(headers, "retry-after")
    return max(0.0, until - (_date(headers, "date") or time.time())) if until else 0.0
