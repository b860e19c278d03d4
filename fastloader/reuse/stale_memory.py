"""A kept fork holds on to all that its parent had, also what the parent has freed or rewritten."""

import os
import time
from collections.abc import Collection

from fastloader.system import resources

REASON = "the parent had freed or rewritten memory that the workers kept alive"

_FREED_BYTES, _FREED_SHARE = 128 << 20, 1 / 8
# Higher, since a parent that trains on the CPU rewrites its whole model, whenever it forks.
_REPLACED_BYTES, _REPLACED_SHARE = 1 << 30, 1 / 3
_COPIED_BYTES, _COPIED_SHARE = 32 << 20, 1 / 32
_LOOK_AGAIN_S = 30.0


class StaleMemory:
    """Made in the parent as it forks, and asked there or in a worker."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._at_fork_bytes = resources.anonymous_bytes(self._parent) or 0
        self._limit_bytes = max(_FREED_BYTES, _FREED_SHARE * self._at_fork_bytes)
        self._forked_at = self._looked_at = time.monotonic()
        self._faults = resources.page_faults(self._parent)
        self.size_bytes = 0  # What it holds and later forks do not, as far as that was counted.

    def was_freed(self) -> bool:
        """Tells whether the parent has shrunk. This takes microseconds."""
        now_bytes = resources.anonymous_bytes(self._parent)
        return now_bytes is not None and self._at_fork_bytes - now_bytes > self._limit_bytes

    def was_replaced(self) -> bool:
        """Tells whether it shares much less than it did."""
        limit_bytes = max(_REPLACED_BYTES, _REPLACED_SHARE * self._at_fork_bytes)
        return self._unshared_bytes(limit_bytes) > limit_bytes

    def is_much(self, copied_bytes: int) -> bool:
        """For one worker to hold while it is idle."""
        return copied_bytes > max(_COPIED_BYTES, _COPIED_SHARE * self._at_fork_bytes)

    def are_too_many(self) -> bool:
        return self.size_bytes > self._limit_bytes or self.was_freed()

    def _unshared_bytes(self, least_bytes: float) -> int:
        """Looking is costly, so this is 0 unless it could be as many."""
        if self._at_fork_bytes < least_bytes:
            return 0
        faults = resources.page_faults(self._parent)
        # Huge pages take few faults, so time counts too.
        is_due = time.monotonic() - self._looked_at > _LOOK_AGAIN_S
        if not is_due and (faults - self._faults) * os.sysconf("SC_PAGE_SIZE") < least_bytes:
            return 0
        self._looked_at, self._faults = time.monotonic(), faults
        shared_bytes = resources.shared_anonymous_bytes(self._parent)
        return 0 if shared_bytes is None else self._at_fork_bytes - shared_bytes


def count_anew(forks: Collection[StaleMemory]) -> None:
    """Before another fork. They all hold what the parent has changed since the latest of them."""
    latest = max(forks, key=lambda each: each._forked_at)
    more_bytes = latest._unshared_bytes(latest._limit_bytes / 4) - latest.size_bytes
    for each in forks:
        each.size_bytes += max(0, more_bytes)
