"""A kept fork holds on to all that its parent had, also after the parent has freed it."""

import os
import time

from fastloader import resources

REASON = "the parent had freed memory that the workers kept alive"

_FREED_BYTES, _FREED_SHARE = 128 << 20, 1 / 8
# Higher, since a parent that trains on the CPU rewrites its whole model, whenever it forks.
_REPLACED_BYTES, _REPLACED_SHARE = 1 << 30, 1 / 3
_LOOK_AGAIN_S = 30.0


class StaleMemory:
    """Made in the parent as it forks, and asked there or in a worker."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._at_fork_bytes = resources.anonymous_bytes(self._parent) or 0
        self._looked_at = time.monotonic()
        self._faults = resources.page_faults(self._parent)

    def was_freed(self) -> bool:
        """Whether the parent has shrunk. This takes microseconds."""
        now_bytes = resources.anonymous_bytes(self._parent)
        limit_bytes = max(_FREED_BYTES, _FREED_SHARE * self._at_fork_bytes)
        return now_bytes is not None and self._at_fork_bytes - now_bytes > limit_bytes

    def was_replaced(self) -> bool:
        """Whether it shares much less than it did. Costly, so asked only when it could be so."""
        limit_bytes = max(_REPLACED_BYTES, _REPLACED_SHARE * self._at_fork_bytes)
        if self._at_fork_bytes < limit_bytes:
            return False
        faults = resources.page_faults(self._parent)
        # Huge pages take few faults, so time counts too.
        is_due = time.monotonic() - self._looked_at > _LOOK_AGAIN_S
        if not is_due and (faults - self._faults) * os.sysconf("SC_PAGE_SIZE") < limit_bytes:
            return False
        self._looked_at, self._faults = time.monotonic(), faults
        shared_bytes = resources.shared_dirty_bytes(self._parent)
        return shared_bytes is not None and self._at_fork_bytes - shared_bytes > limit_bytes
