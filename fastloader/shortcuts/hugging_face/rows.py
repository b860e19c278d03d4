"""A batch's rows as columns, and the tensors, arrays and samples that are made of them."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from fastloader import _core
from fastloader.contract.declined import Declined, decline_if
from fastloader.pool.job import Allocate
from fastloader.transport.stacking import empty_tensor

# Types of numbers go by Arrow's letters, as they do in C++.
BOOL, INT64, FLOAT32, FLOAT64 = "b", "l", "f", "g"
TORCH_TYPES = {BOOL: torch.bool, INT64: torch.int64, FLOAT32: torch.float32, FLOAT64: torch.float64}
NUMPY_TYPES = {BOOL: np.bool_, INT64: np.int64, FLOAT32: np.float32, FLOAT64: np.float64}
PYTHON = "python"
# For rows of more items than this, one more copy costs as much as the library's formatting does.
_LONG_ROW = 16_384


class Column(NamedTuple):
    name: str
    format: str  # The dataset gives its values in this one: "python", "torch" or "numpy".
    is_text: bool  # Each value is one string.
    row_count: int
    holder: Any  # It has the methods of `_core.ArrowRows`, which know the column by its key.
    key: Any

    def cells(self) -> _core.Cells:
        return self._found(self.holder.cells(self.key))

    def objects(self) -> list[Any]:
        return self._found(self.holder.objects(self.key))

    def _found(self, values: Any) -> Any:
        if values is None:
            raise Declined(f"the column {self.name!r} has a null, or a value that is not plain")
        return values


Rows = dict[str, Column]


class Source(Protocol):
    """Has the rows that some keys stand for, and can also give them in its library's way."""

    layout: object  # It describes the columns of the latest rows, and can be hashed.

    def rows(self, keys: Any) -> Rows: ...

    def librarys_samples(self, keys: Any) -> list[Any]: ...


class ReadySamples:
    """Is the source for samples that Python has made already. They are their own keys."""

    layout: object = None

    class _Holder(list[Any]):
        def objects(self, name: str) -> list[Any]:
            return [sample[name] for sample in self]

        def cells(self, name: str) -> _core.Cells | None:
            return _core.cells_of(self.objects(name))

    def rows(self, keys: Any) -> Rows:
        first = keys[0] if type(keys) is list and keys else None
        if first is None or any(type(it) is not dict or it.keys() != first.keys() for it in keys):
            raise Declined("the samples are not dicts with the same keys")
        holder, self.layout = self._Holder(keys), tuple(first)
        return {
            name: Column(name, PYTHON, type(value) is str, len(keys), holder, name)
            for name, value in first.items()
        }

    def librarys_samples(self, keys: Any) -> list[Any]:
        return list(keys)


def widened(cells: _core.Cells, real: str) -> str:
    """Returns the type of number that the libraries make of these, given the one for floats."""
    number = cells.number
    return real if number in (FLOAT32, FLOAT64) else BOOL if number == BOOL else INT64


class Writer(NamedTuple):
    """Writes columns into new tensors, or into NumPy arrays if it has no `allocate`."""

    allocate: Allocate | None

    def real_for_lists(self) -> str:
        """Returns the type of number that Python's floats become."""
        if self.allocate is None or (default := torch.get_default_dtype()) is torch.float64:
            return FLOAT64
        decline_if(None if default is torch.float32 else f"torch's default dtype is {default}")
        return FLOAT32

    def stacked(self, column: Column, cells: _core.Cells, number: str) -> Any:
        if (shape := cells.shape) is None:
            raise Declined(f"the lists in the column {column.name!r} differ in length")
        # The dtype that a library gives to nothing at all depends on its version.
        if not math.prod(shape):
            raise Declined(f"the lists in the column {column.name!r} are empty")
        return self.written(column, cells, number, (column.row_count, *shape))

    def padded(
        self, column: Column, cells: _core.Cells, width: int, value: Any, is_left: bool
    ) -> Any:
        is_flat = cells.shape is None or len(cells.shape) == 1
        if not is_flat or widened(cells, FLOAT32) != INT64 or not width:
            raise Declined(f"the column {column.name!r} does not hold lists of integers")
        if type(value) is not int or value.bit_length() > 63:
            raise Declined(f"the column {column.name!r} is not padded with a plain integer")
        return self.written(column, cells, INT64, (column.row_count, width), width, value, is_left)

    def written(
        self, column: Column, cells: _core.Cells, number: str, shape: tuple[int, ...], *padding: Any
    ) -> Any:
        out: Any
        if self.allocate is None:
            address = (out := np.empty(shape, NUMPY_TYPES[number])).ctypes.data
        else:
            address = (out := self.allocate(shape, TORCH_TYPES[number])).data_ptr()
        if not cells.write(address, out.nbytes, number, *padding):
            raise Declined(f"a value in the column {column.name!r} is too long or too large")
        return out


def values_of(column: Column, stands_alone: bool = False) -> Any:
    """Gives each row's value as the dataset's format does. Rows that are alike share one block."""
    if column.format == PYTHON:
        return column.objects()
    is_numpy = column.format == "numpy"
    if column.is_text:  # Both formats go through NumPy's strings, which cannot end in a zero.
        texts = column.objects()
        return np.asarray(texts) if is_numpy else [text.rstrip("\0") for text in texts]
    cells, writer = column.cells(), Writer(None if is_numpy else empty_tensor)
    number = widened(cells, FLOAT32)
    if (shape := cells.shape) is not None:
        block = writer.written(column, cells, number, (column.row_count, *shape))
        if is_numpy:
            return without_odd_nan(column, cells, block)
        return [row.clone() for row in block.unbind()] if stands_alone else block.unbind()
    if sum(lengths := cells.lengths) > _LONG_ROW * len(lengths):
        raise Declined(f"the column {column.name!r} has long rows, which the library copies less")
    joined = writer.written(column, cells, number, (sum(lengths),))
    if not is_numpy:
        return [row.clone() for row in joined.split_with_sizes(lengths)]
    rows = [row.copy() for row in np.split(joined, np.cumsum(lengths[:-1]))]
    for row in rows if cells.number in (INT64, FLOAT32) else ():
        row.flags.writeable = False  # The library converts nothing, so it hands out Arrow's memory.
    return rows


def without_odd_nan(column: Column, cells: _core.Cells, block: Any) -> Any:
    """Some versions of the NumPy format keep a column of float64 as it is if it has a NaN."""
    is_at_risk = column.format == "numpy" and cells.number == FLOAT64 and block.ndim == 1
    if is_at_risk and (block != block).any():
        raise Declined(f"the column {column.name!r} has a NaN")
    return block


def samples_of(rows: Rows, stands_alone: bool = False) -> list[dict[str, Any]]:
    columns = [values_of(column, stands_alone) for column in rows.values()]
    return [dict(zip(rows, values, strict=True)) for values in zip(*columns, strict=True)]


def drop(column: Column) -> None:
    """Reads a column that no batch has only if that can fail, as it does for damaged text."""
    if column.is_text:
        column.objects()
