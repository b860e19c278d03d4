"""Turns paths, URLs, globs and ranges into stores and the names of files."""

import errno
import fnmatch
import glob
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, KeysView, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from fastloader import system
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.secrets import masked
from fastloader.readers.storage.stores import Kind, LocalStore, Store, each

MAX_NAMES_IN_BRACES = 1 << 24
_UNCHECKED_NAMES = 1 << 10  # Beyond these, a few names of a range are looked up as they come.
_MAX_DEPTH = 40  # It bounds "**". Linux follows no more links in one path.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[A-Za-z0-9+.-]+)*://")
_FILE_URL = re.compile(r"file:(?://(?:localhost(?=/))?|(?=/))")
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}/,]*(?:,[^{}/,]*)+)\}")
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "lost+found", "system volume information")


def is_location(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def is_litter(name: str) -> bool:
    base = name.rpartition("/")[2]
    return base.startswith(".") or base.lower() in _LITTER


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts "part2" before "part10"."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def resolve(
    location: Any, cache: Cache | None = None, local: LocalStore | None = None
) -> tuple[Store, str]:
    name = os.fsdecode(location)
    if match := _FILE_URL.match(name):
        name = system.url_path(name[match.end() :])
        # fsspec's file URLs are not quoted, and those of Path.as_uri() are.
        is_quoted = not os.path.lexists(re.split(r"/[^/]*\*", name)[0])
        name = unquote(name, errors="surrogateescape") if is_quoted else name
    is_url = _URL.match(name) is not None
    name = name.rstrip("/") if is_url else system.whole_path(os.path.expanduser(name))
    if is_url or (cache is not None and cache.directory is not None):
        from fastloader.readers.storage.remote import remote_place

        if place := remote_place(name, cache):
            return place
    return local or LocalStore(), name


def in_order(sources: Iterable[Any]) -> list[Any]:
    """A set of names is sorted. An iterator of them is refused unless it is in natural order.

    It may be a folder's listing, whose order is chance. Sorting it would be no safer, since the
    program may have listed the folder again for the labels.
    """
    given = list(sources)
    is_set = isinstance(sources, Set) and not isinstance(sources, KeysView)
    if not (is_set or isinstance(sources, Iterator)) or not all(map(is_location, given)):
        return given
    if is_set:
        return sorted(given, key=lambda location: natural_key(os.fsdecode(location)))
    for before, after in itertools.pairwise(map(os.fsdecode, given)):
        if natural_key(before) > natural_key(after):
            raise ValueError(
                f"This {type(sources).__name__} gives {masked(before)!r} before {masked(after)!r}. "
                "Path.glob and its like list files in no fixed order, so sort them: pass "
                "sorted(...), or the pattern itself. If this order is meant, pass list(...)."
            )
    return given


def expand(source: Any, cache: Cache | None = None) -> list[tuple[Store, str]]:
    """Lists the files of a path, a glob or a list. A list keeps its order, and so do braces."""
    return [file for files in expand_by_glob(source, cache) for file in files]


def expand_by_glob(
    source: Any, cache: Cache | None = None, local: LocalStore | None = None
) -> Iterator[list[tuple[Store, str]]]:
    """Each list has a file that was named, or the matches of one glob."""
    local = local or LocalStore()
    for location in [source] if is_location(source) else in_order(source):
        store, written = resolve(location, cache, local)
        for count, name in enumerate(_without_braces(store, written), 1):
            matches = _matches(store, name) if (is_glob := _is_pattern(store, name)) else [name]
            # Otherwise a range that is far too long would fail only once it had all been listed.
            is_looked_up = not is_glob and count >= _UNCHECKED_NAMES and count.bit_count() == 1
            if is_looked_up and store.kind(name) is None:
                raise FileNotFoundError(
                    errno.ENOENT,
                    f"Not all the files of {masked(written)!r} exist. One that does not is",
                    masked(name),
                )
            if not matches:
                raise FileNotFoundError(f"No file matches {name!r}.")
            yield [(store, match) for match in matches]


class _Choice(NamedTuple):
    options: Sequence[str | int]
    digits: int = 0  # Numbers are padded to this many.


def _combinations(choices: list[_Choice]) -> Iterator[str]:
    """Yields one at a time, where `itertools.product` would first list each range."""
    for number in range(math.prod(len(choice.options) for choice in choices)):
        pieces = []
        for options, digits in reversed(choices):
            number, at = divmod(number, len(options))
            pieces.append(str(options[at]).zfill(digits))
        yield "".join(reversed(pieces))


def _without_braces(store: Store, name: str) -> Iterable[str]:
    """Expands {08..10} and {a,b} as a shell does."""
    if "{" not in name:
        return [name]
    path, mark, query = (name, "", "") if store.is_local else name.partition("?")
    choices: list[_Choice] = []
    done = 0
    for braces in _BRACES.finditer(path):
        slash = path.find("/", braces.end())
        if store.is_local and os.path.lexists(path if slash < 0 else path[:slash]):
            continue  # It is a file's real name.
        inside = braces[1]
        choice = _Choice(inside.split(",")) if "," in inside else _numbers(*inside.split(".."))
        choices += [_Choice([path[done : braces.start()]]), choice]
        done = braces.end()
    choices.append(_Choice([path[done:] + mark + query]))
    if math.prod(len(choice.options) for choice in choices) > MAX_NAMES_IN_BRACES:
        raise ValueError(f"{name!r} stands for more than the limit of 2**24 names.")
    return _combinations(choices)


def _numbers(first: str, last: str) -> _Choice:
    step = 1 if int(first) <= int(last) else -1
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    digits = max(len(first), len(last)) if is_padded else 0
    return _Choice(range(int(first), int(last) + step, step), digits)


def _is_pattern(store: Store, name: str) -> bool:
    # In a URL, "?" starts the query, and brackets may hold an address.
    if not store.is_local:
        return "*" in name.partition("?")[0]
    return glob.has_magic(name) and not os.path.lexists(name)


def _matches(store: Store, pattern: str) -> list[str]:
    """Python's glob and fsspec's will not do: they pass over a folder that they cannot list."""
    # Of a chain such as "zip://*.npy::https://...", only one link is a pattern.
    end = -1 if store.is_local else pattern.find("::", pattern.index("*"))
    path, chained = (pattern, "") if end < 0 else (pattern[:end], pattern[end:])
    steps = path.split("/")
    has_host = not store.is_local and "*" not in steps[2]
    first = next(i for i, s in enumerate(steps) if glob.has_magic(s) and (i > 2 or not has_host))

    def children(store: Store, folder: str) -> dict[str, Kind | None]:
        is_root = not folder or folder.endswith("/") or os.path.splitdrive(folder) == (folder, "")
        return store.children(folder + ("/" if is_root else "") + chained)

    def listed(folders: list[str]) -> Iterable[tuple[str, dict[str, Kind | None]]]:
        return zip(folders, each(children, [(store, folder) for folder in folders]), strict=True)

    top = "/".join(steps[:first])
    try:
        level = dict(listed([top]))
    except (FileNotFoundError, NotADirectoryError):
        return []
    steps = [*steps[first:], "*"] if steps[-1] == "**" else steps[first:]
    for step in filter(None, steps[:-1]):
        below = dict(listed(_matching(store, level, step, wants_folders=True)))
        for depth in itertools.count() if step == "**" else ():
            if not below:
                below = level
                break
            if depth == _MAX_DEPTH:
                raise OSError(f"Cannot list {next(iter(below))!r}: it is over 40 folders down.")
            level |= below
            below = dict(listed(_matching(store, below, step, wants_folders=True)))
        level = below
    found = {name + chained for name in _matching(store, level, steps[-1], wants_folders=False)}
    return sorted(found, key=natural_key)


def _leads_back(folder: str, name: str) -> bool:
    """Is true if a symbolic link, or a junction on Windows, leads to a folder above it."""
    return Path(folder or "/").resolve().is_relative_to(os.path.realpath(f"{folder}/{name}"))


def _matching(
    store: Store, level: dict[str, dict[str, Kind | None]], step: str, wants_folders: bool
) -> list[str]:
    found: list[str] = []
    for folder, kinds in level.items():
        # A name such as "set [v2]" means itself, if there is such a file. A web server quotes it.
        names = [n for n in kinds if step == n or (not store.is_local and step == unquote(n))]
        if not names and glob.has_magic(step):
            matches = (name for name in kinds if fnmatch.fnmatchcase(name, step))
            names = [name for name in matches if step.startswith(".") or not is_litter(name)]
        elif not names and store.is_local and (kind := store.kind(f"{folder}/{step}")):
            names, kinds = [step], {step: kind}  # It may be "..", or a name in another case.
        for name in names:
            if kinds[name] is None:
                raise FileNotFoundError(
                    f"{f'{folder}/{name}'!r} is a link that leads nowhere, so a part of the data "
                    "may be missing. Mend it, remove it, or use a pattern that leaves it out."
                )
            if step == "**" and store.is_local and _leads_back(folder, name):
                continue
            if not wants_folders or kinds[name] == "folder":
                found.append(f"{folder}/{name}")
    return found
