"""Guesses which files a sample will open, from the lists and tables that its dataset holds.

It runs none of the user's code. A wrong guess costs a read, and cannot change a sample.
"""

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from fastloader.handles.packed_list import PackedList
from fastloader.survey.holdings import types_in
from fastloader.survey.reachable import attributes_of, reachable
from fastloader.survey.wrappers import as_rows, unwrap

_LISTS = (list, tuple, range, np.ndarray, PackedList)
_MOST_OBJECTS, _MOST_ITEMS, _MOST_COLUMNS, _MOST_ROWS = 64, 8, 128, 128
_MOST_PIECES, _MOST_TRIES, _MOST_WRAPPERS = 4, 16, 8
_SHORTEST_TWICE = 3  # A shorter text that stands twice in a path does so by chance.
# A mask or a caption is often named after these parts of its image's path.
_PARTS: list[Callable[[Any], str]] = [
    lambda path: os.path.splitext(path)[0],
    lambda path: os.path.splitext(os.path.basename(path))[0],
    lambda path: os.path.basename(os.path.dirname(path)),
]
_FILE_NAME = re.compile(r"[^\n]+\.\w{1,8}")


class Share(NamedTuple):
    """Lists the samples of a batch that one dataset has."""

    dataset: Any
    rows: list[int]
    places: list[int]


def shares_of(dataset: Any, indices: Any) -> list[Share]:
    """Raises TypeError or LookupError for indices that it cannot follow."""
    rows = as_rows(indices)
    return list(_split(dataset, rows, np.arange(len(rows)), _MOST_WRAPPERS))


def _split(dataset: Any, rows: np.ndarray, places: Any, depth: int) -> Iterator[Share]:
    nest = unwrap(dataset)
    if not {type(it.chosen) for it in nest.all()} <= {*_LISTS, torch.Tensor, type(None)}:
        raise TypeError("a Subset's indices are not a list or an array")
    for leaf, own_rows, own_places in nest.split(rows, places):
        # A class that only adds a transform to a Subset passes its index on.
        inner = [it for _, it in attributes_of(leaf) if type(it) in (Subset, ConcatDataset)]
        if len(inner) == 1 and depth:
            yield from _split(inner[0], own_rows, own_places, depth - 1)
        else:
            yield Share(leaf, own_rows.tolist(), np.asarray(own_places).tolist())


def _is_path(value: object) -> bool:
    is_pathlibs = issubclass(type(value), PurePath) and type(value).__module__.startswith("pathlib")
    return is_pathlibs or type(value) in (str, np.str_)


class _Column(NamedTuple):
    table: Any
    key: Any = None  # It is the place in each row, unless a row is a single value.
    part: Callable[[Any], str] = str  # It gives what counts of a path.
    width: int = 0  # Zeros pad a number to this.

    def texts(self, rows: list[int]) -> list[str]:
        """A row that has no such value gives an empty text."""
        try:
            if type(self.table) not in _LISTS:
                cells = self.table.iloc[rows if self.key is None else (rows, self.key)].tolist()
            else:
                cells = [self._cell(self.table[row]) for row in rows]
        except LookupError:
            return [""] * len(rows)
        return [*map(self._text, cells)]

    def _cell(self, row: Any) -> Any:
        if self.key is None:
            return row
        return row[self.key] if self.key in _keys_of(row) else None

    def _text(self, cell: Any) -> str:
        if _is_path(cell):
            return self.part(cell)
        is_number = type(cell) is int or issubclass(type(cell), np.integer)
        return str(cell).zfill(self.width) if is_number else ""


def _keys_of(row: Any) -> Any:
    if type(row) is dict:
        return row
    is_flat = type(row) in (list, tuple) or (type(row) is np.ndarray and row.ndim == 1)
    is_named = issubclass(type(row), tuple) and type(row).__getitem__ is tuple.__getitem__
    return range(len(row)) if is_flat or is_named else ()


def _columns_of(dataset: Any, row: int) -> Iterator[_Column]:
    tables = types_in("pandas", "DataFrame", "Series")
    holders = (list, tuple, np.ndarray, PackedList, *tables)
    for found in reachable({"dataset": dataset}, _MOST_OBJECTS, _MOST_ITEMS, leaves=holders):
        table = found.value
        if type(table) not in (*_LISTS, *tables) or not getattr(table, "ndim", 1):
            continue
        if row < len(table) and type(table) in tables:
            keys: Any = range(table.shape[1]) if table.ndim == 2 else [None]
            yield from (_Column(table, key) for key in keys)
        elif row < len(table):
            keys = list(itertools.islice(_keys_of(table[row]), 4 * _MOST_ITEMS)) or [None]
            yield from (_Column(table, key) for key in keys)
    yield _Column(range(sys.maxsize))


class Pattern(NamedTuple):
    """Spells a sample's path, as fixed texts with values of its row between them."""

    pieces: tuple[str | _Column, ...]

    def paths(self, rows: list[int]) -> list[str]:
        texts = ([it] * len(rows) if isinstance(it, str) else it.texts(rows) for it in self.pieces)
        return ["".join(each) for each in zip(*texts, strict=True)]


class _Piece(NamedTuple):
    start: int
    end: int
    column: _Column


def _weight(piece: _Piece) -> float:
    """A sample's index counts a little less, since it may equal another sample's number."""
    return (piece.end - piece.start) ** 2 - (type(piece.column.table) is range) / 2


def _pieces_in(path: str, cells: list[tuple[_Column, str]]) -> list[_Piece]:
    """Finds the longest values of one row that stand in a path, apart from each other."""
    pieces, met = list[_Piece](), set[str]()
    for column, text in sorted(cells, key=lambda cell: -len(cell[1])):
        if len(text) < _SHORTEST_TWICE and text in met:
            continue
        met.add(text)
        end = len(path)
        while text and (start := path.rfind(text, 0, end)) >= 0:
            end, padded = start + len(text), column
            if text.isdigit() and len(before := path[:start].rstrip("0")) < start:
                start, padded = len(before), column._replace(width=end - len(before))
            if all(end <= it.start or it.end <= start for it in pieces):
                pieces.append(_Piece(start, end, padded))
                break
            end -= 1
    return pieces[:_MOST_PIECES]


def _patterns_of(path: str, pieces: list[_Piece]) -> Iterator[Pattern]:
    """A short value may stand in a path by chance, so those are left out in turn."""
    for count in range(len(pieces), 0, -1):
        for chosen in itertools.combinations(pieces, count):
            parts, at = list[str | _Column](), 0
            for start, end, column in sorted(chosen, key=lambda it: it.start):
                parts, at = [*parts, path[at:start], column], end
            yield Pattern((*parts, path[at:]))


def pattern_of(path: str, share: Share) -> Pattern | None:
    """Finds how the dataset came by a path that one of these samples has opened."""
    rows = share.rows[:_MOST_ROWS]
    columns = list(itertools.islice(_columns_of(share.dataset, max(rows)), _MOST_COLUMNS))
    columns += [column._replace(part=part) for part in _PARTS for column in columns]
    by_row = zip(*(column.texts(rows) for column in columns), strict=True)
    found = [
        _pieces_in(path, [it for it in zip(columns, texts, strict=True) if it[1] in path])
        for texts in by_row
    ]
    own = max(range(len(rows)), key=lambda place: sum(map(_weight, found[place])))
    return next((it for it in _patterns_of(path, found[own]) if _fits(it, rows, own)), None)


def _fits(pattern: Pattern, rows: list[int], own: int) -> bool:
    """It must tell most samples apart, and lead to a file wherever one of its values differs."""
    paths = pattern.paths(rows)
    if 2 * len({*paths}) <= len({*rows}):
        return False
    for texts in (it.texts(rows) for it in pattern.pieces if not isinstance(it, str)):
        others = [path for path, text in zip(paths, texts, strict=True) if text != texts[own]]
        if others and 2 * sum(map(os.path.isfile, others[:3])) < len(others[:3]):
            return False
    return True


def likely_pattern(share: Share) -> Pattern | None:
    """Looks for file names, and a folder that has them, where no sample was seen to open one."""
    rows = share.rows[:2]
    folders = [str(it) for _, it in attributes_of(share.dataset) if _is_path(it)]
    patterns = (
        Pattern((os.path.join(folder, "") if folder else "", column))
        for column in itertools.islice(_columns_of(share.dataset, max(rows)), _MOST_COLUMNS)
        if _FILE_NAME.fullmatch(column.texts(rows[:1])[0])
        for folder in ["", *folders]
    )
    tried = itertools.islice(patterns, _MOST_TRIES)
    return next(
        (pattern for pattern in tried if any(map(os.path.isfile, pattern.paths(rows)))), None
    )
