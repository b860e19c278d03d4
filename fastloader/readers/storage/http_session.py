"""Follows redirects, and keeps credentials at the origin that was asked.

A session can hold a credential in many places: headers, auth, cookies, middlewares, trace hooks or
a subclass. aiohttp withholds only some. So no other origin is asked through the user's session at
all, but through a bare one that has only its connections and its route.
"""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

import aiohttp
import yarl

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
# Another origin gets only these of a request's options and headers.
_ROUTE = {"timeout", "proxy", "proxy_auth", "proxy_headers", "ssl", "ssl_context", "verify_ssl"}
_HARMLESS_OPTIONS = _ROUTE | {"read_bufsize", "max_line_size", "max_field_size"}
_HARMLESS_HEADERS = {"user-agent", "accept", "accept-encoding", "range"}


class _Request:
    """It can be awaited or entered, like aiohttp's."""

    def __init__(self, sending: Coroutine[Any, Any, aiohttp.ClientResponse]) -> None:
        self._sending = sending

    def __await__(self) -> Generator[Any, None, aiohttp.ClientResponse]:
        return self._sending.__await__()

    async def __aenter__(self) -> aiohttp.ClientResponse:
        self._response = await self._sending
        return self._response

    async def __aexit__(self, *exception: object) -> None:
        self._response.release()


class GuardedSession:
    """Offers what fsspec's HTTP file system needs of a session for reading."""

    def __init__(self, users: aiohttp.ClientSession) -> None:
        self._users = users
        self._connector = users.connector  # fsspec closes this if the loop has gone.
        self._bare: aiohttp.ClientSession | None = None

    @classmethod
    async def wrapping(
        cls, get_client: Callable[..., Awaitable[aiohttp.ClientSession]], **options: Any
    ) -> "GuardedSession":
        return cls(await get_client(**options))

    def get(self, url: Any, **options: Any) -> _Request:
        return _Request(self.request("GET", url, **options))

    def head(self, url: Any, **options: Any) -> _Request:
        return _Request(self.request("HEAD", url, **options))

    async def request(
        self,
        method: str,
        url: Any,
        target: yarl.URL | None = None,
        *,
        allow_redirects: bool = True,
        **options: Any,
    ) -> aiohttp.ClientResponse:
        """`target` is where `url` is known to lead."""
        first, address = yarl.URL(url), target
        for _ in range(_MAX_REDIRECTS):
            if address is not None:
                options.pop("params", None)
            response = await self._send(method, first, address or first, options)
            location = response.headers.get("Location") if response.status in _REDIRECTS else None
            if not (location and allow_redirects):
                return response
            response.release()
            # Quoting it again would spoil a signature.
            is_quoted = location.isascii() and " " not in location
            address = (address or first).join(yarl.URL(location, encoded=is_quoted))
        raise OSError(f"Cannot read {str(url)!r}: it redirects more than {_MAX_REDIRECTS} times.")

    async def _send(
        self, method: str, first: yarl.URL, address: yarl.URL, options: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        session = self._users
        if address is first or _is_same_origin(first, address):
            if first.user and not address.user:
                address = address.with_user(first.user).with_password(first.password)
        else:
            session, options = self._bare_session(), self._harmless(options)
            if address.host != first.host:  # A cookie is for a host, whatever the port or scheme.
                options["cookies"] = self._cookies_for(address)
        options = options | {"allow_redirects": False, "raise_for_status": False}
        return await session.request(method, address, **options)

    def _bare_session(self) -> aiohttp.ClientSession:
        if self._bare is None:
            users = self._users
            self._bare = aiohttp.ClientSession(
                connector=users.connector,
                connector_owner=False,
                timeout=users.timeout,
                trust_env=users.trust_env,
            )
        return self._bare

    def _harmless(self, options: dict[str, Any]) -> dict[str, Any]:
        headers = {**self._users.headers, **dict(options.get("headers") or {})}
        # aiohttp has no public name for a session's proxy.
        route = {n: getattr(self._users, f"_default_{n}", None) for n in ("proxy", "proxy_auth")}
        return {
            **route,
            **{name: value for name, value in options.items() if name in _HARMLESS_OPTIONS},
            "headers": {k: v for k, v in headers.items() if k.lower() in _HARMLESS_HEADERS},
        }

    def _cookies_for(self, address: yarl.URL) -> dict[str, Any]:
        """Picks those that name this host. One that names none is for the URL that was asked."""
        jar = self._users.cookie_jar
        unbound = {cookie.key for cookie in jar if not cookie["domain"]}
        return {name: c for name, c in jar.filter_cookies(address).items() if name not in unbound}

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for session in filter(None, (self._users, self._bare)):
                stack.push_async_callback(session.close)


def _is_same_origin(first: yarl.URL, now: yarl.URL) -> bool:
    """A move from HTTP to HTTPS counts as the same."""
    is_upgrade = (first.scheme, first.port, now.scheme, now.port) == ("http", 80, "https", 443)
    is_unchanged = (first.scheme, first.port) == (now.scheme, now.port)
    return first.host == now.host and (is_upgrade or is_unchanged)
