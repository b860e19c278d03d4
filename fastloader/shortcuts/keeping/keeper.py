"""Puts results on the shelf and takes copies from it, for one worker or loop and its job."""

import hashlib
import os
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from fastloader import _core
from fastloader.compat.first_calls import Listening
from fastloader.contract.declined import Declined
from fastloader.shortcuts.decision import Reporter
from fastloader.shortcuts.keeping import comparing, packing
from fastloader.shortcuts.keeping.current import using
from fastloader.stats.recorder import Recorder

MISSING: Any = object()
_CHECKED_ONE_IN = 200
# A group's first hit in a pass is checked too, but only now and then if it takes longer than this.
_CHEAP_CHECK_S = 0.05


class Place(NamedTuple):
    """Says where a result is kept."""

    group: int
    name: bytes  # It stands for all that the result depends on.
    addresses: Sequence[int] = ()  # See `packing.pack`.


class Uses(NamedTuple):
    """Tells the loader that its pass has need of a group."""

    group: int

    def deliver(self, recorder: Recorder) -> None:
        recorder.kept_groups.add(self.group)


def group_named(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


class Keeper:
    def __init__(self, shelf: _core.Shelf, owner: int, reporter: Reporter) -> None:
        """`owner` is the loader's number, which is part of the groups that only it releases."""
        self.shelf, self.reporter, self._owner = shelf, reporter, owner
        self.beginnings: Any = None
        self._groups: dict[object, int] = {}
        self.begin_pass()

    def begin_pass(self) -> None:
        self._checked: set[int] = set()
        # Another start in each pass, or a fixed order would always check the same samples.
        self._hits = self._start = os.urandom(1)[0] * _CHECKED_ONE_IN // 256

    def own_group(self, name: object = None) -> int:
        """Gives a group for what is known by a file's content or version."""
        if (group := self._groups.get(name)) is None:
            group = self._groups[name] = group_named(self._owner, name)
            self.note_use(group)
        return group

    def note_use(self, group: int) -> None:
        self.reporter.say(Uses(group))

    def find(self, place: Place) -> tuple[Any, float]:
        """Gives a copy of the result, or MISSING, and the time that it took to make."""
        if found := self.shelf.find(place.name, place.group):
            entry = _core.view_at(found.address, found.size_bytes)
            try:
                result = packing.unpack(entry, place.addresses)
            except Exception as error:
                self.reporter.gave_way(f"a kept result cannot be unpickled ({error})")
            else:
                self.reporter.used()
                return result, packing.seconds_of(entry)
        return MISSING, 0.0

    def take(self, place: Place, load: Callable[[], Any], title: Callable[[], str]) -> Any:
        """Gives the result, or MISSING. For a small share it loads it again, and compares."""
        kept, took_s = self.find(place)
        if kept is MISSING:
            return kept
        self._hits += 1
        is_due = self._hits % _CHECKED_ONE_IN == 0
        if place.group not in self._checked:
            self._checked.add(place.group)
            is_due |= took_s * self._start <= _CHEAP_CHECK_S * _CHECKED_ONE_IN
        if not is_due:
            return kept
        with using(None):
            fresh = load()
            with Listening(False):
                path = _difference(kept, fresh)
        if path is None:
            return fresh
        self.shelf.release(place.group, may_be_found=False)
        raise RuntimeError(
            f"cache= has kept {title()}, but loading it again gave something else"
            f"{f', at {path}' if path else ''}. Either a file has changed during the run, or the "
            "result depends on something that cannot be seen, such as a generator inside a "
            "compiled library or a setting of an installed one. Earlier batches may have had old "
            "samples. Leave cache= off for this loader."
        )

    def put(self, place: Place, packed: packing.Packed) -> None:
        is_kept = self.shelf.put(place.name, place.group, packed.parts)
        self.shelf.count_miss(packed.size_bytes, is_kept)
        self.reporter.used()

    def pack_and_put(self, place: Place, result: Any, started_s: float, what: str) -> bool:
        """Returns False if such a result cannot be kept."""
        try:
            with using(None):
                packed = packing.pack(result, perf_counter() - started_s, place.addresses)
        except Declined as why:
            self.reporter.gave_way(f"{what} is not kept, since {why}")
            return False
        self.put(place, packed)
        return True


def _difference(kept: Any, fresh: Any) -> str | None:
    try:
        entry = b"".join(packing.pack(fresh, compacts=False).parts)
    except Declined:
        return ""
    return comparing.first_difference(kept, packing.unpack(memoryview(entry)))
