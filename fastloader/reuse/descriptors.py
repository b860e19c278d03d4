"""A kept fork must not hold its parent's files, locks and pipes open between passes.

So an idle worker points every inherited descriptor at the null device, and at the next pass the
parent sends back those that it still has. Only systems that fork import this.
"""

import contextlib
import fcntl
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fastloader import _core, system
from fastloader.contract.declined import Declined
from fastloader.system.posix import detach_mappings, inode_of, point_at_null


class OpenFile(NamedTuple):
    inode: tuple[int, int]
    is_regular: bool
    is_named: bool
    version: int | None  # Only of a regular file that is open for reading alone.


Table = dict[int, OpenFile]


def describe(numbers: Iterable[int]) -> Table:
    table = {}
    for number in numbers:
        try:
            status = os.fstat(number)
            is_regular, version = stat.S_ISREG(status.st_mode), None
            if is_regular and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                path = os.fsencode(system.path_of(number) or "")
                version = _core.version_of_descriptor(number, path, may_wait=True)
        except OSError:
            continue
        inode = status.st_dev, status.st_ino
        table[number] = OpenFile(inode, is_regular, is_regular and status.st_nlink > 0, version)
    return table


def offsets(table: Table, updated: Collection[int]) -> dict[int, int]:
    """In the parent: where it is in each file in which workers get a place of their own.

    Args:
        updated: Those that are open for reading and writing, and need one too.
    """
    found = {}
    for number, file in table.items():
        if file.version or number in updated:
            with contextlib.suppress(OSError):
                found[number] = os.lseek(number, 0, os.SEEK_CUR)
    return found


class ReadOn(NamedTuple):
    """A worker's note that it has read from where the parent was, without ever seeking."""

    offsets: dict[int, int]


def follow_lone_readers(table: Table, notes: Sequence[ReadOn]) -> str | None:
    """In the parent: move to where one worker alone has read, as torch's shared offset would.

    Returns why workers must be forked again, if it has moved.
    """
    reason, readers = None, Counter(number for note in notes for number in note.offsets)
    for note in notes:
        for number, offset in note.offsets.items():
            if readers[number] == 1 and _is_still_open(number, table[number]):
                os.lseek(number, offset, os.SEEK_SET)
                reason = f"a worker read on in {system.name_of(number)}"
    return reason


def _is_still_open(number: int, before: OpenFile) -> bool:
    now = describe([number]).get(number)
    if now is None or now._replace(version=before.version) != before:
        return False
    return _core.have_same_stamps(now.version or 0, before.version or 0)


def still_shared(inherited: Table) -> list[int]:
    """Lists those to send the workers back. Raises Declined if their view of a file is stale."""
    now = describe(number for number in inherited if not _core.is_own_descriptor(number))
    for number, before in inherited.items():
        after = now.get(number)
        if after == before or not before.is_regular:
            continue
        # A library may have cached what it read, and HDF5 finds its caches again by inode.
        if after and after.inode == before.inode:
            raise Declined(f"{system.name_of(number)} changed")
        if before.version or (after and after.is_named):
            raise Declined("a file that was open when the workers started has been closed")
    return [number for number, after in now.items() if after == inherited[number]]


class Inherited:
    """In a forked worker: the descriptors that came from the parent."""

    def __init__(self, table: Table, offsets: dict[int, int]) -> None:
        self._table = table
        self._held = [number for number in table if self._is_original(number, number)]
        self._inheritable = {number: os.get_inheritable(number) for number in self._held}
        self._offsets = {number: offsets[number] for number in self._held if number in offsets}
        self._may_be_mapped = [number for number in self._held if table[number].is_named]
        for number in self._offsets:
            self._install(number, number)

    def moved(self) -> dict[int, int]:
        """The offsets that differ from those at which the pass began."""
        readers = [it for it in self._offsets if it in self._held and self._is_original(it, it)]
        now = {number: os.lseek(number, 0, os.SEEK_CUR) for number in readers}
        return {number: offset for number, offset in now.items() if offset != self._offsets[number]}

    def park(self, spares_readers: bool = False) -> str | None:
        """Returns why the descriptors cannot be given back later, if so.

        Args:
            spares_readers: Keep the files that are being read, which are open apart from the
            parent.
        """
        if not all(self._is_original(number, number) for number in self._held):
            return "a worker closed a file of the parent's"
        self._offsets |= self.moved()
        detach_mappings(self._may_be_mapped)
        self._may_be_mapped = []
        spared = [number for number in self._held if spares_readers and number in self._offsets]
        is_complete = point_at_null(set(self._held).difference(spared))
        self._held = spared
        return None if is_complete else "a descriptor of the parent's lies beyond `ulimit -n`"

    def take_back(self, link: system.WorkersEnd, numbers: Sequence[int]) -> None:
        # A spare may have closed one as it started, as multiprocessing does with its own.
        null = os.stat(os.devnull)
        unheld = self._inheritable.keys() - self._held
        parked = {it for it in unheld if inode_of(it) == (null.st_dev, null.st_ino)}
        for number, received in zip(numbers, link.receive(len(numbers)), strict=True):
            if number in parked and self._is_original(number, received):
                self._install(number, received)
                self._held.append(number)
            os.close(received)

    def _is_original(self, number: int, candidate: int) -> bool:
        """Another thread of the parent's may have closed or reused the number at any time."""
        return inode_of(candidate) == self._table[number].inode

    def _install(self, number: int, source: int) -> None:
        """Open a file that is read anew, which gives it an offset of its own and none of the locks.

        The number stays, so the libraries that hold it notice nothing and keep their caches.
        """
        inheritable = self._inheritable[number]
        if number in self._offsets:
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(source, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                private = os.open(f"/proc/self/fd/{source}", flags)
                os.lseek(private, self._offsets[number], os.SEEK_SET)
                os.dup2(private, number, inheritable)
                os.close(private)
                return
        if source != number:
            os.dup2(source, number, inheritable)
