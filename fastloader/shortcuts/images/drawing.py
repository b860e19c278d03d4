"""Takes a recipe's random numbers out of generators that other threads may be drawing from too.

C++ draws from a copy of their state, and as many words are then taken from the real ones. If those
are the words that C++ had, nobody else can have got them.
"""

import sys
import threading
from collections.abc import Callable

from fastloader import _core
from fastloader.randomness.generators import GLOBALS, Generators

_ATTEMPTS = 3

Peek = Callable[[Generators], _core.Drawn]  # It draws from a copy.


class Drawer:
    """Draws for the recipes of one pass. It raises UnusualImage if it cannot."""

    def __init__(self, generators: Generators = GLOBALS) -> None:
        self.generators = generators
        self._lock = threading.Lock()

    def draw(self, peek: Peek) -> _core.Drawn:
        with self._lock:
            for _ in range(_ATTEMPTS):
                if self._take(drawn := peek(self.generators)):
                    return drawn
        raise _core.UnusualImage("another thread keeps drawing random numbers")

    def _take(self, drawn: _core.Drawn) -> bool:
        torchs, pythons = self.generators.take(*drawn.words)
        taken = int.from_bytes(torchs[-4:], sys.byteorder), int.from_bytes(pythons[-4:], "little")
        last_of_torch, last_of_python = drawn.last_words
        return taken == (last_of_torch % 2**31, last_of_python)
