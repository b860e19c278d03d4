"""Builds the chunk index of an HDF5 dataset once, and shares it with workers."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from typing import IO, Any

import numpy as np

from fastloader import _core, system
from fastloader.contract.pickles import is_pickling_for_worker, storable
from fastloader.readers.formats import hdf5_listing
from fastloader.readers.formats.hdf5_listing import FAILED, PENDING, READY
from fastloader.readers.storage.shared_memory import SharedBlock, descriptor_allowance

MAX_CHUNKS = 1 << 27  # That is 2 GiB of table. Beyond it, h5py reads.
# Up to here, listing is about as quick as starting two workers. Beyond, a helper process does it.
QUICK_CHUNKS = 1 << 17
_SHARED_CHUNKS = 1 << 15  # A smaller table is cheaper to copy than to keep a descriptor for.
_MAX_HELPERS = 2  # A glob may bring hundreds of large files at once.

# A bare module stands in for the package, whose __init__ imports torch. The pause leaves the
# processors to the start of the workers and to the first batch, which h5py reads.
_RUN_HELPER = (
    "import sys, time, types; time.sleep(0.15); _, path, package, key, *numbers = sys.argv; "
    "sys.path[:] = path.split('\\n'); "
    "sys.modules['fastloader'] = bare = types.ModuleType('fastloader'); "
    "bare.__path__ = package.split('\\n'); "
    "from fastloader.readers.formats.hdf5_listing import serve; serve(key, *map(int, numbers))"
)


_blocks: weakref.WeakSet[SharedBlock] = weakref.WeakSet()
_helpers: set[subprocess.Popen[bytes]] = set()


@storable
class ChunkIndex:
    def __init__(self, chunk_count: int) -> None:
        self._block: SharedBlock | None = None
        if chunk_count > _SHARED_CHUNKS and len(_blocks) < descriptor_allowance():
            self._block = SharedBlock(16 * (chunk_count + 1))
            _blocks.add(self._block)
        self.table: np.ndarray = (
            self._block.core.words() if self._block else np.zeros(2 * (chunk_count + 1), np.uint64)
        )

    @property
    def is_ready(self) -> bool:
        return bool(self.table[0] == READY)

    @property
    def has_failed(self) -> bool:
        return bool(self.table[0] == FAILED)

    def start_helper(self, descriptor: int, key: str) -> bool:
        has_python = sys.executable and not getattr(sys, "frozen", False)
        if self._block is None or not has_python or len(_helpers) >= _MAX_HELPERS:
            return False
        search_path = "\n".join(entry for entry in sys.path if isinstance(entry, str))
        package = "\n".join(sys.modules["fastloader"].__path__)
        arguments = [search_path, package, key, str(os.getpid()), str(self.table.nbytes)]
        try:
            helper = system.start_with(
                (system.handle_of(descriptor), self._block.core.descriptor),
                [sys.executable, "-c", _RUN_HELPER, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        except (OSError, ValueError):
            return False
        _helpers.add(helper)
        threading.Thread(target=self._reap, args=(helper,), daemon=True).start()
        return True

    def _reap(self, helper: subprocess.Popen[bytes]) -> None:
        helper.wait()
        _helpers.discard(helper)
        if self.table[0] == PENDING:
            _core.set_table_state(self.table, FAILED)

    def __getstate__(self) -> SharedBlock | np.ndarray:
        if self._block is not None and is_pickling_for_worker():
            return self._block
        # A copy of a table that is being filled would never be finished.
        return self.table if self.is_ready else np.zeros(len(self.table), np.uint64)

    def __setstate__(self, state: SharedBlock | np.ndarray) -> None:
        self._block = state if isinstance(state, SharedBlock) else None
        self.table = state.core.words() if isinstance(state, SharedBlock) else np.array(state)

    @property
    def is_abandoned(self) -> bool:
        """Is true for a copy of an index that was not ready."""
        return self._block is None and bool(self.table[0] == PENDING)


_indexes: weakref.WeakValueDictionary[tuple[int, str], ChunkIndex] = weakref.WeakValueDictionary()


def chunk_index(dataset: Any, file: IO[bytes], version: int, chunk_count: int) -> ChunkIndex:
    index = _indexes.get((version, dataset.name))
    if index is not None:
        return index
    index = ChunkIndex(chunk_count)
    try:
        descriptor = file.fileno()
    except (OSError, AttributeError):
        descriptor = None
    # A worker may keep no thread between passes, and has nothing else to do meanwhile.
    wants_helper = chunk_count > QUICK_CHUNKS and not multiprocessing.current_process().daemon
    if descriptor is None or not wants_helper or not index.start_helper(descriptor, dataset.name):
        hdf5_listing.list_chunks(dataset, file, index.table)
    _indexes[version, dataset.name] = index
    return index
