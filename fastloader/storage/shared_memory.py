"""Shared memory that goes to workers by descriptor, under every start method."""

from __future__ import annotations

import multiprocessing.context
import multiprocessing.reduction
import os
import resource
from typing import Any

from fastloader import _core


def is_pickling_for_worker() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


def descriptor_allowance() -> int:
    """How many descriptors one kind of thing may keep open, however many files there are."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 64 if limit == resource.RLIM_INFINITY else min(64, max(1, limit // 16))


class SharedBlock:
    """Zeroed memory. Pickle it only while `is_pickling_for_worker()`."""

    def __init__(self, size_bytes: int) -> None:
        self.core = _core.SharedBlock(size_bytes)

    def __getstate__(self) -> Any:
        return multiprocessing.reduction.DupFd(self.core.descriptor)

    def __setstate__(self, sent: Any) -> None:
        descriptor = sent.detach()
        try:
            self.core = _core.SharedBlock.from_descriptor(descriptor)
        finally:
            os.close(descriptor)
