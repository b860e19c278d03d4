"""Knows, in the loader's process, which groups of a shelf one loader has need of."""

import os
import weakref

from fastloader import _core
from fastloader.readers.storage.counters import SharedCounters
from fastloader.readers.storage.shelf import Shelf
from fastloader.shortcuts.keeping.keeper import group_named
from fastloader.stats.recorder import Recorder


def _release(pid: int, core: _core.Shelf, *groups: set[int]) -> None:
    for group in set[int]().union(*groups) if pid == os.getpid() else ():
        core.release(group, may_be_found=True)


class Claims:
    """A group that a pass did not use is released, as all are when the loader is gone."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf, self.counters = shelf, SharedCounters()
        self.core = shelf.core(self.counters)
        self.owner = int.from_bytes(os.urandom(8), "little")
        self.doubts: dict[int, str] = {}  # By group, why samples were not kept whole.
        self._earlier, self._used = set[int](), set[int]()
        weakref.finalize(
            self, _release, os.getpid(), self.core, self._earlier, self._used
        ).atexit = False

    def begin_pass(self, recorder: Recorder) -> None:
        if self._used:
            self.release(self._earlier - self._used)
            self._earlier |= self._used
            self._used.clear()
        self.shelf.begin_pass()
        recorder.kept_groups, recorder.doubts_of_samples = self._used, self.doubts
        recorder.shortcut_reads.add(self.counters)

    def release(self, groups: set[int]) -> None:
        _release(os.getpid(), self.core, groups)
        self._earlier -= groups

    def own_group(self, name: object) -> int:
        """Gives a group for native threads, as `Keeper.own_group` does for a worker."""
        self._used.add(group := group_named(self.owner, name))
        return group
