"""Holds what the clients of all protocols share: their interface, timeouts and retries."""

import asyncio
import math
import os
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

from fastloader import system
from fastloader.readers.storage.stores import Kind

Result = TypeVar("Result")
Listing = dict[str, Kind | None]
Config = dict[str, Any]

_MAX_FAILURES = 12  # With the pauses below, that lasts about ten seconds.
_MAX_TIMEOUTS = 3
_MAX_ASKED_WAIT_S = 900  # It bounds one request. A quota often lasts five minutes.
_MAX_REMEMBERED = 1 << 14
_jitter = random.SystemRandom()  # The global generator is the user's.


class Facts(NamedTuple):
    size: int
    validator: str | None  # It changes with the contents, if the server offers one.
    modified: str | None = None  # This time is the validator if there is no ETag.


UNTOLD = Facts(-1, None)  # An answer may say nothing about its file.


class Transient(Exception):
    """The next attempt may not meet this failure."""

    wait_s = 0.0


class Client(Protocol):
    """Makes one attempt at each operation, on the I/O thread only."""

    async def describe(self, url: str) -> Facts | None:
        """Gives None if there is no such file."""

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        """Gives the bytes and the facts of their file, or None if that is gone or too short."""

    async def children(self, url: str) -> Listing:
        """Lists all of them, or raises an error."""

    async def close(self) -> None: ...


def timeout_s() -> float:
    text = os.environ.get("FASTLOADER_REMOTE_TIMEOUT", "10")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"FASTLOADER_REMOTE_TIMEOUT must be a number of seconds, not {text!r}.")
    return seconds


def max_in_flight() -> int:
    most = 100  # An aiohttp session has so many connections.
    return max(2, min(most, system.descriptor_limit() // 8))


def remember(table: dict[Any, Result], key: Any, value: Result) -> None:
    """Stores what can be asked again, in a table that must not grow with the files."""
    if len(table) >= _MAX_REMEMBERED and key not in table:
        table.clear()
    table[key] = value


async def with_retries(
    url: str, attempt: Callable[[], Awaitable[Result]], successes: Callable[[], int]
) -> Result:
    """`successes` counts the other requests that got through."""
    failures = timeouts = 0
    asked_wait_s, successes_seen = 0.0, successes()
    while True:
        try:
            return await attempt()
        except (asyncio.TimeoutError, TimeoutError):
            timeouts += 1
            if timeouts == _MAX_TIMEOUTS:
                raise TimeoutError(
                    f"Cannot read {url!r}: it timed out {timeouts} times, after {timeout_s():g} s "
                    "each. FASTLOADER_REMOTE_TIMEOUT sets how long to wait."
                ) from None
        except Transient as error:
            # Under a quota, each request waits for its turn.
            is_queued = error.wait_s > 0 and successes() > successes_seen
            failures, successes_seen = 1 if is_queued else failures + 1, successes()
            asked_wait_s += error.wait_s
            if failures == _MAX_FAILURES or asked_wait_s > _MAX_ASKED_WAIT_S:
                message = f"Cannot read {url!r}: {error} (tried {failures} times)."
                raise ConnectionError(message) from error.__cause__
            pause_s = min(2.0, 0.01 * 2**failures) * _jitter.uniform(0.5, 1.0)
            await asyncio.sleep(error.wait_s + pause_s)


async def all_or_first_error(work: Iterable[Awaitable[Result]]) -> list[Result]:
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        raise
