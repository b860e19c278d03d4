"""Notices changes to a dataset that persistent workers, with their old copy, will not see."""

from typing import Any

from fastloader.reuse import snapshot
from fastloader.reuse.walk import take_snapshot


class ChangeWatch:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._before: snapshot.Fingerprint | None = self._glance()

    def warning(self) -> str | None:
        changed = self._before and snapshot.first_difference(self._before, self._glance())
        if not changed:
            return None
        self._before = None
        return (
            f"{changed} has changed, but with persistent_workers=True the workers keep the dataset "
            "that they started with. Leave persistent_workers off: workers are kept anyway, and "
            "see changes."
        )

    def _glance(self) -> snapshot.Fingerprint:
        return take_snapshot({"dataset": self._dataset}, snapshot.GLANCE).fingerprint
