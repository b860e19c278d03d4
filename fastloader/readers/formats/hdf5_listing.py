"""Lists the chunks of an HDF5 dataset into a chunk table (see csrc/sources/arrays/chunk_map.h).

A helper process does it for large indexes: HDF5 takes a global lock for the whole listing. So this
file imports nothing that would bring torch and its seconds of start-up.
"""

import os
from typing import IO, Any

import numpy as np

from fastloader import _core, system

PENDING, READY, FAILED = 0, 1, 2
_SIZE_MASK = (1 << 48) - 1


def _agrees_with_library(dataset: Any, file: IO[bytes], table: np.ndarray) -> bool:
    """Compares a few chunks, since some versions of HDF5 leave out the user block."""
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


def list_chunks(dataset: Any, file: IO[bytes], table: np.ndarray) -> None:
    """Fills a zeroed table and sets its state. `file` has the bytes of the dataset's file."""
    import h5py

    state = FAILED
    try:
        filters = dataset.id.get_create_plist().get_nfilters()
        library = os.fsencode(h5py.defs.__file__)  # In every build, this module links libhdf5.
        with h5py._objects.phil:
            is_listed = _core.list_hdf5_chunks(
                library, dataset.id.id, dataset.shape, dataset.chunks, filters, table
            )
        if is_listed and _agrees_with_library(dataset, file, table):
            state = READY
    finally:
        _core.set_table_state(table, state)


def serve(key: str, parent: int, table_bytes: int, file_handle: int, table_handle: int) -> None:
    import h5py

    _core.exit_with(parent)
    table = _core.SharedBlock.from_descriptor(table_handle, table_bytes).words()
    source = system.own_file(file_handle)
    with system.read_apart(source.fileno()) as file, h5py.File(file, "r") as opened:
        list_chunks(opened[key], file, table)
    system.exit_at_once()
