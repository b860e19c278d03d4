"""A record of an object graph, in two forms.

The parent compares *fingerprints*. They hold values and no objects, so they keep alive no file that
the user has let go of. A worker holds *watches*, which can put back what it changed.
"""

import marshal
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})


class Doubt(Exception):
    """The graph holds something whose changes cannot be seen. The text says what."""

    def __init__(self, text: str, references: int = 0) -> None:
        super().__init__(text)
        self.references = references  # How far the walk got, which is what it cost.


@dataclass(frozen=True)
class Scope:
    max_references: int
    max_bytes: int
    step_cost: int  # In references, of each object and each watch: those take Python's time.
    follows_code: bool
    doubts_libraries: bool  # Otherwise they are passed over, with their opaque objects.
    skips_excess: bool = False  # Otherwise a graph beyond the limits is a doubt.


# Beyond these limits a new fork is cheaper than the comparison.
FORKED = Scope(20_000, 8 << 20, 6, follows_code=True, doubts_libraries=True)
# The user's globals in a spawned worker. A new interpreter costs seconds, so look further.
SPAWNED = Scope(3_000_000, 2 << 30, 6, follows_code=True, doubts_libraries=False)
# Enough to notice `dataset.epoch = 3`, for a warning.
GLANCE = Scope(2_000, 1 << 20, 0, follows_code=False, doubts_libraries=False, skips_excess=True)


class Identity:
    """Equal to another that names the same live object."""

    __slots__ = ("_get",)

    def __init__(self, target: object) -> None:
        try:
            self._get: Callable[[], object] = weakref.ref(target)
        except TypeError:
            self._get = lambda: target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._get() is other._get() is not None

    __hash__ = None  # type: ignore[assignment]


class Token(NamedTuple):
    label: str
    kind: str
    value: object


Fingerprint = list[Token]


def first_difference(before: Fingerprint, after: Fingerprint) -> str | None:
    """The name of something that changed, if anything did."""
    if before == after:
        return None
    for old, new in zip(before, after, strict=False):
        if old == new:
            continue
        if old.kind == new.kind == "attributes":
            old_values, new_values = _named_values(old), _named_values(new)
            for name in {**new_values, **old_values}:
                if old_values.get(name) != new_values.get(name):
                    return f"{new.label}.{name}".lstrip(".")
        return new.label
    return max(before, after, key=len)[-1].label


def _named_values(token: Token) -> dict[object, str]:
    items = marshal.loads(token.value)  # type: ignore[arg-type]
    half = len(items) // 2
    return dict(zip(items[:half], map(repr, items[half:]), strict=True))


class Watch(NamedTuple):
    label: str
    read: Callable[[], Any]
    write: Callable[[Any], object] | None
    saved: Any
    by_identity: bool

    def changed(self) -> bool:
        now = self.read()
        if not self.by_identity:
            return bool(now != self.saved)
        return len(now) != len(self.saved) or not all(map(operator.is_, now, self.saved))


def restore(watches: Sequence[Watch]) -> str | None:
    """Put back what changed. Returns the name of something that could not be."""
    for watch in watches:
        if watch.changed():
            if watch.write is None:
                return watch.label
            watch.write(watch.saved)
            if watch.changed():
                return watch.label
    return None


class Snapshot:
    """Collects both forms while walk.py visits the graph, breadth first."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.fingerprint: Fingerprint = []
        self.watches: list[Watch] = []
        self.references = 0
        self.size_bytes = 0
        self.to_visit: deque[tuple[Any, str, bool]] = deque()
        self.restorable = True  # False inside a library's object, which is not ours to rewrite.
        self._numbers: dict[int, tuple[int, object]] = {}

    def affords(self, label: str, references: int = 0, size_bytes: int = 0) -> bool:
        """Spend from the limits. Ask before reading anything that may be large."""
        if (
            self.references + references <= self.scope.max_references
            and self.size_bytes + size_bytes <= self.scope.max_bytes
        ):
            self.references += references
            self.size_bytes += size_bytes
            return True
        if not self.scope.skips_excess:
            raise Doubt(f"{label} is too large to compare")
        self.note(label, (references, size_bytes))
        return False

    def fits(self, label: str, references: int) -> bool:
        """Like `affords`, but spends nothing when the answer is yes."""
        has_room = self.references + references <= self.scope.max_references
        return has_room or self.affords(label, references)

    def note(self, label: str, value: object) -> None:
        self.fingerprint.append(Token(label, "value", value))

    def probe(
        self, label: str, read: Callable[[], Any], write: Callable[[Any], object] | None = None
    ) -> None:
        """Record state that is read as a value."""
        self.affords(label, references=self.scope.step_cost)
        saved = read()
        self.note(label, saved)
        self.watches.append(Watch(label, read, write if self.restorable else None, saved, False))

    def track(
        self,
        label: str,
        kind: str,
        read: Callable[[], list[Any]],
        write: Callable[[list[Any]], object] | None = None,
    ) -> None:
        """Record references that can change, and visit what they lead to."""
        self.affords(label, references=self.scope.step_cost)
        saved = read()
        self.hold(label, kind, saved)
        self.watches.append(Watch(label, read, write if self.restorable else None, saved, True))

    def hold(self, label: str, kind: str, items: Sequence[Any]) -> None:
        """Record references that cannot change. For "attributes" and "dict": keys, then values."""
        if not self.affords(label, references=len(items)):
            return
        if ATOMS.issuperset(map(type, items)):
            atoms, coded = items, list(items)
        else:
            atoms = [item for item in items if type(item) in ATOMS]
            coded = [
                item if type(item) in ATOMS else self._number(label, kind, items, place)
                for place, item in enumerate(items)
            ]
        if self.affords(label, size_bytes=sum(map(sys.getsizeof, atoms))):
            # Unlike ==, the bytes tell 1 from 1.0 and 0.0 from -0.0. Version 2 has no back
            # references, which would depend on reference counts.
            self.fingerprint.append(Token(label, kind, marshal.dumps(coded, 2)))

    def _number(self, label: str, kind: str, items: Sequence[Any], place: int) -> tuple[int]:
        item = items[place]
        if id(item) not in self._numbers:
            self.affords(label, references=self.scope.step_cost)
            self._numbers[id(item)] = len(self._numbers), item
            key_place = place - len(items) // 2
            if kind in ("attributes", "dict") and key_place >= 0:
                key = items[key_place]
                if kind == "attributes":
                    label = f"{label}.{key}" if label else key
                else:
                    label += f"[{key!r}]" if type(key) in ATOMS else "[...]"
            elif kind != "parts":
                label += f"[{place}]"
            self.to_visit.append((item, label, self.restorable))
        return (self._numbers[id(item)][0],)
