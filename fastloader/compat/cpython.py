"""The private names of CPython and its standard library.

Those that worker processes cannot do without are checked by `process_obstacle`. Each of the others
has a slower public stand-in, or leaves its caller in doubt.
"""

import contextlib
import io
import multiprocessing
import multiprocessing.context
import multiprocessing.spawn
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from fastloader.compat.checks import Unexpected, find, require, self_check

_MAIN_KEYS = ("init_main_from_name", "init_main_from_path")


def _process_parts() -> dict[str, Any]:
    """Looked up at each use, since a new process rebinds some of them."""
    return {
        "_children": find("multiprocessing.process", "_children"),
        "_exit_function": find("multiprocessing.util", "_exit_function"),
        "_finalizer_registry": find("multiprocessing.util", "_finalizer_registry"),
        "_run_exitfuncs": find("atexit", "_run_exitfuncs"),
        "_ncallbacks": find("atexit", "_ncallbacks"),
        "_shutdown": find("threading", "_shutdown"),
        "get_spawning_popen": find("multiprocessing.context", "get_spawning_popen"),
        "set_spawning_popen": find("multiprocessing.context", "set_spawning_popen"),
    }


@self_check("Python", "passes with worker processes are left to torch's iterator")
def process_obstacle() -> None:
    require(**(parts := _process_parts()))
    if not isinstance(parts["_children"], set):
        raise Unexpected("its children are no set")
    before = exit_hook_count()
    finalizer = find("multiprocessing.util", "Finalize")(None, int, exitpriority=0)
    try:
        if exit_hook_count() <= before:
            raise Unexpected("a finalizer is not in the registry")
    finally:
        finalizer.cancel()


def disown(process: BaseProcess) -> None:
    """Hide a worker from multiprocessing's exit hook, which would wait while the kernel unmaps its
    memory, and in a forked child would even end it. Workers follow their parent out by themselves.
    """
    find("multiprocessing.process", "_children").discard(process)


def end_process(runs_exit_hooks: bool) -> None:
    """Do what a process of multiprocessing's does when its target returns, in the same order."""
    finalize, join = find("multiprocessing.util", "_exit_function"), find("threading", "_shutdown")
    bootstrap = find("multiprocessing.process", "BaseProcess._bootstrap.__code__.co_names")
    if "_exit_function" in (bootstrap or ()):  # Later versions make it the last exit hook.
        finalize()
    join()
    if runs_exit_hooks:
        find("atexit", "_run_exitfuncs")()
    finalize()


def live_finalizers() -> list[Any]:
    """Each `weakref.finalize` that has yet to be called."""
    return list(vars(weakref.finalize)["_registry"])


def exit_hook_count() -> int:
    registry = find("multiprocessing.util", "_finalizer_registry")
    finalizers = sum(priority is not None for priority, _ in list(registry))
    return finalizers + int(find("atexit", "_ncallbacks")())


def adopt_exit_hooks() -> bool:
    """In a forked worker: whether it is to run its own `atexit` hooks, as newer versions do.

    If so, the parent's are dropped.
    """
    clear = find("multiprocessing.popen_fork", "atexit._clear")
    if clear:
        clear()
    return clear is not None


_starting_a_process = threading.Lock()


@contextlib.contextmanager
def withholding_main(process_name: str) -> Iterator[None]:
    """The spawned process is to start without importing the program's main module."""
    spawn: Any = multiprocessing.spawn

    def describe_without_main(name: str) -> dict[str, Any]:
        data = describe(name)
        return {key: data[key] for key in data if name != process_name or key not in _MAIN_KEYS}

    with _starting_a_process:
        describe, spawn.get_preparation_data = spawn.get_preparation_data, describe_without_main
        try:
            yield
        finally:
            spawn.get_preparation_data = describe


def describe_main() -> dict[str, Any]:
    """For `import_main`."""
    data = multiprocessing.spawn.get_preparation_data("")
    return {key: data[key] for key in _MAIN_KEYS if key in data}


def import_main(description: Any) -> None:
    """In a spawned worker. The module finds the process as it is before its target runs."""
    module: Any = multiprocessing.process
    process, parent = module._current_process, module._parent_process
    process._inheriting, process._config["daemon"], module._parent_process = True, False, None
    try:
        multiprocessing.spawn.prepare(description)
    finally:
        process._config["daemon"], module._parent_process = True, parent
        del process._inheriting


@contextlib.contextmanager
def as_if_starting(popen: object) -> Iterator[None]:
    """Locks, queues and shared values agree to be pickled only while a process is starting."""
    context: Any = multiprocessing.context
    previous = context.get_spawning_popen()
    context.set_spawning_popen(popen)
    try:
        yield
    finally:
        context.set_spawning_popen(previous)


@self_check("Python", "each worker is forked from the training thread")
def fork_helper_obstacle() -> None:
    require(_bootstrap=(bootstrap := find("multiprocessing.process", "BaseProcess._bootstrap")))
    if "parent_sentinel" not in bootstrap.__code__.co_varnames:
        raise Unexpected("_bootstrap takes no parent_sentinel")


def become(process: Any, parent_sentinel: int) -> int:
    """In a new fork: run an unstarted `Process` as its `start` would. Returns the exit code."""
    return int(process._bootstrap(parent_sentinel=parent_sentinel))


def names_of(thread: threading.Thread) -> list[str]:
    """Its own, and those of the modules of what it runs and of the executor that it works for."""
    first = next(iter(getattr(thread, "_args", ())), None)
    makers = getattr(thread, "_target", None), isinstance(first, weakref.ref) and first()
    return [thread.name, *(str(getattr(maker, "__module__", "")) for maker in makers)]


def is_about_to_end(thread: threading.Thread) -> bool:
    """Whether its function has returned, or it has no work and its executor has ended."""
    frames, stack = find("sys", "_current_frames"), {}
    frame = frames and frames().get(thread.ident)
    while frame:
        stack[frame.f_code.co_name], frame = frame, frame.f_back  # The outermost of a name stays.
    arguments = getattr(thread, "_args", None)  # `Thread.run` deletes it as it returns.
    if arguments is None:
        return bool(frames) and ("run" not in stack or stack["run"].f_globals is vars(threading))
    work = find("concurrent.futures.thread", "_worker")
    if work is None or getattr(thread, "_target", work) is not work:
        return False
    if (executor := arguments[0]()) is not None and not getattr(executor, "_shutdown", False):
        return False
    item = stack["_worker"].f_locals.get("work_item") if "_worker" in stack else None
    future = getattr(item, "future", None)
    return future is None or future.done()


@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


def stack_of(thread: threading.Thread) -> str:
    frames = find("sys", "_current_frames")
    frame = frames and frames().get(thread.ident)
    return "".join(traceback.format_stack(frame)).rstrip() if frame else ""


def raise_in(thread: threading.Thread, kind: type[BaseException]) -> None:
    """At the thread's next Python instruction, where the interpreter can."""
    import ctypes

    if deliver := find("ctypes", "pythonapi.PyThreadState_SetAsyncExc"):
        deliver(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(kind))


# signal.getsignal takes twenty times as long, to make an enum of the answer.
handler_of: Callable[[int], Any] = find("_signal", "getsignal") or signal.getsignal


def environment() -> dict[Any, Any]:
    # The undecoded table: copying os.environ itself takes a hundred times as long.
    return dict(getattr(os.environ, "_data", os.environ))


def virtual_subclasses() -> Iterator[tuple[type, type | None]]:
    """Each abstract class with each class that was registered with it, where that can be told."""
    dump, unvisited, seen = find("_abc", "_get_dump"), list[type]([object]), set()
    while dump and unvisited:
        if id(kind := unvisited.pop()) not in seen:
            seen.add(id(kind))
            unvisited += type.__subclasses__(kind)
            if "_abc_impl" in vars(kind):
                yield from ((kind, member()) for member in dump(kind)[0])


def is_shared_value(value: object) -> bool:
    """Tells whether multiprocessing's RawValue or RawArray made this ctypes object."""
    return hasattr(value, "_wrapper")


def source_of(decompressor: io.IOBase) -> Any:
    """The file that a BZ2File or LZMAFile reads. None if that cannot be told."""
    return getattr(decompressor, "_fp", None)
