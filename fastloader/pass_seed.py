"""The seed of the pass that the calling thread loads for.

A dataset that draws from `(seed, index)` gives the same samples in every lane and with any
number of workers, which the global generators cannot offer.
"""

import contextlib
import threading
from collections.abc import Iterator


class _Current(threading.local):
    # In [0, 2**63), and new for each pass. None outside fastloader's DataLoader.
    value: int | None = None


current = _Current()


@contextlib.contextmanager
def using(seed: int) -> Iterator[None]:
    before, current.value = current.value, seed
    try:
        yield
    finally:
        current.value = before
