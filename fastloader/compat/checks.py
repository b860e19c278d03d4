"""How a use of another library's insides gives way."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

from fastloader.compat.frames import users_stack_level

_warned: set[str] = set()


class Unexpected(Exception):
    """A self-check's finding."""


def find(module: str, path: str) -> Any:
    """None if this version has no such thing."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def require(**found: object) -> None:
    for name, value in found.items():
        if value is None:
            raise Unexpected(f"it has no {name}")


def give_way(library: str, cause: object, consequence: str) -> str:
    """Warns, once for each consequence. Returns the reason in the words for `stats()`."""
    finding = cause if isinstance(cause, str | Unexpected) else repr(cause)
    reason = f"this version of {library} is not as fastloader expects ({finding})"
    if consequence not in _warned:
        _warned.add(consequence)
        text = f"{reason[0].upper()}{reason[1:]}, so {consequence}."
        warnings.warn(text, stacklevel=users_stack_level())
    return reason


def self_check(
    library: str, consequence: str
) -> Callable[[Callable[..., None]], Callable[..., str]]:
    """Turns a check that raises into one that runs once, and returns what is wrong or nothing."""

    def decorate(check: Callable[..., None]) -> Callable[..., str]:
        @functools.cache
        def obstacle(*arguments: Any) -> str:
            try:
                check(*arguments)
            except Exception as error:
                return give_way(library, error, consequence)
            return ""

        return obstacle

    return decorate
