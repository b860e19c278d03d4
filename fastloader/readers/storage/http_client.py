"""Fetches ranges over HTTP, on the session that fsspec makes from the user's settings.

fsspec's own `cat_file` will not do: it tells neither which version of a file answered nor whether
the server honoured the range, so it could give bytes of a replaced file or of the wrong place.
"""

import asyncio
import contextlib
import html
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from fastloader.readers.storage.http_session import GuardedSession
from fastloader.readers.storage.requests import Facts, Listing, Transient, remember, timeout_s
from fastloader.readers.storage.stores import not_found

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)")
_ABSENT = (404, 410)
# S3 gives some of these with status 400.
_PASSING_CODES = re.compile("RequestTimeout|PriorRequestNotComplete|SlowDown|Throttl")
_ERROR_CODE = re.compile(rb"<Code>(\w+)</Code>")
# It finds the limits that are used up, in both forms of the draft standard.
_RATE_LIMIT = re.compile(r"\b(?:r|remaining)\s*=\s*0\s*[;,]\s*(?:t|reset)\s*=\s*(\d{1,12})")
_LINK = re.compile(
    r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))"""
    r"""|(https?://[^\s"'<>]+)""",
    re.IGNORECASE,
)
_WASTE_WARNING_BYTES = 16 << 20


def facts_in(headers: Mapping[str, str], size: int) -> Facts:
    etag = headers.get("etag", "").removeprefix("W/").strip('"')
    return Facts(size, etag or headers.get("last-modified"), headers.get("last-modified"))


def is_proxied(url: str) -> bool:
    parts = urlsplit(url)
    return bool({parts.scheme, "all"} & getproxies().keys()) and not proxy_bypass(parts.netloc)


def check_status(url: str, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
    answer = f"the server answered {status} {reason or ''}".rstrip()
    is_passing = status == 400 and _PASSING_CODES.match(reason or "")
    if is_passing or status in (408, 429) or (status >= 500 and status != 501):
        wait_s = _asked_wait_s(headers) or (_quota_wait_s(headers) if status == 429 else 0.0)
        error = Transient(f"{answer}, and asks to wait {wait_s:g} s" if wait_s else answer)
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

        Servers answer HEAD with all kinds of error, so that proves nothing unless `trusts_head`.
        """
        self._files = files
        self._waits_out_fresh_files, self._trusts_head = waits_out_fresh_files, trusts_head
        if "timeout" not in files.client_kwargs:
            timeout = aiohttp.ClientTimeout(sock_connect=timeout_s(), sock_read=timeout_s())
            files.kwargs.setdefault("timeout", timeout)
        self._options = dict(files.kwargs)
        headers = dict(self._options.pop("headers", None) or {})
        self._headers = headers | {"Accept-Encoding": "identity"}
        self._connecting = asyncio.Lock()
        self._session: GuardedSession | None = None
        # These tell where each URL last redirected to, and its size when last described.
        self._targets: dict[str, yarl.URL | None] = {}
        self._sizes: dict[str, int] = {}
        self._finding: dict[str, asyncio.Event] = {}
        self._redirects: bool | None = None  # It tells if any URL has, after the first answer.

    async def _request(
        self, method: str, url: str, span: str | None = None, target: yarl.URL | None = None
    ) -> aiohttp.ClientResponse:
        if self._session is None:
            async with self._connecting:
                self._session = self._session or GuardedSession(await self._files.set_session())
        headers = self._headers | ({"Range": f"bytes={span}"} if span else {})
        address = self._files.encode_url(url)
        response = await self._session.request(
            method, address, target, headers=headers, **self._options
        )
        if target is None and response.status in (200, 206):
            is_here = _place(response.url) == _place(address)
            self._redirects = self._redirects or not is_here
            remember(self._targets, url, None if is_here else response.url)
        if response.status == 400:
            async with response:
                code = _ERROR_CODE.search(await response.content.read(1024))
            check_status(url, 400, code[1].decode() if code else response.reason, response.headers)
        return response

    async def _get_range(self, url: str, span: str) -> aiohttp.ClientResponse:
        """Goes where `url` led last time, until that is refused: a redirect may have a quota."""
        for _ in range(2):
            if url not in self._targets and (finding := self._finding.get(url)):
                await finding.wait()
            if (target := self._targets.get(url)) is None:
                break
            try:
                response = await self._request("GET", url, span, target)
                is_page = response.status == 200 and response.content_type == "text/html"
                if response.status in (200, 206) and not is_page:
                    return response
                response.release()
            except asyncio.TimeoutError:  # The caller counts these.
                self._targets.pop(url, None)
                raise
            except (OSError, Transient, aiohttp.ClientError):
                pass
            if self._targets.get(url) is target:
                del self._targets[url]
        if url in self._targets or url in self._finding or self._redirects is False:
            return await self._request("GET", url, span)
        # This one finds the way, and the other ranges of the file wait for it.
        finding = self._finding[url] = asyncio.Event()
        try:
            return await self._request("GET", url, span)
        finally:
            self._finding.pop(url).set()

    async def describe(self, url: str) -> Facts | None:
        facts, is_fresh = await self._describe(url)
        has_only_time = facts and facts.validator and facts.validator == facts.modified
        if is_fresh and (self._waits_out_fresh_files or has_only_time):
            # Modification times, and the ETags of some servers, count whole seconds. Another write
            # in this one would not show.
            await asyncio.sleep(1)
            facts, is_fresh = await self._describe(url)
        if facts:
            remember(self._sizes, url, facts.size)
        return facts

    async def _describe(self, url: str) -> tuple[Facts | None, bool]:
        """It always asks `url` itself, which may lead to another file by now."""
        facts: Facts | None = None
        try:
            with _network_errors(url):
                async with await self._request("HEAD", url) as response:
                    facts = self._facts_of(url, response)
            is_told = bool(facts.size and facts.validator) if facts else response.ok
            if is_told or self._trusts_head:
                return facts, _is_fresh(response.headers)
        except (asyncio.TimeoutError, TimeoutError):
            raise
        except (OSError, Transient) as error:
            if self._trusts_head or (isinstance(error, Transient) and error.wait_s):
                raise
        size = facts.size if facts and facts.size else None
        with _network_errors(url):
            response = await self._request("GET", url, "0-0")
            if response.status == 206 and size is None and _size_in(response) is None:
                response.release()
                response = await self._request("GET", url)
            async with response:
                if not (response.status == 416 and facts):  # It is as empty as HEAD has said.
                    facts = self._facts_of(url, response, size)
                if response.status == 206 or (response.content_length or 1 << 16) < 1 << 16:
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
            known_size = self._sizes.get(url)
            async with await self._get_range(url, f"{offset}-{offset + size - 1}") as response:
                if known_size is None and response.ok and _size_in(response) is None:
                    response.release()  # All the connections may be waiting here.
                    if await self.describe(url) is None:
                        return b"", None
                    raise Transient("the server does not tell its size")
                facts = self._facts_of(url, response, known_size)
                if facts is None or facts.size < offset + size:
                    return b"", None
                span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
                first, end = 0, facts.size
                if span and span[1]:
                    first, end = int(span[1]), int(span[2]) + 1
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
                    raise not_found(url)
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

    def _facts_of(
        self, url: str, response: aiohttp.ClientResponse, known_size: int | None = None
    ) -> Facts | None:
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
        if (size := _size_in(response)) is None and (size := known_size) is None:
            raise OSError(f"Cannot read {url!r}: the server does not tell its size.")
        return facts_in(headers, size)


def private_client(trusts_head: bool = False, **options: Any) -> HttpClient:
    """Makes one for quoted URLs. Calling fsspec's class would add the user's headers."""
    files = object.__new__(HTTPFileSystem)
    files.__init__(asynchronous=True, encoded=True, **options)
    return HttpClient(files, trusts_head=trusts_head)


def _place(address: yarl.URL) -> yarl.URL:
    return address.with_user(None).with_fragment(None)


def _size_in(response: aiohttp.ClientResponse) -> int | None:
    # The header decides, as some servers (rclone's S3) send a range with status 200.
    if span := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
        return int(span[3]) if span[3] else None
    return {200: response.content_length, 416: 0}.get(response.status)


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


def _quota_wait_s(headers: Mapping[str, str]) -> float:
    times = _RATE_LIMIT.findall(headers.get("ratelimit", ""))
    times += [headers.get(name, "") for name in ("ratelimit-reset", "x-ratelimit-reset")]
    wait_s = max((float(text) for text in times if text.isdecimal()), default=0.0)
    if wait_s > 1e9:  # Some servers give the moment instead.
        wait_s = max(0.0, wait_s - (_date(headers, "date") or time.time()))
    return wait_s
