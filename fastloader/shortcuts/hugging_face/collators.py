"""Counterparts of the collators that stack, which take columns in place of samples."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from fastloader.compat import torch_internals
from fastloader.compat.checks import PatchWatch
from fastloader.contract.declined import Declined, decline_if
from fastloader.pool.job import Allocate
from fastloader.shortcuts.hugging_face.rows import (
    FLOAT32,
    FLOAT64,
    NUMPY_TYPES,
    PYTHON,
    TORCH_TYPES,
    Column,
    Rows,
    Writer,
    drop,
    values_of,
    widened,
    without_odd_nan,
)

TRANSFORMERS_COLLATORS = "transformers.data.data_collator"


class Counterpart:
    """Stands for one collator for as long as its `watch` sees no change."""

    def __init__(self, collator: Any, watch: PatchWatch) -> None:
        """Raises Declined if the collator's code is not as its library wrote it."""
        self.collator = collator

    def gather(self, rows: Rows, allocate: Allocate) -> Any:
        """Does the part of the work that has no side effects."""
        raise NotImplementedError

    def librarys_gather(self, samples: list[Any]) -> Any:
        return self.collator(samples)

    def finish(self, batch: Any) -> Any:
        """Does the rest, by the library's own code: it may draw, warn or call a model."""
        return batch

    @classmethod
    def fixed_cases(cls) -> Iterator[tuple[Any, str]]:
        """Gives collators of this kind, each with the columns of the fixed table that it takes."""
        raise NotImplementedError


def require_own_methods(instance: Any, kind: type, watch: PatchWatch, *names: str) -> None:
    """Declines unless the object has these methods as the library wrote them for that class."""
    watch.add(instance, *(present := [name for name in names if hasattr(kind, name)]))
    decline_if(watch.patched(kind, *present))
    for name in present:
        if getattr(getattr(instance, name), "__func__", None) is not getattr(kind, name):
            raise Declined(f"{type(instance).__name__} overrides {name}")


def writer_for(return_tensors: Any, allocate: Allocate) -> Writer:
    # Before NumPy 2, Python's integers become int32 on Windows.
    if return_tensors == "pt" or (return_tensors == "np" and np.dtype(int).itemsize == 8):
        return Writer(allocate if return_tensors == "pt" else None)
    raise Declined(f"return_tensors is {return_tensors!r}")


class TorchDefault(Counterpart):
    """Stands for torch's `default_collate`."""

    def __init__(self, collator: Any, watch: PatchWatch) -> None:
        super().__init__(collator, watch)
        decline_if(watch.patched(sys.modules[default_collate.__module__], "collate"))
        is_stock = torch_internals.collates_arrays_as_stock()
        self._rules = dict(torch_internals.collate_registry) if is_stock else None

    def gather(self, rows: Rows, allocate: Allocate) -> Any:
        if torch_internals.collate_registry != self._rules:
            raise Declined("default_collate_fn_map has been changed")
        writer = Writer(allocate)
        return {name: self._collated(column, writer) for name, column in rows.items()}

    def _collated(self, column: Column, writer: Writer) -> Any:
        if column.is_text:
            return list(values_of(column))
        cells, is_python = column.cells(), column.format == PYTHON
        block = writer.stacked(column, cells, widened(cells, FLOAT64 if is_python else FLOAT32))
        if is_python and block.ndim > 1:
            return _by_position(block)
        return without_odd_nan(column, cells, block)

    @classmethod
    def fixed_cases(cls) -> Iterator[tuple[Any, str]]:
        yield default_collate, "label score flag pair text"


def _by_position(block: torch.Tensor) -> Any:
    """torch collates lists item by item, and so gives a list with a tensor for each position."""
    if block.ndim > 1:
        return [*map(_by_position, block.unbind(1))]
    return block.clone(memory_format=torch.contiguous_format)


class TransformersDefault(Counterpart):
    """Stands for `default_data_collator` and `DefaultDataCollator`."""

    def __init__(self, collator: Any, watch: PatchWatch) -> None:
        super().__init__(collator, watch)
        library = sys.modules[TRANSFORMERS_COLLATORS]
        names = (f"{prefix}default_data_collator" for prefix in ("", "torch_", "numpy_"))
        decline_if(watch.patched(library, *names))
        if type(collator) is library.DefaultDataCollator:
            decline_if(watch.patched(type(collator), "__call__"))
        self._label_numbers: dict[object, str] = {}

    def gather(self, rows: Rows, allocate: Allocate) -> Any:
        writer = writer_for(getattr(self.collator, "return_tensors", "pt"), allocate)
        if not writer.allocate and any(column.format == "torch" for column in rows.values()):
            raise Declined("the collator makes arrays of tensors")
        batch = {}
        if label := rows.get("label") or rows.get("label_ids"):
            cells = label.cells()
            batch["labels"] = writer.stacked(label, cells, self._label_number(label, cells, writer))
        for name, column in rows.items():
            if column.is_text or name in ("label", "label_ids"):
                drop(column)
                continue
            cells = column.cells()
            real = writer.real_for_lists() if column.format == PYTHON else FLOAT32
            block = writer.stacked(column, cells, widened(cells, real))
            batch[name] = without_odd_nan(column, cells, block)
        return batch

    def _label_number(self, label: Column, cells: Any, writer: Writer) -> str:
        """Asks the library, since its choice of a dtype for labels differs between versions."""
        shape = tuple(cells.shape or ())
        key = label.name, label.format, cells.number, shape, bool(writer.allocate)
        if key not in self._label_numbers:
            try:
                tried = self.collator([{label.name: values_of(label)[0]}])["labels"]
            except Exception:
                raise Declined(f"the collator refuses the column {label.name!r}") from None
            dtypes: Any = TORCH_TYPES if writer.allocate else NUMPY_TYPES
            numbers = [number for number, dtype in dtypes.items() if tried.dtype == dtype]
            if not numbers or tuple(tried.shape) != (1, *shape):
                raise Declined(f"the collator reshapes the column {label.name!r}")
            self._label_numbers[key] = numbers[0]
        return self._label_numbers[key]

    @classmethod
    def fixed_cases(cls) -> Iterator[tuple[Any, str]]:
        yield sys.modules[TRANSFORMERS_COLLATORS].default_data_collator, "flag text label"


class WithoutUnusedColumns(Counterpart):
    """Stands for the `RemoveColumnsCollator` that the Trainer puts around a stream's collator."""

    def __init__(self, collator: Any, watch: PatchWatch, inner: Counterpart) -> None:
        super().__init__(collator, watch)
        require_own_methods(collator, type(collator), watch, "__call__", "_remove_columns")
        self.inner = inner

    def gather(self, rows: Rows, allocate: Allocate) -> Any:
        kept = self.collator._remove_columns(rows)  # It also logs, once, what it leaves out.
        for name in rows.keys() - kept.keys():
            drop(rows[name])
        return self.inner.gather(kept, allocate)

    def librarys_gather(self, samples: list[Any]) -> Any:
        return self.inner.librarys_gather([*map(self.collator._remove_columns, samples)])

    def finish(self, batch: Any) -> Any:
        return self.inner.finish(batch)
