"""Reads the small text files in which Linux tells of processes and their limits."""

import os


def words_in(path: str | os.PathLike[str]) -> list[str]:
    """Gives none if there is no such file, as on other systems."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read(1 << 16)).split()
    except OSError:
        return []


def number_after(path: str | os.PathLike[str], *names: str) -> int | None:
    """Goes by the first of those names that the file has."""
    words = words_in(path)
    return next((int(words[words.index(name) + 1]) for name in names if name in words), None)
