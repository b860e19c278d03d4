"""Notices changes to a dataset that persistent workers, with their old copy, will not see."""

from typing import Any

from fastloader.reuse.snapshot import Scope, Snapshot
from fastloader.reuse.walk import take_snapshot

# Enough to notice `dataset.epoch = 3`.
_GLANCE = Scope(0.0005, follows_code=False, is_lenient=True, minds_files=False)


class ChangeWatch:
    def __init__(self, dataset: Any) -> None:
        self._roots = {"dataset": dataset}
        self._before: Snapshot | None = take_snapshot(self._roots, _GLANCE)
        self._before.release()

    def warning(self) -> str | None:
        if self._before is None or self._before.is_unchanged(self._roots):
            return None
        changed = take_snapshot(self._roots, _GLANCE).first_difference(self._before)
        if not changed:
            return None
        self._before = None
        return (
            f"{changed} has changed, but with persistent_workers=True the workers keep the dataset "
            "that they started with. Leave persistent_workers off: workers are kept anyway, and "
            "see changes."
        )
