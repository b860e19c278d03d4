"""Makes a slow storage look like a file, for the libraries that read headers and indexes."""

import errno
import io
import os
from collections import OrderedDict
from typing import Any

from fastloader import _core
from fastloader.readers.storage.stores import not_found

_BLOCK_BYTES = 16 << 10
_MAX_AHEAD_BLOCKS = 256
_KEPT_BLOCKS = 2 * _MAX_AHEAD_BLOCKS


class SlowFile(io.RawIOBase):
    """Reads further ahead for as long as the reads keep close to each other."""

    def __init__(self, storage: _core.SlowStorage, name: str) -> None:
        self.name = name
        self._storage = storage
        self._version, self._size = storage.version_and_size(os.fsencode(name))
        if not self._version:
            raise not_found(name)
        self._position = 0
        self._blocks: OrderedDict[int, bytearray] = OrderedDict()
        self._fetched = range(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        size = max(0, min(len(view), self._size - self._position))
        done = 0
        if size > _BLOCK_BYTES:
            view[:size], done = self._fetch(self._position, size), size
        while done < size:
            number, within = divmod(self._position + done, _BLOCK_BYTES)
            part = self._block(number)[within : within + size - done]
            view[done : done + len(part)] = part
            done += len(part)
        self._position += size
        return size

    def _fetch(self, offset: int, size: int) -> bytearray:
        return self._storage.read_bytes(os.fsencode(self.name), self._version, offset, size)

    def _block(self, number: int) -> bytearray:
        if number not in self._blocks:
            last = self._fetched
            is_near = last.stop <= number <= last.stop + len(last)
            count = min(2 * len(last), _MAX_AHEAD_BLOCKS) if is_near and last else 1
            self._fetched = range(number, number + count)
            offset = number * _BLOCK_BYTES
            data = self._fetch(offset, min(count * _BLOCK_BYTES, self._size - offset))
            for step, start in enumerate(range(0, len(data), _BLOCK_BYTES)):
                self._blocks[number + step] = data[start : start + _BLOCK_BYTES]
        self._blocks.move_to_end(number)
        while len(self._blocks) > _KEPT_BLOCKS:
            self._blocks.popitem(last=False)
        return self._blocks[number]
