"""Decides what a RecordDataset takes of each record, and makes the sample of that."""

import operator
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader._core import ColumnEncoding
from fastloader.contract.pickles import storable
from fastloader.readers.formats.mds_encodings import Encoding, parse_encoding
from fastloader.readers.formats.part import numpy_dtype
from fastloader.readers.formats.record_file import StoredColumn, alternatives

_MAX_EXTENT = 2**62


@storable
@dataclass(frozen=True)
class Selection:
    columns: tuple[str, ...] | None
    dtype: np.dtype | None
    shape: tuple[int, ...] | None
    window: int | dict[str, int] | None
    allow_pickle: bool
    skip_incomplete: bool = False

    @classmethod
    def of(
        cls, columns: Any, dtype: Any, shape: Any, window: Any, allow_pickle: Any, skips: Any
    ) -> "Selection":
        for name, value in (("allow_pickle", allow_pickle), ("skip_incomplete", skips)):
            if not isinstance(value, bool | np.bool_):
                raise TypeError(f"{name} must be True or False, but is {value!r}.")
        if dtype is None and shape is not None:
            raise ValueError(f"shape={shape!r} needs a dtype too.")
        return cls(
            None if columns is None else _checked_columns(columns),
            None if dtype is None else _checked_dtype(dtype),
            None if dtype is None else _checked_shape(-1 if shape is None else shape),
            None if window is None else _checked_window(window),
            bool(allow_pickle),
            bool(skips),
        )


def _checked_columns(columns: Any) -> tuple[str, ...]:
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str)
    names = list(columns) if is_list else [columns]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"columns must name at least one column, but is {columns!r}.")
    # The order of a set differs between processes.
    return tuple(dict.fromkeys(sorted(names) if isinstance(columns, set | frozenset) else names))


def _checked_dtype(dtype: Any) -> np.dtype:
    checked = numpy_dtype(dtype)
    if checked.hasobject or checked.itemsize == 0 or checked.subdtype:
        raise ValueError(f"dtype must be one of plain elements of a fixed size, not {checked}.")
    return checked


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be integers, but is {shape!r}.") from None
    if extents.count(-1) > 1 or not all(-1 <= n < _MAX_EXTENT and n != 0 for n in extents):
        raise ValueError(f"shape must be positive extents and at most one -1, but is {shape!r}.")
    return extents


def _checked_window(window: Any) -> int | dict[str, int]:
    def length(value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"random_window must be an integer or a dict of them, not {window!r}.")
        if not 0 < value < _MAX_EXTENT:
            raise ValueError(f"random_window must be positive, but is {window!r}.")
        return operator.index(value)

    if not isinstance(window, Mapping):
        return length(window)
    if not window:
        raise ValueError("random_window={} names no column. Use None for whole records.")
    return {name: length(value) for name, value in window.items()}


@dataclass(frozen=True)
class Column:
    name: str
    position: int
    encoding: Encoding
    window: int  # Zero means all of it.

    @property
    def description(self) -> str:
        return f"column {self.name!r}" if self.name else "a record"


class SampleMaker:
    """Makes samples for shards with one set of columns. `stored` is None for ArrayRecord."""

    def __init__(
        self, selection: Selection, stored: tuple[StoredColumn, ...] | None, source: str
    ) -> None:
        self._selection = selection
        self.is_dict = stored is not None
        try:
            self.columns = self._named_columns(stored) if stored else [self._only_column()]
        except ValueError as error:
            raise ValueError(f"Cannot read {source!r}: {error}.") from None
        self._longest_window = max(column.window for column in self.columns)
        self.core = _core.RecordSchema(
            [column.size for column in stored or ()], list(map(_core_column, self.columns))
        )

    def _only_column(self) -> Column:
        selection, window = self._selection, self._selection.window
        if selection.columns is not None or isinstance(window, dict):
            raise ValueError("an ArrayRecord has no columns to name")
        if selection.dtype is None or selection.shape is None:
            if window:
                raise ValueError("random_window needs the records' dtype and shape")
            return Column("", 0, Encoding(ColumnEncoding.BYTES), 0)
        if window and not selection.shape:
            raise ValueError("random_window needs a shape of at least one axis")
        encoding = Encoding(ColumnEncoding.BARE_ARRAY, None, selection.dtype, selection.shape)
        return Column("", 0, encoding, window or 0)

    def _named_columns(self, stored: tuple[StoredColumn, ...]) -> list[Column]:
        selection, window = self._selection, self._selection.window
        if selection.dtype is not None:
            raise ValueError("dtype and shape are for ArrayRecord, and these records have columns")
        positions = {column.name: position for position, column in enumerate(stored)}
        names = selection.columns or tuple(positions)
        for name in (*names, *(window if isinstance(window, dict) else ())):
            if not alternatives(name, positions):
                raise ValueError(f"it has no column {name!r}, only {list(positions)}")
            if name not in names:
                raise ValueError(f"random_window names {name!r}, which columns= leaves out")
        places = {name: positions[alternatives(name, positions)[0]] for name in names}
        columns = [self._named_column(stored[at]._replace(name=n), at) for n, at in places.items()]
        if window and not any(column.window for column in columns):
            raise ValueError(f"random_window needs an array column, and none of {names} is one")
        return columns

    def _named_column(self, stored: StoredColumn, position: int) -> Column:
        encoding, window = parse_encoding(stored.encoding), self._selection.window
        described = f"column {stored.name!r} has the encoding {stored.encoding!r}"
        if encoding is None:
            raise ValueError(f"{described}, which is not standard. Leave it out with columns=")
        if (encoding.fixed_bytes or 0) >= 2**32:
            raise ValueError(f"{described}, which is larger than a shard can be")
        if stored.size and encoding.fixed_bytes not in (None, stored.size):
            raise ValueError(f"{described}, but a size of {stored.size} bytes")
        if not isinstance(window, dict):
            return Column(stored.name, position, encoding, (window or 0) * encoding.may_be_array)
        if stored.name in window and not (encoding.may_be_array or encoding.is_sequence):
            raise ValueError(f"{described}, which has no axis for random_window")
        return Column(stored.name, position, encoding, window.get(stored.name, 0))

    def make(self, found: list[tuple[Any, ...]], draw: int, steps: int) -> Any:
        """Makes a sample of what `RecordReader.read` found. Errors do not name the record."""
        values, uncut = {}, []
        for column, parts in zip(self.columns, found, strict=True):
            values[column.name] = self._value(column, parts)
            if column.window and not is_plain_array(parts, min_axes=1):
                uncut.append(column)
        if uncut:
            self._cut_windows(values, uncut, draw, steps)
        return values if self.is_dict else values[""]

    def _value(self, column: Column, parts: tuple[Any, ...]) -> Any:
        encoding = column.encoding
        is_pickle = encoding.layout is ColumnEncoding.PICKLE and len(parts) == 2
        if is_pickle and not self._selection.allow_pickle:
            why = f" ({parts[1]})" if parts[1] else ""
            raise ValueError(
                f"column {column.name!r}: it is a pickle, and not of a plain NumPy array{why}. "
                "Loading it can run any code: pass allow_pickle=True if you trust the file, or "
                "leave it out with columns="
            )
        try:
            if encoding.layout is ColumnEncoding.BARE_ARRAY:
                # Not by the dtype's name, which does not give a structured type back.
                value: Any = np.ndarray(parts[2], encoding.dtype, parts[0])
            elif len(parts) > 2:
                value = _build_array(*parts)
            elif is_pickle:
                value = pickle.loads(parts[0])
            else:
                value = parts[0]
            return value if encoding.finish is None else encoding.finish(value)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"column {column.name!r} does not decode ({cause})") from error

    def _cut_windows(
        self, values: dict[str, Any], uncut: list[Column], draw: int, steps: int
    ) -> None:
        """Cuts values that were read whole, by the rule of csrc/sources/records/columns.cpp."""
        is_named = isinstance(self._selection.window, dict)
        for column in uncut:
            value = values[column.name]
            is_array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0
            if not is_array and not is_named:
                continue
            if not is_array and not isinstance(value, list | tuple):
                raise ValueError(
                    f"column {column.name!r} is a {type(value).__name__} with no axis for "
                    "random_window"
                )
            if steps not in (-1, len(value)):
                raise ValueError(
                    f"the windowed columns differ in length: column {column.name!r} has "
                    f"{len(value)} steps and another has {steps}. Name those to window with "
                    "random_window={column: n}"
                )
            if (steps := len(value)) < self._longest_window:
                raise ValueError(
                    f"column {column.name!r} has {steps} steps, so it is shorter than the "
                    f"random_window of {self._longest_window}"
                )
            start = draw % (steps - self._longest_window + 1)
            window: Any = value[start : start + column.window]
            if is_array:  # A view would keep the whole episode alive.
                window = window.clone() if torch.is_tensor(window) else window.copy()
            values[column.name] = window
        if steps < 0:
            raise ValueError("random_window needs an array column, and it has none")


def is_plain_array(parts: tuple[Any, ...], *, min_axes: int = 0) -> bool:
    if len(parts) == 2:
        return False
    _, _, shape, axes, is_latin1, _ = parts
    return len(shape) >= min_axes and not axes and not is_latin1


def _core_column(column: Column) -> _core.RecordColumn:
    encoding = column.encoding
    return _core.RecordColumn(
        column.name.encode(errors="backslashreplace").decode(),
        column.position,
        encoding.layout,
        encoding.dtype.str,
        encoding.dtype.itemsize,
        encoding.shape,
        column.window,
    )


def _build_array(
    data: np.ndarray,
    dtype: str,
    shape: list[int],
    axes: list[int],
    is_latin1: bool,
    to_native_order: bool,
) -> np.ndarray:
    if is_latin1:
        data = np.frombuffer(bytearray(data.tobytes().decode(), "latin1"), np.uint8)
        array = data.view(dtype).reshape(shape)
    else:
        array = np.ndarray(shape, dtype, data)
    if to_native_order and dtype[0] == ">":
        array = array.astype(array.dtype.newbyteorder("="))
    return array.transpose(axes) if axes else array
