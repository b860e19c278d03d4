"""Gives each worker an open file or connection of its own."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from fastloader import system
from fastloader.contract.pickles import storable

T = TypeVar("T")


class _Opened(threading.local):
    def __init__(self) -> None:
        self.handles: weakref.WeakKeyDictionary[LazyHandle[Any], Any] = weakref.WeakKeyDictionary()


_opened = _Opened()
_inherited: list[Any] = []


# LMDB refuses to open a database twice in one process, so threads share one, which it allows.
_process_wide: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_opening = threading.RLock()


def _is_lmdb(handle: object) -> bool:
    return type(handle) is getattr(sys.modules.get("lmdb"), "Environment", None)


def _forget_after_fork() -> None:
    global _opening
    # They are kept, since closing a parent's handle could flush its buffers or free its locks.
    # LMDB's knows when it has been forked, and must go before the database can be opened again.
    _inherited.extend(handle for handle in _opened.handles.values() if not _is_lmdb(handle))
    _opened.handles.clear()
    _process_wide.clear()
    _opening = threading.RLock()


system.after_fork(_forget_after_fork)


@storable
class LazyHandle(Generic[T]):
    """Calls `opener(*args, **kwargs)` on first use in each process and thread.

    It forwards attributes, `[]`, `len()`, `in` and iteration to what the opener returned, and
    pickles as its arguments. A worker closes what it opened when its pass ends.
    """

    __slots__ = ("__weakref__", "_args", "_kwargs", "_opener")

    def __init__(self, opener: Callable[..., T], /, *args: Any, **kwargs: Any) -> None:
        if not callable(opener):
            raise TypeError(
                f"LazyHandle needs a function that opens the file, not {opener!r}. "
                "Write LazyHandle(h5py.File, path), not LazyHandle(h5py.File(path))."
            )
        self._opener, self._args, self._kwargs = opener, args, kwargs

    def get(self) -> T:
        """Gives the calling worker's own open object."""
        try:
            return _opened.handles[self]
        except KeyError:
            pass
        with _opening if "lmdb" in sys.modules else contextlib.nullcontext():
            handle = _process_wide.get(self, lambda: None)()
            if handle is None:
                handle = self._opener(*self._args, **self._kwargs)
            if _is_lmdb(handle):
                _process_wide[self] = weakref.ref(handle)
        _opened.handles[self] = handle
        return handle

    def close(self) -> None:
        """Closes the calling worker's object, if it has one. The next use opens it again."""
        handle = _opened.handles.pop(self, None)
        close = getattr(handle, "close", None)
        if callable(close) and not _is_lmdb(handle):  # That closes when its last thread drops it.
            close()

    def __getattr__(self, name: str) -> Any:
        # Copying, pickling and notebooks probe for private names; that must not open anything.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.get()[key]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self.get())  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.get())  # type: ignore[call-overload]

    def __contains__(self, key: Any) -> bool:
        return key in self.get()  # type: ignore[operator]

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._opener, self._args, self._kwargs)

    def __repr__(self) -> str:
        arguments = [getattr(self._opener, "__qualname__", repr(self._opener))]
        arguments += map(repr, self._args)
        arguments += [f"{name}={value!r}" for name, value in self._kwargs.items()]
        return f"LazyHandle({', '.join(arguments)})"

    def _reuse_state(self) -> tuple[object, list[object]]:
        return None, [self._opener, self._args, self._kwargs]


def _rebuild(kind: Any, opener: Any, args: Any, kwargs: Any) -> Any:
    handle = object.__new__(kind)
    LazyHandle.__init__(handle, opener, *args, **kwargs)
    return handle


def close_all() -> None:
    for handle in reversed(list(_opened.handles)):
        handle.close()
