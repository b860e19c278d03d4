"""Shared memory that goes to workers by descriptor, under every start method."""

from __future__ import annotations

from typing import Any

from fastloader import _core, system


def descriptor_allowance() -> int:
    """How many descriptors one kind of thing may keep open, however many files there are."""
    return min(64, max(1, system.descriptor_limit() // 16))


class SharedBlock:
    """Zeroed memory. Pickle it only while `is_pickling_for_worker()`."""

    def __init__(self, size_bytes: int, is_sparse: bool = False) -> None:
        self.core = _core.SharedBlock(size_bytes, is_sparse)

    def __getstate__(self) -> tuple[Any, int]:
        return system.sendable(self.core.descriptor), self.core.size_bytes

    def __setstate__(self, state: tuple[Any, int]) -> None:
        sent, size_bytes = state
        handle = sent.detach()
        try:
            self.core = _core.SharedBlock.from_descriptor(handle, size_bytes)
        finally:
            system.close_handle(handle)
