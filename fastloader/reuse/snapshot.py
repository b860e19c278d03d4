"""A record of an object graph, which tells what has changed since and can put much of it back.

csrc/bindings/tape.h records and checks plain containers and instances. For anything else, a visitor
says at a `Spot` how to read its state. The parent releases its snapshot once it has forked, so a
visitor's functions take the object as their argument, and must not close over it.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MemberDescriptorType
from typing import Any, Literal, NamedTuple

from fastloader import _core
from fastloader._core import Aspect, Tape

MISSING = object()
# What Python keeps beside the user's definitions, or caches there on first use.
BOOKKEEPING = frozenset(
    {
        *("__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__"),
        *("__annotations__", "__annotations_cache__", "__slotnames__", "_abc_impl", "__doc__"),
        *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"),
        *("__dict__", "__weakref__", "__type_params__"),
        *("__annotate__", "__annotate_func__", "__conditional_annotations__"),
    }
)
_NAMED_ITEMS = 10_000  # In a larger container, finding which item changed is not worth the time.

Read = Callable[[Any], Any]
Write = Callable[[Any, Any], object]
# "parts" are labelled as their holder. The other two are keys, then values.
Layout = Literal["list", "parts", "attributes", "dict"]
# What an entry holds that a module may have drawn from entropy when it was imported.
Drawn = Literal["generator", "content", "globals"]


class Uncomparable(Exception):
    """The graph holds something whose changes cannot be seen. The text says what."""

    cost_s = 0.0  # How far the walk got.


@dataclass(frozen=True)
class Scope:
    budget_s: float  # For one comparison, by estimates: the same graph always fits, or never.
    follows_classes: bool = True
    follows_functions: bool = True
    refuses_libraries: bool = True  # Otherwise they are passed over, with their opaque objects.
    is_lenient: bool = False  # What cannot be compared, or is beyond the budget, is passed over.


class Identity:
    """Equal to another that names the same live object."""

    __slots__ = ("_get",)

    def __init__(self, target: object) -> None:
        try:
            self._get: Callable[[], object] = weakref.ref(target)
        except TypeError:
            self._get = lambda: target

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity):
            return False
        target = self._get()
        is_gone = target is None and weakref.ref in (type(self._get), type(other._get))
        return target is other._get() and not is_gone

    __hash__ = None  # type: ignore[assignment]


class _About(NamedTuple):
    layout: Layout
    title: str | None  # In place of the path from the roots.
    write: Write | None
    drawn: Drawn | None


def slots_of(kind: type) -> tuple[Any, ...]:
    return tuple(
        member
        for parent in kind.__mro__
        if "__slots__" in vars(parent)
        for member in vars(parent).values()
        if type(member) is MemberDescriptorType and member.__objclass__ is parent
    )


class Snapshot:
    def __init__(self, scope: Scope, plan_of: Callable[[type], _core.Plan]) -> None:
        self.scope = scope
        self.tape = Tape(plan_of, BOOKKEEPING, MISSING, scope.budget_s)
        self.roots: list[Any] = []  # Their names, then the objects.
        self.about: dict[int, _About] = {}
        self.libraries: set[str] = set()  # The trusted ones that the graph uses.
        self.user_packages: set[str] = set()
        self.foreign_types: set[type] = set()  # Their insides are not ours to rewrite.
        self.updated_files: set[int] = set()  # Descriptors that are open for reading and writing.
        self.has_slow_entries = False
        self.scratch: dict[object, Any] = {}  # For visitors, while the walk lasts.

    def release(self) -> None:
        """Let go of the objects. After this it can only be compared."""
        self.tape.release()
        self.roots.clear()

    def is_unchanged(self, roots: Mapping[str, object]) -> bool:
        """False also if an object was replaced by an equal one, which `first_difference` allows."""
        self.roots[:] = [*roots, *roots.values()]
        try:
            return self.tape.next_change(0, 0, 0) is None
        finally:
            self.roots.clear()

    def first_difference(self, earlier: "Snapshot") -> str | None:
        """The name of something that has changed since, if anything has."""
        entry = earlier.tape.first_difference(self.tape)
        if entry is None:
            return None
        if entry >= min(len(self.tape), len(earlier.tape)):
            return "the dataset"
        is_alike = earlier._form(entry) == self._form(entry)
        if not is_alike or earlier.tape.count_of(entry) + self.tape.count_of(entry) > _NAMED_ITEMS:
            return self._entry_label(entry)
        return self._changed_name(entry, earlier.tape.items(entry, False))

    def restore(self, restored: list[int] | None = None) -> str | None:
        """In a worker: put back what changed. Returns the name of something that could not be.

        Args:
            restored: Gets the entries that were put back.
        """
        find = partial(self.tape.next_change, skipped_flags=Tape.PARENT_ONLY | Tape.SLOW)
        entry = find(0, required_flags=0)
        while entry is not None:
            self._write(entry)
            if restored is not None:
                restored.append(entry)
            written, entry = entry, find(entry, required_flags=0)
            if entry == written:
                return self._entry_label(written)
        return None

    def slow_change(self) -> str | None:
        """In a worker: the name of a large buffer that changed, which `restore` leaves out."""
        entry = self.tape.next_change(0, Tape.PARENT_ONLY, Tape.SLOW)
        return None if entry is None else self._entry_label(entry)

    def drawn_values(self) -> Iterator[tuple[int, Drawn, str, Any]]:
        """The entry, kind, name and recorded value of all that may differ between two imports."""
        for entry, about in self.about.items():
            if about.drawn is None:
                continue
            label, items = self._entry_label(entry), self.tape.items(entry, False)
            if about.drawn != "globals":
                yield entry, about.drawn, label, items[0]
                continue
            for name, value in pairs(items):
                if type(value) in (int, float, str, bytes):
                    yield entry, about.drawn, f"{label}.{name}", value

    def object_of(self, entry: int) -> Any:
        return self.tape.at(self.tape.node_of(entry))

    # Putting back

    def _write(self, entry: int) -> None:
        if self.foreign_types and any(
            type(it) in self.foreign_types for it in self._holders(entry)
        ):
            return
        about, aspect = self.about.get(entry), self.tape.aspect_of(entry)
        if write := about.write if about else _NATIVE_WRITES.get(aspect):
            saved = self.tape.items(entry, True)
            write(self.object_of(entry), saved[0] if aspect is Aspect.VALUE else saved)

    def _holders(self, entry: int) -> Iterator[object]:
        while node := self.tape.node_of(entry):
            yield self.tape.at(node)
            entry, _ = self.tape.source(node)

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

    def _entry_label(self, entry: int) -> str:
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
            return "list"
        holder, place = self.tape.source(self.tape.node_of(entry))
        is_members = self.tape.aspect_of(holder) is Aspect.INSTANCE and not self._step(
            holder, place
        )
        return "attributes" if is_members else "dict"

    def _step(self, entry: int, place: int) -> str:
        count = self.tape.count_of(entry)
        if self.tape.aspect_of(entry) is Aspect.INSTANCE:
            slots = slots_of(type(self.object_of(entry)))
            return f".{slots[place - count].__name__}" if count - place <= len(slots) else ""
        layout = self._layout(entry)
        if layout in ("list", "parts"):
            return f"[{place}]" if layout == "list" else ""
        key = self.tape.item_constant(entry, place - count // 2) if 2 * place >= count else MISSING
        if layout == "attributes":
            return f".{key}"
        return "[...]" if key is MISSING else f"[{key!r:.60}]"

    def _changed_name(self, entry: int, before: list[Any]) -> str:
        label, now = self._entry_label(entry), self.tape.items(entry, False)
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
        return Uncomparable(f"{self.snapshot.label(self.node)} {predicate}")

    def spend(self, seconds: float) -> None:
        """Ask before reading anything that may be large."""
        if not self.snapshot.tape.spend(seconds, self.node):
            raise self.uncomparable("is too large to compare")

    def probe(
        self,
        read: Read,
        write: Write | None = None,
        *,
        title: str | None = None,
        flags: int = 0,
        drawn: Drawn | None = None,
    ) -> None:
        """Record state that is read as a value."""
        self.snapshot.has_slow_entries |= bool(flags & Tape.SLOW)
        self._add(Aspect.VALUE, read, flags, None, _About("parts", title, write, drawn))

    def track(
        self,
        read: Read,
        write: Write | None = None,
        layout: Layout = "parts",
        *,
        title: str | None = None,
        flags: int = 0,
        followed: Sequence[Any] | None = None,
        drawn: Drawn | None = None,
    ) -> None:
        """Record references, and visit what they lead to. `read` gives the same ones each time.

        Args:
            followed: If given, the others are compared by identity and not looked into.
        """
        self._add(Aspect.ITEMS, read, flags, followed, _About(layout, title, write, drawn))

    def track_namespace(
        self,
        read: Read,
        write: Write | None,
        *,
        title: str,
        flags: int = 0,
        followed: Sequence[Any] | None = None,
        drawn: Drawn | None = None,
    ) -> None:
        """Like `track`, for all names of the class, or the dict of globals, that `read` gives."""
        self._add(
            Aspect.NAMESPACE, read, flags, followed, _About("attributes", title, write, drawn)
        )

    def _add(self, aspect: Aspect, read: Read, flags: int, followed: Any, about: _About) -> None:
        tape = self.snapshot.tape
        if (entry := tape.add(self.node, aspect, read, flags, followed)) < len(tape):
            self.snapshot.about[entry] = about


Visitor = Callable[[Spot, Any], None]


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


_NATIVE_WRITES: dict[Aspect, Write] = {
    Aspect.INSTANCE: _write_slots,
    Aspect.LIST: refill(list, list.extend),
    Aspect.SET: refill(set, set.update),
    Aspect.DICT: refill(dict, lambda mapping, saved: dict.update(mapping, pairs(saved))),
}
