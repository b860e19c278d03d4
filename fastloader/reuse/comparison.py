"""In the parent: whether a new fork would be the same as an earlier one."""

import math
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from fastloader.reuse import names, origin, settings
from fastloader.reuse.code import add_name
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import MISSING, Identity, Scope, Snapshot, Spot, Uncomparable
from fastloader.reuse.walk import raise_if_unseen, take_snapshot, walk_on
from fastloader.reuse.watch import Findings, Name
from fastloader.system import resources

Roots = Mapping[str, object]
# Asks the fork helper for `digests_of` its own copy. None if it cannot answer.
AskFork = Callable[[list[Name]], list[int] | None]

# What a worker costs to fork and start: some for any parent, and more for its page tables.
_FORK_S, _FORK_S_PER_GIB = 0.025, 0.012
# Each worker checks its own copy too, so beyond a few workers, more of them buy no larger budget.
_FEWEST_FORKS, _MOST_FORKS = 2, 4
# A node costs about 400 bytes, with the pages that recording it copies. This allows them an eighth.
_PARENTS_BYTES_A_NODE = 3200
_LONGEST_REST = 64  # In passes.
_WATCHING_A_FUNCTION_S = 100e-6

# For a worker to undo what it can, when the user has promised that nothing changes.
_PROMISED = Scope(0.05, is_lenient=True)
_GLANCE = Scope(0.005, is_lenient=True)
_NAMED = Scope(0.2, reads_code=False)


def fork_cost_s() -> float:
    return _FORK_S + _FORK_S_PER_GIB * (resources.anonymous_bytes(os.getpid()) or 0) / 2**30


def _place_of(name: Name) -> tuple[names.Namespace, str]:
    """Of a module that only the workers have imported, it matters only that it stays so."""
    namespace = names.namespace_of(name[0])
    return (namespace, name[1]) if namespace else (sys.modules, name[0])


def _snapshot_names(wanted: Iterable[Name]) -> Snapshot:
    snapshot = take_snapshot({}, _NAMED)
    snapshot.is_for_user = False
    for name in wanted:
        add_name(snapshot, *_place_of(name))
    walk_on(snapshot)
    return snapshot


def digests_of(wanted: list[Name]) -> list[int]:
    return _snapshot_names(wanted).tape.digests()


def _handlers() -> dict[int, Identity]:
    return {number: Identity(signal.getsignal(number)) for number in settings.handled_signals()}


class Original:
    """The parent as workers were forked from it. Each worker has a copy of `graph`."""

    def __init__(self, graph: Snapshot) -> None:
        self.graph = graph  # The job, and what the user's code in it names.
        self.signals: set[int] = set()  # Those whose handlers the graph covers.
        self.handlers = _handlers()
        # What else was named by the functions that ran, in the order in which it was learnt.
        self.learnt: list[tuple[list[Name], Snapshot]] = []

    def size_bytes(self) -> int:
        sharers = max(1, sum(other.graph is self.graph for other in _live_originals()))
        learnt_bytes = sum(it.tape.size_bytes for _, it in self.learnt)
        return self.graph.tape.size_bytes // sharers + learnt_bytes

    def cover(self, wanted: Mapping[Name, bool], ask_fork: AskFork | None = None) -> str | None:
        """Compare these from now on. Raises Uncomparable.

        Args:
            ask_fork: If the fork is past. Returns what has changed since.
        """
        snapshots = [self.graph, *(snapshot for _, snapshot in self.learnt)]
        keys = {name: (id(space), key) for name in wanted for space, key in [_place_of(name)]}
        missing = sorted(
            name for name in wanted if all(keys[name] not in s.names for s in snapshots)
        )
        change = None
        if missing:
            snapshots.append(snapshot := _snapshot_names(missing))
            change = ask_fork and _difference(snapshot, ask_fork(missing))
            snapshot.release()
            self.learnt.append((missing, snapshot))
        for snapshot in snapshots:
            for name, is_strict in wanted.items():
                if (entry := snapshot.names.get(keys[name])) is not None:
                    snapshot.reach(entry, is_strict)
            raise_if_unseen(snapshot)
        return change or None

    def learnt_change(self) -> str | None:
        """It also brings what was learnt up to date, for the next fork."""
        change = None
        for place, (wanted, before) in enumerate(self.learnt):
            if not before.is_unchanged({}):
                now = _snapshot_names(wanted)
                change = change or now.first_difference(before)
                now.release()
                self.learnt[place] = wanted, now
        return change and f"{change} changed"


_originals: "weakref.WeakValueDictionary[int, Original]" = weakref.WeakValueDictionary()


def _live_originals() -> list[Original]:
    return [original for reference in _originals.valuerefs() if (original := reference())]


def _share_graph(roots: Roots) -> Original | None:
    """Another loader's record of the same objects serves, for as long as they are unchanged."""
    handlers = _handlers()
    for graph, other in {it.graph: it for it in _live_originals()}.items():
        if other.handlers == handlers and not graph.unseen and graph.retake(roots):
            original = Original(graph)
            original.signals = other.signals
            return original
    return None


def _record_graph(roots: Roots, workers: int) -> Original:
    forks = min(max(workers, _FEWEST_FORKS), _MOST_FORKS)
    parent_bytes = resources.anonymous_bytes(os.getpid())
    most_nodes = math.inf if parent_bytes is None else parent_bytes / _PARENTS_BYTES_A_NODE
    original = Original(take_snapshot(roots, Scope(forks * fork_cost_s(), most_nodes)))
    _cover_handlers(original)
    return original


def _difference(snapshot: Snapshot, at_fork: list[int] | None) -> str | None:
    if at_fork is None:
        return "the fork helper could not say what the workers' libraries held"
    pairs = zip(snapshot.tape.digests(), at_fork, strict=False)
    entry = next((entry for entry, (now, then) in enumerate(pairs) if now != then), None)
    if entry is None and len(at_fork) == len(snapshot.tape):
        return None
    return f"{snapshot.entry_label(entry or 0)} changed"


class Examiner:
    """Takes one pool's snapshots. It rests while costly ones keep coming to nothing."""

    def __init__(self) -> None:
        self.names: dict[Name, bool] = {}  # All that the workers' functions have named.
        self.news: dict[Name, bool] = {}  # Those of them that are yet to be covered.
        self.functions: set[int] = set()  # Those that have run since the last fork.
        self.unseen: str | None = None
        self._failures = self._rest = 0
        self._last_failure = ""

    def hear(self, findings: Findings) -> None:
        news = {name: it for name, it in findings.names.items() if it > self.names.get(name, -1)}
        self.names |= news
        self.news |= news
        self.functions.update(findings.functions)
        self.unseen = self.unseen or findings.unseen

    def cover_news(self, original: Original, ask_fork: AskFork) -> str | None:
        """Returns why the earlier fork cannot serve for what has been named since, if so."""
        news, self.news = self.news, {}
        try:
            return self.unseen or (original.cover(news, ask_fork) if news else None)
        except Uncomparable as uncomparable:
            return str(uncomparable)

    def take(self, roots: Roots, workers: int, before: Original | None) -> Original:
        """Raises Uncomparable. What `before` has learnt must be up to date."""
        if self.unseen or self._rest:
            self._rest -= bool(self._rest)
            raise Uncomparable(self.unseen or self._last_failure)
        original = _share_graph(roots)
        try:
            original = original or _record_graph(roots, workers)
            if before and not any(snapshot.unseen for _, snapshot in before.learnt):
                original.learnt = before.learnt
            original.cover(self.names)
        except Uncomparable as uncomparable:
            if original:
                original.graph.release()
            self.note_failure(str(uncomparable), uncomparable.cost_s)
            raise
        _originals[id(original)] = original
        self.news = {}
        return original

    def note_success(self) -> None:
        self._failures = 0

    def note_failure(self, reason: str, cost_s: float) -> None:
        if cost_s + len(self.functions) * _WATCHING_A_FUNCTION_S > fork_cost_s() / 2:
            self._rest, self._last_failure = min(2**self._failures - 1, _LONGEST_REST), reason
            self._failures += 1


def _cover_handlers(original: Original) -> None:
    """A worker runs only the handlers that concern its job. Any other would act on old state."""
    graph = original.graph
    sends_signals = any(
        space == id(vars(signal)) or key in ("kill", "killpg") for space, key in graph.names
    )
    for number in sorted(settings.handled_signals()):
        if sends_signals or _shares_state(signal.getsignal(number), graph):
            original.signals.add(number)
            read = partial(lambda number, _: [signal.getsignal(number)], number)
            Spot(graph, 0).track(read, title=f"the handler of signal {number}")
            walk_on(graph)


def _shares_state(handler: object, graph: Snapshot) -> bool:
    function = getattr(handler, "func", handler)
    if origin.of_module(getattr(function, "__module__", None)) is not CodeOwner.USER:
        return False
    own = take_snapshot({"the handler": handler}, _GLANCE)
    shared = [own.tape.items(own.names[key], True)[0] for key in own.names.keys() & graph.names]
    nodes = (own.object_of(entry) for entry in range(len(own.tape)) if own.tape.node_of(entry))
    return any(map(_is_state, [*shared, *filter(graph.tape.contains, nodes)]))


def _is_state(value: object) -> bool:
    is_code = origin.members_of(value) or (callable(value) and hasattr(value, "__qualname__"))
    is_users_class = isinstance(value, type) and origin.of_class(value) is CodeOwner.USER
    return is_users_class or not (is_code or value is MISSING)


def take_promised(roots: Roots) -> Original:
    original = Original(take_snapshot(roots, _PROMISED))
    _cover_handlers(original)
    return original


def updated_files(roots: Roots) -> set[int]:
    """The descriptors of the binary files that the roots hold open for reading and writing."""
    return take_snapshot(roots, _GLANCE).updated_files
