"""Pickles that hold descriptors, for a process that is already running.

multiprocessing sends descriptors along only with a process that it is starting. Here they are
collected while pickling, travel apart, and are looked up by their places while unpickling.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from fastloader.compat import cpython

_arrived = threading.local()


class Arrived:
    """Unpickles as one of the things that came with the pickle."""

    def __init__(self, kind: str, place: int) -> None:
        self.arguments = kind, place

    def __reduce__(self) -> tuple[Any, ...]:
        return look_up_arrived, self.arguments


def look_up_arrived(kind: str, place: int) -> Any:
    return getattr(_arrived, kind)[place]


@contextlib.contextmanager
def arriving(**kinds: Sequence[Any]) -> Iterator[None]:
    """For unpickling. The descriptors are the kind "descriptors"."""
    vars(_arrived).update(kinds)
    try:
        yield
    finally:
        vars(_arrived).clear()


class _Descriptor:
    def __init__(self, number: int) -> None:
        self._number = number

    def detach(self) -> int:
        return self._number


class _Starting:
    """Stands in for the Popen of a starting process."""

    DupFd = _Descriptor

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def duplicate_for_child(self, number: int) -> Arrived:
        self._descriptors.append(number)
        return Arrived("descriptors", len(self._descriptors) - 1)


def collecting(descriptors: list[int]) -> contextlib.AbstractContextManager[None]:
    """For pickling. The list gets the descriptors that must travel too."""
    return cpython.as_if_starting(_Starting(descriptors))
