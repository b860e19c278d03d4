"""Classes and functions that a dataset reaches through a pickle, and so names nowhere in its code.

A worker notes what it unpickles. Whatever of the user's that was, its snapshot covers from then on.
That comes too late for a class that a later pass is the first to meet. So once workers are known to
unpickle, the parent also compares the attributes of all the user's classes.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from fastloader._core import Tape
from fastloader.reuse import origin
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import Scope, Snapshot, Spot
from fastloader.reuse.walk import take_snapshot

Name = tuple[str, str]  # A module's, and a qualified name in it or nothing.

_CLASSES = Scope(0.01, follows_functions=False, refuses_libraries=False, is_lenient=True)
_seen: set[Name] = set()
_is_listening = False


def listen() -> None:
    """In a worker process. Python cannot take an audit hook back."""
    global _is_listening
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(_note)


def _note(event: str, arguments: Any) -> None:
    if event == "pickle.find_class":
        _seen.add(arguments)


def take_seen() -> set[Name]:
    """What was unpickled since the last call, but for fastloader's own messages."""
    seen = {name for name in list(_seen) if origin.package_of(name[0]) != "fastloader"}
    _seen.clear()
    # torch.load builds these with an unpickler of its own, which tells nobody.
    for allowed in getattr(torch.serialization, "get_safe_globals", list)():
        definition = allowed[0] if isinstance(allowed, tuple) else allowed
        if origin.of_module(module_name := getattr(definition, "__module__", "")) is CodeOwner.USER:
            seen.add((module_name, getattr(definition, "__qualname__", "")))
    return seen


class Report(NamedTuple):
    """A worker's note that it has unpickled."""

    uncovered: list[Name]


def report(snapshots: Collection[Snapshot], tell: Callable[[Report], None]) -> str | None:
    """At the end of a worker's pass. Returns why it cannot be trusted with another, if so."""
    if not (seen := take_seen()):
        return None
    tell(Report(names := _uncovered(seen, snapshots)))
    return f"a worker unpickled {names[0][1]}, which is watched from now on" if names else None


def look_up(name: Name) -> Any:
    found: Any = sys.modules.get(name[0])
    for part in filter(None, name[1].split(".")):
        found = getattr(found, part, None)
    return found


def _uncovered(names: Iterable[Name], snapshots: Collection[Snapshot]) -> list[Name]:
    """Those of the user's that no snapshot has."""
    return sorted(
        name
        for name in names
        if origin.of_module(name[0]) is CodeOwner.USER
        and (found := look_up(name)) is not None
        and not any(snapshot.tape.contains(found) for snapshot in snapshots)
    )


def snapshot_classes(packages: Collection[str]) -> Snapshot:
    """Of installed code, only the packages that the dataset uses count: the rest is endless."""

    def add_modules(spot: Spot) -> None:
        for name in _users_modules(packages):
            read = partial(_classes_in, name)
            spot.track(read, title=f"a class in {name}", flags=Tape.PARENT_ONLY)

    return take_snapshot({}, _CLASSES, add_modules)


def _users_modules(packages: Collection[str]) -> list[str]:
    names = list(sys.modules)
    tops = {
        name
        for name in names
        if "." not in name
        and (name in packages or name == "__main__" or origin.is_local(name))
        and origin.of_module(name) is CodeOwner.USER
    }
    return [name for name in names if name.partition(".")[0] in tops]


def _classes_in(module_name: str, _: object) -> list[type]:
    members = getattr(sys.modules.get(module_name), "__dict__", {})
    return [
        member
        for member in list(members.values())
        if issubclass(type(member), type) and member.__module__ == module_name
    ]
