"""ChunkShuffleSampler's order for a cache that has no room to read ahead.

There, chunks that enter one at a time are also decoded one at a time, each while the loop waits.
Chunks that enter together are decoded side by side, so the loop waits half as often or less.
"""

from collections.abc import Iterator

import numpy as np

from fastloader.readers.sampling.order import Mix, Pieces, derive_key


class BlockMix(Mix):
    """Mixes `width` pieces to their end, and then the next `width`."""

    def positions(self, skip: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block, done in self._blocks(skip):
            yield from block.positions(done)

    def left_after(self, consumed: int) -> Pieces:
        return Pieces.joined([block.left_after(done) for block, done in self._blocks(consumed)])

    def _blocks(self, consumed: int) -> Iterator[tuple[Mix, int]]:
        """Each block, with how many of the first `consumed` samples are in it or after it."""
        chunk, first, count = self.pieces.chunk, self.pieces.first, self.pieces.count
        for start in range(0, max(1, len(count)), self._width):
            part = slice(start, start + self._width)
            pieces = Pieces(chunk[part], first[part], count[part])
            block = Mix(pieces, self._width, derive_key(self._key, start))
            yield block, consumed
            consumed = max(0, consumed - block.size)
