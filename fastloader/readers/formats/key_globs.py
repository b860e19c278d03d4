"""Finds the arrays that a key such as "data/demo_*/actions" stands for."""

import fnmatch
import glob
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from fastloader.readers.storage.names import natural_key

Children = Callable[[str], Iterable[str]]  # It lists the group with a key. The root's is "".


def is_glob(key: str | None) -> bool:
    return key is not None and glob.has_magic(key)


def matching_keys(pattern: str, children: Children, label: str) -> list[str]:
    """Sorts them naturally. A name that really has such characters means itself."""
    found = [""]
    for step in pattern.strip("/").split("/"):
        if step == "**":
            raise ValueError(f"A key cannot have '**', as in {pattern!r}. Use '*' for each level.")
        groups, found = found, []
        seen: list[str] = []
        for group in groups:
            try:
                seen = sorted(children(group), key=natural_key)
            except (KeyError, RuntimeError) as error:
                raise OSError(f"Cannot list {group!r} in {label}: {error}") from error
            names = [step] if step in seen else [n for n in seen if fnmatch.fnmatchcase(n, step)]
            found += [f"{group}/{name}".lstrip("/") for name in names]
        if not found:
            raise KeyError(
                f"No array of {label} matches {pattern!r}. "
                f"{groups[-1] or '/'!r} has: {', '.join(map(repr, seen[:20])) or 'nothing'}."
            )
    return found


def children_in_group(root: Any) -> Children:

    def children(key: str) -> Iterable[str]:
        member = root[key] if key else root
        return () if hasattr(member, "dtype") else list(member.keys())

    return children


def children_in_list(keys: Iterable[str | None]) -> Children:
    by_group: dict[str, set[str]] = defaultdict(set)
    for key in keys:
        while key:
            key, _, name = key.rpartition("/")
            by_group[key].add(name)
    return by_group.__getitem__
