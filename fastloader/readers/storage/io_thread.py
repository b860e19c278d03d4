"""Runs the thread on which a process makes all its requests.

It is not fsspec's, because it has to end: when it has been idle for a while, when a worker's pass
is over, and at exit. The next request starts another.
"""

import asyncio
import atexit
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastloader import system

_IDLE_S = 10.0
_BLOCKING_THREADS = 32

Result = TypeVar("Result")


class IoThread:
    def __init__(self) -> None:
        self.clients: dict[object, Any] = {}
        self.callers = 0  # The module's lock guards it.
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS, "fastloader-io"))
        self._calls_seen = self.calls = 0
        self._thread = threading.Thread(target=self._serve, name="fastloader-io", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self.loop.call_later(_IDLE_S, self._stop_if_idle)
        self.loop.run_forever()
        self.loop.run_until_complete(self._close())
        self.loop.close()

    def _stop_if_idle(self) -> None:
        if self.calls == self._calls_seen and _retire(self):
            self.loop.stop()
        else:
            self._calls_seen = self.calls
            self.loop.call_later(_IDLE_S, self._stop_if_idle)

    async def _close(self) -> None:
        abandoned = asyncio.all_tasks() - {asyncio.current_task()}
        for task in abandoned:
            task.cancel()
        await asyncio.gather(*abandoned, return_exceptions=True)
        closing = (client.close() for client in self.clients.values())
        await asyncio.gather(*closing, return_exceptions=True)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout=5)


_lock = threading.Lock()
_current: IoThread | None = None
# Collecting a parent's loop would take its sockets out of the epoll set that both share.
_inherited: list[IoThread] = []


def run(work: Callable[[IoThread], Awaitable[Result]]) -> Result:
    """Runs `work` on the thread and waits for it. Ctrl-C cancels it."""
    global _current
    with _lock:
        thread = _current = _current or IoThread()
        thread.callers += 1
        thread.calls += 1

    async def start() -> Result:
        return await work(thread)

    future = asyncio.run_coroutine_threadsafe(start(), thread.loop)
    try:
        return future.result()
    finally:
        future.cancel()
        with _lock:
            thread.callers -= 1


def _retire(thread: IoThread) -> bool:
    global _current
    with _lock:
        if thread.callers or _current is not thread:
            return False
        _current = None
        return True


@atexit.register
def stop() -> None:
    """Ends the thread and closes its connections, unless somebody is waiting for it."""
    thread = _current
    if thread is not None and _retire(thread):
        thread.stop()


def _forget_parent() -> None:
    global _current, _lock
    if _current is not None:
        _inherited.append(_current)
    _current, _lock = None, threading.Lock()


system.after_fork(_forget_parent)
