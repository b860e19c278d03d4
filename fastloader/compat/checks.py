"""How a use of another library's insides gives way, and how a patch to a library is noticed."""

import functools
import importlib
import itertools
import sys
import warnings
from collections.abc import Callable
from types import FunctionType, ModuleType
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


def _home(function: object) -> str:
    """Not its __module__, which a wrapper copies from the function that it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def librarys_own(method: Any) -> Any:
    """Returns the method itself, or the one in whose place a shortcut has put it."""
    is_ours = _home(method).startswith("fastloader.shortcuts.")
    return getattr(method, "__wrapped__", method) if is_ours else method


def patched_method(kind: type | ModuleType, *names: str) -> str | None:
    """Names the first of these that the class or module has, but not as its package wrote it."""
    is_class = isinstance(kind, type)
    package = (kind.__module__ if is_class else kind.__name__).partition(".")[0]
    for name in names:
        if (method := getattr(kind, name, None)) is None:
            continue
        method = librarys_own(method)
        if _home(method).partition(".")[0] != package or not (is_class or method.__name__ == name):
            return f"{kind.__name__}.{name} has been replaced"
    return None


def foreign_part(module: str, *names: str) -> str | None:
    """Names the first of these functions, classes or their methods that another package wrote."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    parts = {name: members[name] for name in names if name in members}
    for name, kind in list(parts.items()):
        if isinstance(kind, type):
            for key, method in vars(kind).items():
                if type(method) is FunctionType and method.__globals__ is not members:
                    parts[f"{name}.{key}"] = method
    for name, part in parts.items():
        while _home(part).startswith("fastloader."):
            part = getattr(part, "__wrapped__", None)
        home = _home(part) or getattr(part, "__module__", None) or type(part).__module__
        if home.partition(".")[0] != module.partition(".")[0]:
            return f"{home} has replaced {module.partition('.')[0]}'s {name}"
    return None


class PatchWatch:
    """Tells, quickly enough for each sample, whether some attributes have been assigned to."""

    def __init__(self) -> None:
        self._watched: tuple[list[object], list[str], list[object]] = [], [], []

    def add(self, owner: object, *names: str) -> None:
        owners, known, values = self._watched
        now = [getattr(owner, name, None) for name in names]
        self._watched = [*owners, *[owner] * len(names)], [*known, *names], values + now

    def patched(self, kind: type | ModuleType, *names: str) -> str | None:
        """`patched_method`, for attributes that are watched from now on."""
        self.add(kind, *names)
        return patched_method(kind, *names)

    def has_changed(self) -> bool:
        owners, names, values = self._watched
        return list(map(getattr, owners, names, itertools.repeat(None))) != values
