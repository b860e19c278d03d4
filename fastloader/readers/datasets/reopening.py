"""Reads again when a file turns out to have changed."""

from collections.abc import Callable
from typing import TypeVar

from fastloader import _core

Result = TypeVar("Result")

_ATTEMPTS = 4


def reopening_on_change(read: Callable[[], Result], reopen: Callable[[], None]) -> Result:
    attempts_left = _ATTEMPTS
    while True:
        try:
            return read()
        except _core.FileChanged as change:
            attempts_left -= 1
            if not attempts_left:
                raise OSError(f"{change} It keeps changing.") from None
            try:
                reopen()
            except (OSError, KeyError, ValueError) as error:
                kind = (
                    type(error) if type(error) in (FileNotFoundError, PermissionError) else OSError
                )
                raise kind(f"{change} Opening it again failed: {error}") from error
