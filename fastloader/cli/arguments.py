"""Parses the arguments that several commands take."""

import argparse
import os
import re
from collections.abc import Callable, Sequence

from fastloader.cli.folding import shared_start


def at_least(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {minimum} or more")
        return int(text)

    return number


def files_and_key(words: Sequence[str]) -> tuple[str | list[str], str | None]:
    """Splits FILE... [KEY]. Several files become a glob again if one stands for just them."""
    *files, last = words
    key = last if files and not _is_another_file(files[0], last) else None
    files += [last] if key is None else []
    return files[0] if len(files) == 1 else _as_glob(files) or files, key


def _is_another_file(first: str, word: str) -> bool:
    """A key such as "images" may also be the name of a folder here."""
    if not os.path.isabs(word) and os.path.exists(os.path.join(first, word)):
        return False
    suffix, firsts = os.path.splitext(word.rstrip("/"))[1], os.path.splitext(first.rstrip("/"))[1]
    if "://" in word or (suffix and suffix == firsts):
        return True
    return os.path.isfile(word) if suffix else os.path.exists(word) and not firsts


def _as_glob(files: list[str]) -> str | None:
    """A shell puts part10 before part2, and a glob here does not. Another order is meant."""
    from fastloader.readers.storage.names import expand  # `run` starts without the readers.

    in_locale = sorted(files, key=lambda name: re.sub(r"[\W_]", "", name).lower())
    if files not in (sorted(files), in_locale) or not all(map(os.path.exists, files)):
        return None
    steps = [name.rstrip("/").split("/") for name in files]
    if len(set(map(len, steps))) > 1:
        return None
    pattern = "/".join(map(_pattern_of, zip(*steps, strict=True)))
    try:
        is_same = sorted(n for _, n in expand(pattern)) == sorted(n for _, n in expand(files))
    except OSError:
        return None
    return pattern if is_same else None


def _pattern_of(names: Sequence[str]) -> str:
    if len(set(names)) == 1:
        return names[0]
    start = shared_start(names)
    return f"{start}*{shared_start([name[len(start) :][::-1] for name in names])[::-1]}"
