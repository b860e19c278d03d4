"""What a pass can leave in a worker process, beyond changed objects."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from fastloader import system
from fastloader.compat import cpython
from fastloader.reuse import origin, settings
from fastloader.reuse.libraries import TRUSTED
from fastloader.reuse.origin import CodeOwner

# A thread that is about to end only needs a turn on a core, which a busy machine is slow to give.
_LONGEST_ENDING_S = 1.0


def _idle_threads() -> tuple[str, ...]:
    """How the names begin of those that known libraries keep, which may outlast a pass."""
    imported = [library for package, library in TRUSTED.items() if package in sys.modules]
    return tuple(prefix for library in imported for prefix in library.threads.split())


def _goes_on(thread: threading.Thread) -> bool:
    """Waits for one that is about to end, as those of a dropped executor are, and for no other."""
    deadline = time.monotonic() + _LONGEST_ENDING_S
    while thread in threading.enumerate():
        if not cpython.is_about_to_end(thread) or time.monotonic() > deadline:
            return thread in threading.enumerate()
        thread.join(0.002)  # It may yet take work from its queue.
    return False


def _exit_hook_count() -> int:
    """Without the one that dask registers for each of its pools, which only ends idle threads."""
    dask = origin.members_of(sys.modules.get("dask.threaded"))
    pools = bool(dask.get("default_pool")) + sum(map(len, [*dask.get("pools", {}).values()]))
    return cpython.exit_hook_count() - pools


def new_finalizer() -> str | None:
    """Putting objects back drops those that a pass made. torch's forked worker never does."""
    for kind in {*map(type, gc.get_objects())}:  # Everything older than the pass is frozen.
        if hasattr(kind, "__del__") and origin.of_class(kind) is not CodeOwner.TRUSTED:
            return f"a worker holds a {kind.__qualname__}, which has a __del__"
    return None


def _does_work(finalizer: Any) -> bool:
    """Ours and other known libraries' only free something, and say so by skipping the exit."""
    if (due := finalizer.peek()) is None:
        return False
    is_known = origin.of_module(getattr(due[1], "__module__", None)) is CodeOwner.TRUSTED
    return bool(finalizer.atexit) or not is_known


class Baseline:
    """The process as each pass is to find it."""

    def __init__(self) -> None:
        self._open_numbers = set(system.open_files())
        self._threads = set(threading.enumerate())
        self._exit_hooks = _exit_hook_count()
        self._finalizers = set(cpython.live_finalizers())
        self._is_first_pass = True
        self.settings = settings.inherited_by_fork()

    @contextlib.contextmanager
    def accepting(self) -> Iterator[None]:
        """For a library's import, whose threads, hooks and files a new worker would have too."""
        numbers, threads = system.open_files(self._open_numbers), threading.enumerate()
        exit_hooks, before = _exit_hook_count(), settings.of_libraries()
        finalizers = cpython.live_finalizers()
        try:
            yield
        finally:
            self._finalizers |= set(cpython.live_finalizers()).difference(finalizers)
            self._open_numbers |= system.open_files(self._open_numbers).keys() - numbers
            self._threads |= set(threading.enumerate()).difference(threads)
            self._exit_hooks += _exit_hook_count() - exit_hooks
            for name, value in settings.of_libraries().items():
                if before.get(name) == self.settings.get(name):
                    self.settings[name] = value

    def work_at_exit(self) -> str | None:
        """What would still happen if the worker exited now, as torch's does."""
        for thread in set(threading.enumerate()) - self._threads:
            harmless = ("fastloader", "multiprocessing.resource_sharer", *_idle_threads())
            is_harmless = any(name.startswith(harmless) for name in cpython.names_of(thread))
            if not is_harmless and _goes_on(thread):
                return f"a worker left the thread {thread.name!r} running"
        if _exit_hook_count() > self._exit_hooks:
            return "a worker registered an exit hook"
        if any(map(_does_work, set(cpython.live_finalizers()) - self._finalizers)):
            return "a worker left a finalizer that has yet to run"
        return None

    def file_left_open(self) -> str | None:
        """Ask once the objects are put back, since that closes what they had opened."""
        gc.collect()  # Cheap: everything older than the pass is frozen.
        left = system.open_files(self._open_numbers)
        for number, is_named in left.items():
            # Libraries open their event loops and connections once. More each pass would be a leak.
            if is_named or not self._is_first_pass:
                return f"a worker left {system.name_of(number)} open"
        self._open_numbers |= left.keys()
        self._is_first_pass = False
        return None
