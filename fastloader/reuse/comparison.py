"""Whether a new fork would be the same as the workers that a parent has: the rule under fork."""

import os
from collections.abc import Mapping

from fastloader import resources
from fastloader.reuse import unpickled
from fastloader.reuse.snapshot import Scope, Snapshot, Uncomparable
from fastloader.reuse.walk import take_snapshot

Roots = Mapping[str, object]

# What a worker costs to fork and start: some for any parent, and more for its page tables.
_FORK_S, _FORK_S_PER_GIB = 0.025, 0.012
# Each worker checks its own copy too, so beyond a few workers, more of them buy no larger budget.
_FEWEST_FORKS, _MOST_FORKS = 2, 4
_LONGEST_REST = 64  # In passes.

# For a worker to undo what it can, when the user has promised that nothing changes.
_PROMISED = Scope(0.05, refuses_libraries=False, is_lenient=True)


def fork_cost_s() -> float:
    return _FORK_S + _FORK_S_PER_GIB * (resources.anonymous_bytes(os.getpid()) or 0) / 2**30


class Original:
    """The parent's objects as workers were forked from them. Each worker has a copy of `graph`."""

    def __init__(self, graph: Snapshot) -> None:
        self.graph = graph
        self._classes: Snapshot | None = None  # Those that a pickle could name.

    def classes(self) -> Snapshot:
        self._classes = self._classes or unpickled.snapshot_classes(self.graph.user_packages)
        return self._classes

    def release(self) -> None:
        """After the fork, so that the workers start meanwhile."""
        self.classes().release()
        self.graph.release()

    def is_unchanged(self, roots: Roots, may_unpickle: bool) -> bool:
        """The quick answer, which is no also if an object was replaced by an equal one."""
        return self.graph.is_unchanged(roots) and (
            not may_unpickle or self.classes().is_unchanged({})
        )

    def change_since(self, before: "Original", may_unpickle: bool) -> str | None:
        changed = self.graph.first_difference(before.graph)
        if not changed and may_unpickle:
            changed = self.classes().first_difference(before.classes())
        return changed and f"{changed} changed"


class Examiner:
    """Takes one pool's snapshots. It rests while costly ones keep coming to nothing."""

    def __init__(self) -> None:
        self._failures = self._rest = 0
        self._last_failure = ""

    def take(self, roots: Roots, workers: int) -> Original:
        """Raises Uncomparable."""
        if self._rest:
            self._rest -= 1
            raise Uncomparable(self._last_failure)
        forks = min(max(workers, _FEWEST_FORKS), _MOST_FORKS)
        try:
            return Original(take_snapshot(roots, Scope(forks * fork_cost_s())))
        except Uncomparable as uncomparable:
            self.note_failure(str(uncomparable), uncomparable.cost_s)
            raise

    def note_success(self) -> None:
        self._failures = 0

    def note_failure(self, reason: str, cost_s: float) -> None:
        if cost_s > fork_cost_s() / 2:
            self._rest, self._last_failure = min(2**self._failures - 1, _LONGEST_REST), reason
            self._failures += 1


def take_promised(roots: Roots) -> Original:
    return Original(take_snapshot(roots, _PROMISED))


def updated_files(roots: Roots) -> set[int]:
    """The descriptors of the binary files that the roots hold open for reading and writing."""
    return take_snapshot(
        roots, Scope(0.005, refuses_libraries=False, is_lenient=True)
    ).updated_files
