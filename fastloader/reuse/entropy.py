"""What the user's modules draw from entropy when they are imported, as `default_rng()` does.

A spawned worker of torch's imports them anew for each pass. Ours put back the first import's state,
which is right only for what every import gives alike. Two imports tell which is which: a generator
that they disagree on gets new entropy for each pass, and any other such value needs a new worker.
"""

import hashlib
import os
from collections.abc import Collection
from typing import NamedTuple

from fastloader.reuse import generators
from fastloader.reuse.snapshot import Snapshot


class Draw(NamedTuple):
    """One import's value of something."""

    name: str
    is_generator: bool
    digest: bytes
    pid: int


class Report(NamedTuple):
    """A worker's note."""

    draws: list[Draw]
    used_generators: list[str]


class Imported:
    """In a worker."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._generators: dict[int, str] = {}  # By entry.
        self.draws: list[Draw] = []
        for entry, kind, name, value in snapshot.drawn_values():
            digest = hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()
            self.draws.append(Draw(name, kind == "generator", digest, os.getpid()))
            if kind == "generator":
                self._generators[entry] = name

    def draw_again(self, unseeded: Collection[str]) -> None:
        for entry, name in self._generators.items():
            if name in unseeded:
                generators.seed_from_entropy(self._snapshot.object_of(entry))

    def generators_among(self, entries: list[int]) -> list[str]:
        return [self._generators[entry] for entry in entries if entry in self._generators]


class Verdicts:
    """In the parent, over all workers that a pool has had."""

    def __init__(self) -> None:
        self.unseeded: set[str] = set()
        self._first: dict[str, tuple[int, list[bytes]]] = {}
        self._decided: set[str] = set()
        self._used: set[str] = set()
        self._varying: str | None = None

    def add(self, report: Report) -> None:
        self._used.update(report.used_generators)
        by_name: dict[str, list[Draw]] = {}
        for draw in report.draws:  # Two objects can have one name.
            by_name.setdefault(draw.name, []).append(draw)
        for name, same in by_name.items():
            digests = sorted({draw.digest for draw in same})
            pid, first_digests = self._first.setdefault(name, (same[0].pid, digests))
            if pid == same[0].pid:
                continue
            self._decided.add(name)
            if digests != first_digests and len(same) == 1 and same[0].is_generator:
                self.unseeded.add(name)
            elif digests != first_digests:
                self._varying = name

    def objection(self) -> str | None:
        """After a pass: why these workers cannot serve the next, if so."""
        varying, self._varying = self._varying, None
        if varying:
            return f"each import gives {varying} another value"
        if undecided := self._used - self._decided:
            return f"only a second import can tell whether {min(undecided)} is seeded"
        return None
