"""Shares memory with workers by descriptor, under every start method."""

import os
from typing import Any

from fastloader import _core, system


def descriptor_allowance() -> int:
    """Limits the descriptors that one kind of thing keeps open, however many files there are."""
    return min(64, max(1, system.descriptor_limit() // 16))


class SharedBlock:
    """Holds zeroed memory. Pickle it only while `is_pickling_for_worker()`."""

    def __init__(self, size_bytes: int, is_sparse: bool = False) -> None:
        self.core = _core.SharedBlock(size_bytes, is_sparse)

    @classmethod
    def on(cls, file: Any) -> "SharedBlock":
        """Maps the whole of a file that `system.meeting` can find."""
        block, number = object.__new__(cls), file.fileno()
        block.core = _core.SharedBlock.from_descriptor(number, os.fstat(number).st_size)
        return block

    def __getstate__(self) -> tuple[Any, int]:
        return system.sendable(self.core.descriptor), self.core.size_bytes

    def __setstate__(self, state: tuple[Any, int]) -> None:
        sent, size_bytes = state
        handle = sent.detach()
        try:
            self.core = _core.SharedBlock.from_descriptor(handle, size_bytes)
        finally:
            system.close_handle(handle)
