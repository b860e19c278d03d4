"""Who is calling. Frameworks tell a loader little, but their frames hold what it needs.

Every use falls back to something slower or plainer when it finds no frame that it knows.
"""

import sys
from collections.abc import Iterator
from types import FrameType


def callers(limit: int) -> Iterator[tuple[str, FrameType]]:
    """The module name and frame of each caller of the function that asks, nearest first."""
    frame = sys._getframe(1).f_back
    while frame is not None and limit:
        yield frame.f_globals.get("__name__") or "", frame
        frame, limit = frame.f_back, limit - 1
