"""A record of an object graph, which tells what has changed since and can put much of it back.

csrc/bindings/tape.h records and checks plain containers and instances. For anything else, a visitor
says at a `Spot` how to read its state. The parent releases its snapshot once it has forked, so a
visitor's functions take the object as their argument, and must not close over it.
"""

import enum
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any, Literal, NamedTuple

from fastloader import _core
from fastloader._core import Aspect, Tape

MISSING = object()
# What Python keeps beside the user's definitions, or caches there on first use.
BOOKKEEPING = frozenset(
    {
        *("__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__"),
        *("__annotations__", "__annotations_cache__", "__slotnames__", "_abc_impl"),
        *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"),
        *("__dict__", "__weakref__", "__type_params__"),
        *("__annotate__", "__annotate_func__", "__conditional_annotations__"),
    }
)
TOO_LARGE = "is too large to compare"
_NAMED_ITEMS = 10_000  # In a larger container, finding which item changed is not worth the time.

_asked = threading.local()  # Loaders on several threads may check one snapshot at once.

Read = Callable[[Any], Any]
Write = Callable[[Any, Any], object]
# "parts" are labelled as their holder. The other two are keys, then values.
Layout = Literal["list", "parts", "attributes", "dict"]


class Weight(enum.Enum):
    """How much it matters when code that runs can reach an object."""

    TRACE = enum.auto()  # The worker cannot be kept.
    OPAQUE = enum.auto()  # Nor can the parent be compared, unless only known libraries reach it.
    UNSEEN = enum.auto()  # Nor can the parent be compared.


class Uncomparable(Exception):
    """The graph holds something whose changes cannot be seen. The text says what."""

    cost_s = 0.0  # How far the walk got.


@dataclass(frozen=True)
class Scope:
    budget_s: float  # For one comparison, by estimates: the same graph always fits, or never.
    most_nodes: float = math.inf  # In one long container, by an estimate.
    follows_code: bool = True  # Into classes, functions and modules.
    reads_code: bool = True  # It also records what the user's functions name, run or not.
    is_lenient: bool = False  # What cannot be compared, or is beyond the budget, is passed over.
    minds_files: bool = True  # Those that our readers read, which notice a change by themselves.
    is_spawned: bool = False  # It stands for a new interpreter, and not for a new fork.
    by_value: bool = False  # It records no address, and also what shared memory holds.


class Identity:
    """Equal to another that names the same live object."""

    __slots__ = ("_get",)

    def __init__(self, target: object) -> None:
        try:
            self._get: Callable[[], object] = weakref.ref(target)
        except TypeError:
            self._get = lambda: target

    def target(self) -> object:
        return self._get()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity):
            return False
        target = self._get()
        is_gone = target is None and weakref.ref in (type(self._get), type(other._get))
        return target is other._get() and not is_gone

    def __repr__(self) -> str:
        return f"Identity({id(self._get())})"

    __hash__ = None  # type: ignore[assignment]


class _About(NamedTuple):
    layout: Layout
    title: str | None  # In place of the path from the roots.
    write: Write | None


def slots_of(kind: type) -> tuple[Any, ...]:
    return tuple(
        member
        for parent in kind.__mro__
        if "__slots__" in vars(parent)
        for member in vars(parent).values()
        if type(member) is MemberDescriptorType and member.__objclass__ is parent
    )


def _listed(roots: Mapping[str, object]) -> list[Any]:
    return [*roots, *roots.values()]


def _with_roots(roots: Mapping[str, object], check: Callable[[], Any]) -> Any:
    _asked.roots = _listed(roots)
    try:
        return check()
    finally:
        del _asked.roots


class Snapshot:
    def __init__(self, scope: Scope, layout_of: Callable[[type], _core.TypeLayout]) -> None:
        self.scope = scope
        self.tape = Tape(layout_of, BOOKKEEPING, MISSING, scope.budget_s, scope.most_nodes)
        self.roots: list[Any] = []  # Their names, then the objects.
        self.about: dict[int, _About] = {}
        self.concerns: dict[int, tuple[Weight, str]] = {}  # By node.
        self.doubt: str | None = None  # The first concern that `reach` has come to.
        self.unseen: str | None = None  # The first of those that rules out comparing.
        self.names: dict[tuple[int, str], int] = {}  # Entries, by a namespace's id and a key.
        self.held_modules: list[dict[str, Any]] = []  # Any code may get at these, unnamed.
        self.unread: list[Any] = []  # The user's functions whose names are yet to be recorded.
        self.is_for_user = True  # Whether the user's code named what is being recorded.
        self.data_entries = 0  # Those before this one have nothing to do with code.
        self.updated_files: set[int] = set()  # Descriptors that are open for reading and writing.
        self.has_slow_entries = False
        self.shared_values: list[object] = []  # By value, what was read from shared memory.
        self.is_outdated = False  # It was seen to have changed.
        self.scratch: dict[object, Any] = {}  # For visitors, while the walk lasts.

    def add_roots(self, roots: Mapping[str, object]) -> int:
        held = self.roots
        held += _listed(roots)
        return Spot(self, 0).track(
            lambda _: vars(_asked).get("roots", held), layout="attributes", title=""
        )

    def release(self) -> None:
        """Let go of the objects. After this it can only be compared, or retaken."""
        if self.tape.release():
            self.roots.clear()

    def retake(self, roots: Mapping[str, object]) -> bool:
        """Hold the objects until another `release`, if they are unchanged."""
        if self.is_outdated or not _with_roots(roots, self.tape.retake):
            return False
        self.roots[:] = _listed(roots)
        return True

    def is_unchanged(self, roots: Mapping[str, object]) -> bool:
        """False also if an object was replaced by an equal one, which `first_difference` allows."""
        entry = _with_roots(roots, lambda: self.tape.next_change(0, 0, 0))
        self.is_outdated |= bool(entry)  # The first has only the roots.
        return entry is None

    def first_difference(self, earlier: "Snapshot") -> str | None:
        """The name of something that has changed since, if anything has."""
        entry = earlier.tape.first_difference(self.tape)
        if entry is None:
            return None
        if entry >= min(len(self.tape), len(earlier.tape)):
            return "the dataset"
        is_alike = earlier._form(entry) == self._form(entry)
        if not is_alike or earlier.tape.count_of(entry) + self.tape.count_of(entry) > _NAMED_ITEMS:
            return self.entry_label(entry)
        return self._changed_name(entry, earlier.tape.items(entry, False))

    def reach(self, entry: int, is_strict: bool = True) -> None:
        """Note the concerns that the entry leads to. Known libraries' own uses are not strict."""
        reached = [(node, strict, strict) for node, strict in self.tape.reach(entry, is_strict)]
        if self.tape.aspect_of(entry) is Aspect.NAME:
            # A known library's tables list all kinds of things, so only one that is named counts.
            (named,) = self.tape.items(entry, False)
            if type(named) is list and named and named[0] in self.concerns:
                reached.append((named[0], is_strict, True))
        for node, counts_opaque, counts_trace in reached:
            weight, predicate = self.concerns.get(node, (Weight.UNSEEN, TOO_LARGE))
            counts = {Weight.OPAQUE: counts_opaque, Weight.TRACE: counts_trace}.get(weight, True)
            if counts and not self.unseen:
                text = f"{self.label(node)} {predicate}"
                self.doubt = self.doubt or text
                self.unseen = None if weight is Weight.TRACE else text

    def changes(self, start: int = 0, required_flags: int = 0) -> Iterator[int]:
        """In a worker: the entries that no longer match. Large buffers only with Tape.SLOW."""
        skipped = Tape.PARENT_ONLY | (Tape.SLOW & ~required_flags)
        while (entry := self.tape.next_change(start, skipped, required_flags)) is not None:
            yield entry
            start = entry + 1

    def irreversible(self, entries: Sequence[int]) -> str | None:
        return next((self.entry_label(at) for at in entries if not self._writer(at)), None)

    def restore(self) -> str | None:
        """In a worker: put back what changed, or nothing. Returns what stands in the way."""
        if changed := self.irreversible(entries := list(self.changes())):
            return changed
        for entry in entries:
            saved = self.tape.items(entry, True)
            is_value = self.tape.aspect_of(entry) is Aspect.VALUE
            self._writer(entry)(self.object_of(entry), saved[0] if is_value else saved)
        return next(map(self.entry_label, self.changes(entries[0])), None) if entries else None

    def renew(self, entry: int) -> None:
        """Take what it is now for what it should be."""
        renewed = self.tape.renew(entry)
        if entry in self.about and renewed < len(self.tape):
            self.about[renewed] = self.about[entry]

    def holders(self, entry: int) -> Iterator[object]:
        """The entry's object, the one that holds that, and so on."""
        while node := self.tape.node_of(entry):
            yield self.tape.at(node)
            entry, _ = self.tape.source(node)

    def object_of(self, entry: int) -> Any:
        return self.tape.at(self.tape.node_of(entry))

    def _writer(self, entry: int) -> Any:
        about = self.about.get(entry)
        return about.write if about else _NATIVE_WRITES.get(self.tape.aspect_of(entry))

    # Names, which are worked out only when one is needed

    def label(self, node: int) -> str:
        steps = []
        while node:
            entry, place = self.tape.source(node)
            steps.append(self._step(entry, place))
            if (about := self.about.get(entry)) and about.title is not None:
                steps.append(about.title)
                break
            node = self.tape.node_of(entry)
        if len(steps) > 16:
            steps[8:-8] = ["..."]
        return "".join(reversed(steps)).lstrip(".") or "the dataset"

    def entry_label(self, entry: int) -> str:
        about = self.about.get(entry)
        return (about and about.title) or self.label(self.tape.node_of(entry))

    def _form(self, entry: int) -> tuple[Aspect, Layout | None]:
        """Two snapshots' entries of one number may be records of different things."""
        about = self.about.get(entry)
        return self.tape.aspect_of(entry), about.layout if about else None

    def _layout(self, entry: int) -> Layout:
        if entry in self.about:
            return self.about[entry].layout
        if self.tape.aspect_of(entry) is not Aspect.DICT:
            return "parts" if self.tape.aspect_of(entry) is Aspect.CELL else "list"
        holder, place = self.tape.source(self.tape.node_of(entry))
        is_members = self.tape.aspect_of(holder) is Aspect.INSTANCE and not self._step(
            holder, place
        )
        return "attributes" if is_members else "dict"

    def _step(self, entry: int, place: int) -> str:
        count = self.tape.count_of(entry)
        if self.tape.aspect_of(entry) is Aspect.INSTANCE:
            slots = slots_of(self.tape.type_at(self.tape.node_of(entry)))
            return f".{slots[place - count].__name__}" if count - place <= len(slots) else ""
        layout = self._layout(entry)
        if layout in ("list", "parts"):
            return f"[{place}]" if layout == "list" else ""
        key = self.tape.item_constant(entry, place - count // 2) if 2 * place >= count else MISSING
        if layout == "attributes":
            return f".{key}"
        return "[...]" if key is MISSING else f"[{key!r:.60}]"

    def _changed_name(self, entry: int, before: list[Any]) -> str:
        label, now = self.entry_label(entry), self.tape.items(entry, False)
        if self.tape.aspect_of(entry) is Aspect.INSTANCE and len(before) == len(now):
            places = [at for at, old in enumerate(before) if repr(old) != repr(now[at])]
            return label + (self._step(entry, places[0]) if places else "")
        if self._layout(entry) == "attributes":
            old, new = ({str(k): repr(v) for k, v in pairs(items)} for items in (before, now))
            for name in {**new, **old}:
                if old.get(name) != new.get(name):
                    return f"{label}.{name}" if entry else name
        return label


class Spot:
    """One object of the graph, as its visitor sees it."""

    __slots__ = ("node", "scope", "snapshot")

    def __init__(self, snapshot: Snapshot, node: int) -> None:
        self.snapshot, self.node, self.scope = snapshot, node, snapshot.scope

    def uncomparable(self, predicate: str) -> Uncomparable:
        """For a visitor to raise. It matters only if code that runs can reach the object."""
        return Uncomparable(predicate)

    def concern(self, weight: Weight, predicate: str) -> None:
        self.snapshot.concerns[self.node] = weight, predicate
        self.snapshot.tape.mark(self.node)

    def spend(self, seconds: float) -> None:
        """Ask before reading anything that may be large."""
        if not self.snapshot.tape.spend(seconds, self.node):
            raise self.uncomparable(TOO_LARGE)

    def pin(self) -> None:
        """Record which object it is. The snapshot then keeps it alive."""
        self.snapshot.tape.add(self.node, Aspect.SELF, None, 0, None)

    def probe(
        self, read: Read, write: Write | None = None, *, flags: int = 0, is_shared: bool = False
    ) -> None:
        """Record state that is read as a value. If it is shared, other processes can change it."""
        snapshot = self.snapshot
        snapshot.has_slow_entries |= bool(flags & Tape.SLOW)
        entry = self.add(Aspect.VALUE, read, write, flags=flags)
        if is_shared and entry < len(snapshot.tape):
            snapshot.shared_values += snapshot.tape.items(entry, True)

    def track(
        self, read: Read, write: Write | None = None, layout: Layout = "parts", **options: Any
    ) -> int:
        """Record references, and visit what they lead to. `read` gives the same ones each time."""
        return self.add(Aspect.ITEMS, read, write, layout, **options)

    def add(
        self,
        aspect: Aspect,
        read: Any,
        write: Write | None = None,
        layout: Layout = "parts",
        *,
        title: str | None = None,
        flags: int = 0,
        followed: Sequence[Any] | None = None,
    ) -> int:
        """Returns the entry's number.

        Args:
            followed: If given, other items are compared by identity and not looked into.
        """
        tape = self.snapshot.tape
        if (entry := tape.add(self.node, aspect, read, flags, followed)) < len(tape):
            self.snapshot.about[entry] = _About(layout, title, write)
        return entry


Visitor = Callable[[Spot, Any], object]


def pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    half = len(items) // 2
    return zip(items[:half], items[half:], strict=True)


def refill(base: Any, fill: Callable[[Any, Any], object]) -> Write:
    """Through the base's own methods: a subclass's may do anything."""

    def write(container: Any, saved: list[Any]) -> None:
        base.clear(container)
        fill(container, saved)

    return write


def _write_slots(instance: Any, saved: list[Any]) -> None:
    slots = slots_of(type(instance))
    if type(instance) is not saved[0]:
        return
    for slot, wanted in zip(slots, saved[len(saved) - len(slots) :], strict=True):
        slot.__set__(instance, wanted)
        if wanted is MISSING:
            slot.__delete__(instance)


def _write_cell(cell: Any, saved: list[Any]) -> None:
    cell.cell_contents = saved[0]
    if saved[0] is MISSING:
        del cell.cell_contents


_NATIVE_WRITES: dict[Aspect, Write] = {
    Aspect.CELL: _write_cell,
    Aspect.INSTANCE: _write_slots,
    Aspect.LIST: refill(list, list.extend),
    Aspect.SET: refill(set, set.update),
    Aspect.DICT: refill(dict, lambda mapping, saved: dict.update(mapping, pairs(saved))),
}
