"""Finds the globs that stand for a file's repeated groups, as "demo_*/actions" does."""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

# Fewer are more likely the splits of a dataset, or variables such as u10 and u100.
_LEAST_GROUPS, _LEAST_ARRAYS = 4, 16


def fold(keys: Sequence[str]) -> list[str]:
    below: dict[str, list[str]] = defaultdict(list)  # By name. An array has "" below it.
    for key in keys:
        name, _, rest = key.partition("/")
        below[name].append(rest)
    globs = {name: pattern for pattern, names in _families(below) for name in names}
    merged: dict[str, dict[str, None]] = defaultdict(dict)
    for name, rests in below.items():
        merged[globs.get(name, name)].update(dict.fromkeys(rests))
    return [
        f"{name}/{rest}" if rest else name
        for name, rests in merged.items()
        for rest in ([""] if "" in rests else fold(list(rests)))
    ]


def _families(below: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Finds names that differ only in their numbers, and then groups that hold the same arrays."""
    numbered, alike = defaultdict(list), defaultdict(list)
    for name, rests in below.items():
        numbered[re.sub(r"\d+", "*", glob.escape(name)), rests == [""]].append(name)
    taken = set()
    for (pattern, _), names in numbered.items():
        if found := _glob_for(names, [pattern, pattern.replace("*", "[0-9]*")], below):
            taken.update(names)
            yield found, names
    for name, rests in below.items():
        if name not in taken:
            alike[frozenset(rests)].append(name)
    for contents, names in alike.items():
        # Arrays with unrelated names are variables. Ids have digits.
        if contents == {""} and not all(re.search(r"\d.*\d.*\d.*\d.*\d", name) for name in names):
            continue
        if found := _glob_for(names, [glob.escape(shared_start(names)) + "*"], below):
            yield found, names


def _glob_for(names: list[str], patterns: list[str], below: dict[str, list[str]]) -> str | None:
    """Picks the first pattern that matches no array of another name."""
    is_array = below[names[0]] == [""]
    if len(names) < (_LEAST_ARRAYS if is_array else _LEAST_GROUPS):
        return None
    contents = {rest for name in names for rest in below[name]}
    others = [
        name for name in below.keys() - names if is_array or not contents.isdisjoint(below[name])
    ]
    is_exact = (p for p in patterns if not any(fnmatch.fnmatchcase(name, p) for name in others))
    return next(is_exact, None)


def shared_start(names: Sequence[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071  These are names, not paths.
