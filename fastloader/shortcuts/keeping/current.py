"""Says who keeps what the calling thread loads. It imports nothing, since all loading asks it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Current(threading.local):
    keeper: Any = None


current = _Current()


@contextlib.contextmanager
def using(keeper: Any) -> Iterator[None]:
    """Meanwhile, what this thread loads is kept by that Keeper, or with None not at all."""
    outer, current.keeper = current.keeper, keeper
    try:
        yield
    finally:
        current.keeper = outer
