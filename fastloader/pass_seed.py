"""The seed of the pass that the calling thread loads for.

A dataset that draws from `(seed, index)` gives the same samples in every lane and with any
number of workers, which the global generators cannot offer.
"""

import threading


class _Current(threading.local):
    # In [0, 2**63), and new for each pass. None outside fastloader's DataLoader.
    value: int | None = None


current = _Current()
