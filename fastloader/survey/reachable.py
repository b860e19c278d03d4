"""Finds the objects that an object leads to, each with the path by which a user would name it."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


class Found(NamedTuple):
    value: Any
    holder: "Found | None"
    form: str  # How to write the step from the holder, with a place for the key.
    key: Any

    @property
    def path(self) -> str:
        return (self.holder.path if self.holder else "") + self.form.format(self.key)


def reachable(
    roots: dict[str, Any],
    most: int,
    breadth: int | None = None,
    follows_code: bool = False,
    leaves: tuple[type, ...] = (),
) -> Iterator[Found]:
    """Gives the nearest first, without strings and numbers. None of their own code is called.

    Args:
        most: How many to give at most.
        breadth: How many items of each container to look at.
        follows_code: Also go into the variables that functions use.
        leaves: Types that are not looked into.
    """
    waiting = deque(Found(value, None, "{}", name) for name, value in roots.items())
    seen: set[int] = set()
    while waiting and len(seen) < most:
        found = waiting.popleft()
        if id(found.value) not in seen:
            seen.add(id(found.value))
            yield found
            is_leaf = issubclass(type(found.value), leaves)
            for form, members in () if is_leaf else _members(found.value, follows_code):
                # The list is made in one step, since another thread may be changing the container.
                listed = list(itertools.islice(members, None if form == ".{}" else breadth))
                waiting += (
                    Found(it, found, form, key) for key, it in listed if type(it) not in _ATOMS
                )


def path_to(culprit: object, roots: dict[str, Any]) -> str:
    """Names a part of the roots as a user would, or else by its type."""
    paths = (
        it.path for it in reachable(roots, 2_000_000, follows_code=True) if it.value is culprit
    )
    return next(paths, f"a {type(culprit).__name__} in {' or '.join(roots)}")


def _members(node: Any, follows_code: bool) -> Iterator[tuple[str, Any]]:
    kind = type(node)
    if issubclass(kind, type | ModuleType):
        return
    if issubclass(kind, dict):
        yield "[{!r:.60}]", dict.items(node)
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            yield "[{}]", enumerate(base.__iter__(node))
    if kind is FunctionType:
        if follows_code:
            yield "'s variable {}", _variables(node)
    elif kind is MethodType:
        yield ".{}", [("__self__", node.__self__)]
    elif kind not in (dict, list, tuple):
        yield ".{}", attributes_of(node)


def attributes_of(node: Any) -> list[tuple[str, Any]]:
    kind: Any = type(node)
    found = list(_own_dict(node).items())
    for parent in kind.__mro__:
        if "__slots__" in vars(parent) or parent is functools.partial:
            for name, slot in vars(parent).items():
                if type(slot) is MemberDescriptorType and not name.startswith("__"):
                    try:
                        found.append((name, slot.__get__(node)))
                    except AttributeError:  # It is empty.
                        continue
    return found


def _own_dict(node: Any) -> dict[str, Any]:
    """Returns an object's real `__dict__`, and not what a proxy's property would fetch."""
    for parent in type(node).__mro__:
        slot = vars(parent).get("__dict__")
        if isinstance(slot, GetSetDescriptorType | MemberDescriptorType):
            members = slot.__get__(node)
            return members if isinstance(members, dict) else {}
    return {}


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It is empty.
            continue
    yield from ((name, function.__globals__.get(name)) for name in code.co_names)
