"""Lists the chunks of an HDF5 dataset into a chunk table (see csrc/read/chunk_map.h).

This file also runs as a program, for large indexes: HDF5 takes a global lock for the whole
listing. It imports nothing of fastloader, which would bring torch and its seconds of start-up.
"""

from __future__ import annotations

import importlib.util
import io
import mmap
import os
import sys
import threading
import time
from typing import IO, Any

import numpy as np

PENDING, READY, FAILED = 0, 1, 2
_SIZE_MASK = (1 << 48) - 1


class PositionalFile(io.RawIOBase):
    """Reads through a descriptor that is somebody else's, without moving its offset."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position = descriptor, 0

    def fileno(self) -> int:
        return self._descriptor

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += (
                os.fstat(self._descriptor).st_size if whence == os.SEEK_END else self._position
            )
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count


def _agrees_with_library(dataset: Any, file: IO[bytes], table: np.ndarray) -> bool:
    """Compare a few chunks: some versions of HDF5 list offsets without the user block."""
    entries = table[2:].reshape(-1, 2)
    written = np.flatnonzero(entries[:, 1])
    grid = [-(-length // step) for length, step in zip(dataset.shape, dataset.chunks, strict=True)]
    for number in {*written[:1], *written[-1:]}:
        offset, size = int(entries[number, 0]), int(entries[number, 1]) & _SIZE_MASK
        if size > 1 << 18 and not dataset.file.userblock_size:
            continue
        start = np.multiply(np.unravel_index(number, grid), dataset.chunks)
        try:
            _, expected = dataset.id.read_direct_chunk(tuple(map(int, start)))
        except (OSError, RuntimeError, ValueError):
            return False
        file.seek(offset)
        if file.read(size) != expected:
            return False
    return True


def list_chunks(core: Any, dataset: Any, file: IO[bytes], table: np.ndarray) -> None:
    """Fill a zeroed table and set its state. `file` has the bytes of the dataset's file."""
    import h5py

    state = FAILED
    try:
        filters = dataset.id.get_create_plist().get_nfilters()
        library = os.fsencode(h5py.defs.__file__)  # In every build, this module links libhdf5.
        with h5py._objects.phil:
            is_listed = core.list_hdf5_chunks(
                library, dataset.id.id, dataset.shape, dataset.chunks, filters, table
            )
        if is_listed and _agrees_with_library(dataset, file, table):
            state = READY
    finally:
        core.set_table_state(table, state)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _main(extension: str, key: str, parent: int, descriptor: int, table_descriptor: int) -> None:
    import h5py

    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    spec = importlib.util.spec_from_file_location("_core", extension)
    assert spec is not None
    core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)  # type: ignore[union-attr]
    table = np.frombuffer(mmap.mmap(table_descriptor, 0), np.uint64)
    file: Any = PositionalFile(descriptor)
    with h5py.File(file, "r") as opened:
        list_chunks(core, opened[key], file, table)


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
    os._exit(0)
