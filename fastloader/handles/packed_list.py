"""Packs a long list so that workers read it without each getting a copy.

Reading a Python object writes to its reference count, so a forked worker that only reads a list
still copies every page of it. Here the items are bytes in one block, which nothing writes to.
"""

import array
import itertools
import mmap
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from fastloader import system
from fastloader.contract.pickles import is_pickling_for_worker, storable

T = TypeVar("T")

# A smaller list is not worth a descriptor.
_SHARED_FROM_BYTES = 1 << 20
_BLOCK_ITEMS = 1 << 14
_PICKLED = 0x80  # Every pickle starts with this byte, and no UTF-8 text does.


def _encode(item: object) -> bytes:
    if type(item) is str:
        return item.encode("utf-8", "surrogatepass")
    try:
        return pickle.dumps(item, 4)
    except Exception as error:
        raise TypeError(f"PackedList cannot hold {item!r}: it does not pickle ({error})") from error


@storable
class PackedList(Sequence[T]):
    """Holds a read-only list of anything that pickles. Each access makes a new copy of the item."""

    __slots__ = ("__weakref__", "_content", "_count", "_ends", "_file")

    def __init__(self, items: Iterable[T] = ()) -> None:
        # The content is the items end to end, then the offset of each one's start and of the end.
        file = system.unnamed_file("fastloader-list")
        ends, remaining = array.array("Q", [0]), iter(items)
        with open(file.fileno(), "w+b", closefd=False) as stream:
            while block := [_encode(item) for item in itertools.islice(remaining, _BLOCK_ITEMS)]:
                ends.extend(itertools.accumulate(map(len, block), initial=ends.pop()))
                stream.write(b"".join(block))
            stream.write(bytes(-ends[-1] % 8))
            stream.write(ends)
            if stream.tell() < _SHARED_FROM_BYTES:
                stream.seek(0)
                self._adopt(stream.read(), len(ends) - 1)
                return
        self._adopt(file, len(ends) - 1)

    def _adopt(self, source: Any, count: int) -> None:
        self._file, self._count = None, count
        self._content: bytes | mmap.mmap
        if isinstance(source, bytes):
            self._content = source
        else:
            self._file = source
            self._content = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
        self._ends = memoryview(self._content)[-8 * (count + 1) :].cast("Q")

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(*index.indices(self._count))]
        at = operator.index(index)
        at += self._count if at < 0 else 0
        if not 0 <= at < self._count:
            raise IndexError(f"index {index} is out of range for a list of {self._count} items")
        data = self._content[self._ends[at] : self._ends[at + 1]]
        if data and data[0] == _PICKLED:
            return pickle.loads(data)
        return data.decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self._count))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedList | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        shown = [*map(repr, self[:3]), *["..."] * (self._count > 3)]
        return f"PackedList([{', '.join(shown)}], length={self._count})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._file is not None and is_pickling_for_worker():
            source = system.sendable(system.handle_of(self._file.fileno()))
            return _rebuild, (type(self), source, self._count)
        return _rebuild, (type(self), self._content[:], self._count)

    def _reuse_state(self) -> tuple[object, list[object]]:
        return None, []  # It cannot change.


def _rebuild(kind: type[PackedList[Any]], source: Any, count: int) -> PackedList[Any]:
    if not isinstance(source, bytes):
        source = system.own_file(source.detach())
    packed = object.__new__(kind)
    packed._adopt(source, count)
    return packed
