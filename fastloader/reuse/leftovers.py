"""What a pass can leave in a worker process, beyond changed objects."""

import gc
import multiprocessing.resource_sharer
import sys
import threading

from fastloader import system
from fastloader.compat import cpython
from fastloader.reuse import origin, settings
from fastloader.reuse.libraries import TRUSTED
from fastloader.reuse.origin import CodeOwner

_users_exit_hooks: list[object] = []


def note_users_exit_hooks() -> None:
    """In a worker whose atexit hooks run. Libraries add theirs as they are imported."""

    def note(module: str) -> None:
        if origin.of_module(module) is CodeOwner.USER:
            _users_exit_hooks.append(module)

    cpython.watch_exit_hooks(note)


def _exit_hooks() -> int:
    return len(_users_exit_hooks) + cpython.finalizers_due_at_exit()


def _runs_users_code(thread: threading.Thread) -> bool:
    """Also where that cannot be told."""
    target = cpython.target_of(thread)
    return origin.of_module(getattr(target, "__module__", None)) is CodeOwner.USER


class Baseline:
    """The process as a pass found it."""

    def __init__(self, open_numbers: set[int]) -> None:
        self._open_numbers = open_numbers
        self._settings = settings.inherited_by_fork()
        self._threads = set(threading.enumerate())
        self._exit_hooks = _exit_hooks()
        self._module_count = len(sys.modules)

    def restore(
        self, libraries: set[str], user_packages: set[str], tolerates_libraries: bool
    ) -> str | None:
        """Returns why the worker cannot be made as new, if so.

        The idle threads of the trusted `libraries` are let be, with their sockets.
        `tolerates_libraries` extends that to all libraries, for a worker that costs seconds to
        replace.
        """
        # It serves the descriptors of tensors that torch's own reducers sent, which have arrived.
        multiprocessing.resource_sharer.stop()
        gc.collect()  # Cheap: everything older than the pass is frozen.
        if changed := settings.restore(self._settings):
            return f"a worker changed {changed}"
        if len(sys.modules) > self._module_count:
            for name in list(sys.modules)[self._module_count :]:
                if _is_users_import(name, user_packages):
                    return f"a worker imported {name}"
        harmless = tuple(p for name in libraries for p in TRUSTED[name].threads.split())
        threads = threading.enumerate()
        has_sockets = tolerates_libraries or any(it.name.startswith(harmless) for it in threads)
        for thread in set(threads) - self._threads:
            if _runs_users_code(thread) or not (
                tolerates_libraries or thread.name.startswith(harmless)
            ):
                return f"a worker left the thread {thread.name!r} running"
        if _exit_hooks() > self._exit_hooks:
            return "a worker registered an exit hook"
        for number, is_named in system.open_files(self._open_numbers).items():
            if is_named or not has_sockets:
                return f"a worker left {system.name_of(number)} open"
        return None


def _is_users_import(name: str, user_packages: set[str]) -> bool:
    """Not an installed package that the dataset's code never names: a library imported that."""
    return (
        origin.of_module(name) is CodeOwner.USER
        and hasattr(sys.modules.get(name), "__file__")
        and (origin.is_local(name) or origin.package_of(name) in user_packages)
    )
