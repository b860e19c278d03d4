"""Computes ChunkShuffleSampler's order, as a pure function of a few integers.

The chunks are shuffled and laid end to end, and each rank takes an equal stretch of that line.
A rank mixes its pieces `width` at a time: piece j is spread evenly over steps j-width+1 to j, so
one piece enters as one leaves and never all at once. Steps before the first full one and after
the last are merged into those, so that an epoch neither begins nor ends on a single chunk.

A piece gives up its samples front to back, in an order private to its chunk. What is left at any
moment is therefore a list of pieces again, which can be divided among another number of ranks.

All randomness is integer hashing, so a checkpoint does not depend on NumPy's version.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Ordering so many at once hides NumPy's overhead, and delays no batch.
_ROUND_SAMPLES = 1 << 14
_STEP_BITS = 24


def _scramble(values: np.ndarray) -> np.ndarray:
    """This is SplitMix64's output function."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _draw(key: int, counters: np.ndarray) -> np.ndarray:
    return _scramble(counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))


def _below(random: np.ndarray, bound: np.ndarray | int) -> np.ndarray:
    return (random >> np.uint64(1)).astype(np.int64) % bound


def _order_of(draws: np.ndarray) -> np.ndarray:
    """Argsorts numbers that are rarely equal, stably, in a fraction of NumPy's time."""
    order = np.argsort(draws)
    if len(tied := np.flatnonzero(np.diff(draws[order]) == 0)):
        places = np.union1d(tied, tied + 1)
        order[places] = order[places][np.lexsort((order[places], draws[order[places]]))]
    return order


def derive_key(*numbers: int) -> int:
    key = 0
    for number in numbers:
        key = int(_draw(key, np.array([(number + 1) % 2**64], np.uint64))[0])
    return key


def permute(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    rows = np.ceil(np.sqrt(sizes)).astype(np.int64)
    columns = -(-sizes // rows)
    row, column = np.divmod(positions, columns)
    for turn in range(3):  # This is a Feistel network on a grid just large enough.
        salted = keys + np.uint64(turn << 56)
        row = (row + _below(_scramble(salted + column.astype(np.uint64)), rows)) % rows
        column = (column + _below(_scramble(~salted + row.astype(np.uint64)), columns)) % columns
    moved = row * columns + column
    outside = moved >= sizes
    if outside.any():
        moved[outside] = permute(moved[outside], sizes[outside], keys[outside])
    return moved


@dataclass(frozen=True)
class Pieces:
    """Each piece is `count` samples of a chunk, from position `first` of its own order."""

    chunk: np.ndarray
    first: np.ndarray
    count: np.ndarray

    @classmethod
    def shuffled(cls, chunk_sizes: np.ndarray, key: int) -> "Pieces":
        order = _order_of(_draw(key, np.arange(len(chunk_sizes))))
        return cls(order, np.zeros_like(order), chunk_sizes[order])

    @classmethod
    def joined(cls, parts: list["Pieces"]) -> "Pieces":
        columns = zip(*((part.chunk, part.first, part.count) for part in parts), strict=True)
        return cls(*(np.concatenate(column) for column in columns))

    def shares(self, ranks: int, wanted: range) -> Iterator["Pieces"]:
        """Gives the stretches of the `wanted` ranks. Their sizes differ by one sample at most."""
        ends = np.cumsum(self.count)
        each, extra = divmod(int(ends[-1]) if len(ends) else 0, ranks)
        for rank in wanted:
            begin = rank * each + min(rank, extra)
            end = begin + each + (rank < extra)
            low = int(np.searchsorted(ends, begin, side="right"))
            part = slice(low, int(np.searchsorted(ends, end)) + 1 if end > begin else low)
            starts = ends[part] - self.count[part]
            skipped = np.maximum(begin - starts, 0)
            count = np.minimum(ends[part], end) - starts - skipped
            yield Pieces(self.chunk[part], self.first[part] + skipped, count)

    def reordered(self, key: int) -> "Pieces":
        order = _order_of(_draw(key, self.chunk))
        return Pieces(self.chunk[order], self.first[order], self.count[order])

    def without(self, taken: np.ndarray) -> "Pieces":
        left = taken < self.count
        return Pieces(self.chunk[left], (self.first + taken)[left], (self.count - taken)[left])


@dataclass(frozen=True)
class _Round:
    """Pieces from number `base` on go from `before` samples given to `after`."""

    number: int
    base: int
    before: np.ndarray
    after: np.ndarray


class Mix:
    def __init__(self, pieces: Pieces, width: int, key: int) -> None:
        self.pieces = pieces
        self.size = int(pieces.count.sum())
        self._width = max(1, min(width, len(pieces.count)))
        self._last_step = len(pieces.count) - self._width
        self._key = key
        # Without it, pieces shorter than `width` would all give their samples at the same age.
        self._dither = _draw(key, np.arange(len(pieces.count)))

    def positions(self, skip: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of (chunk, position in the chunk's own order), after the first `skip`."""
        for round_, done in self._rounds_from(skip):
            piece, given = self._order(round_)
            piece, given = piece[done:], given[done:]
            yield self.pieces.chunk[piece], self.pieces.first[piece] + given

    def left_after(self, consumed: int) -> Pieces:
        taken = self.pieces.count.copy()
        for round_, done in self._rounds_from(consumed):
            taken[round_.base :] = 0
            taken[round_.base : round_.base + len(round_.before)] = round_.before
            taken += np.bincount(self._order(round_)[0][:done], minlength=len(taken))
            break
        return self.pieces.without(taken)

    def _rounds_from(self, skip: int) -> Iterator[tuple[_Round, int]]:
        for round_ in self._rounds():
            size = int((round_.after - round_.before).sum())
            if skip < size:
                yield round_, skip
            skip = max(0, skip - size)

    def _rounds(self) -> Iterator[_Round]:
        target = min(max(_ROUND_SAMPLES, self._width), 1 << (_STEP_BITS - 1))
        ends = np.cumsum(self.pieces.count)
        step = number = 0
        while step <= self._last_step:
            stop = step + 1
            if 0 < step < self._last_step:  # The merged steps are large enough by themselves.
                reach = int(np.searchsorted(ends, ends[step - 1] + target, side="right"))
                stop = min(max(reach, stop), self._last_step)
            live = slice(step, stop + self._width - 1)
            before = self._given_before(step, live)
            amount = self._given_before(stop, live) - before
            parts = max(1, int(amount.sum()) // target) if stop == step + 1 else 1
            dither = _below(self._dither[live], parts)
            reached = before
            for part in range(1, parts + 1):
                following = before + (amount * part + dither) // parts
                yield _Round(number, step, reached, following)
                reached, number = following, number + 1
            step = stop

    def _given_before(self, step: int, live: slice) -> np.ndarray:
        count = self.pieces.count[live]
        if step == 0 or step > self._last_step:
            return count * (step > 0)
        age = step - np.arange(live.start, live.stop) + self._width - 1
        given = (count * age + _below(self._dither[live], self._width)) // self._width
        return np.clip(given, 0, count)

    def _order(self, round_: _Round) -> tuple[np.ndarray, np.ndarray]:
        """Gives each sample's piece in turn, and how many that piece gave before it."""
        amount = round_.after - round_.before
        piece = np.repeat(np.arange(len(amount)) + round_.base, amount)
        given = np.arange(len(piece)) + np.repeat(round_.after - np.cumsum(amount), amount)
        # This inverts _given_before, to find the step that gives each sample.
        due = (given + 1) * self._width - _below(self._dither[piece], self._width)
        step = np.clip(piece - self._width - (-due // self.pieces.count[piece]), 0, self._last_step)
        draws = _draw(derive_key(self._key, round_.number), np.arange(len(piece)))
        rank = (step - round_.base).astype(np.uint64) << np.uint64(64 - _STEP_BITS)
        piece = piece[_order_of(rank | (draws >> np.uint64(_STEP_BITS)))]
        in_turn = np.empty_like(given)
        count = len(piece)  # This is a stable argsort too.
        in_turn[np.sort((piece - round_.base) * count + np.arange(count)) % count] = given
        return piece, in_turn


class BlockMix(Mix):
    """Mixes `width` pieces to their end, and then the next `width`.

    It serves a cache with no room to read ahead. Chunks that enter together are decoded side by
    side, so the loop waits half as often or less.
    """

    def positions(self, skip: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block, done in self._blocks(skip):
            yield from block.positions(done)

    def left_after(self, consumed: int) -> Pieces:
        return Pieces.joined([block.left_after(done) for block, done in self._blocks(consumed)])

    def _blocks(self, consumed: int) -> Iterator[tuple[Mix, int]]:
        """Yields each block, with how many of the `consumed` samples are in it or after it."""
        chunk, first, count = self.pieces.chunk, self.pieces.first, self.pieces.count
        for start in range(0, max(1, len(count)), self._width):
            part = slice(start, start + self._width)
            pieces = Pieces(chunk[part], first[part], count[part])
            block = Mix(pieces, self._width, derive_key(self._key, start))
            yield block, consumed
            consumed = max(0, consumed - block.size)


def offsets_in_chunks(
    chunks: np.ndarray, positions: np.ndarray, chunk_sizes: np.ndarray, key: int
) -> np.ndarray:
    return permute(positions, chunk_sizes[chunks], _draw(key, chunks))


class PieceShuffle:
    """Permutes the positions within each piece of a line, as that is divided among `ranks`."""

    def __init__(self, line: Pieces, ranks: int, key: int) -> None:
        ends = np.cumsum(line.count)
        self._starts = np.empty_like(ends)
        self._starts[line.chunk] = ends - line.count
        sizes = [share.count.sum() for share in line.shares(ranks, range(ranks))]
        self._cuts = np.unique(np.concatenate([[0], ends, np.cumsum(sizes)]))
        self._key = key

    def __call__(self, chunks: np.ndarray, positions: np.ndarray) -> np.ndarray:
        places = self._starts[chunks] + positions
        piece = np.searchsorted(self._cuts, places, side="right") - 1
        within, sizes = places - self._cuts[piece], self._cuts[piece + 1] - self._cuts[piece]
        return positions - within + permute(within, sizes, _draw(self._key, piece))
