"""Which columns of an Arrow table can be read here, and whether datasets formats them as it did."""

from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from datasets import Features, formatting
from datasets.formatting import formatting as formatters

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.compat.checks import PatchWatch
from fastloader.contract.declined import Declined, decline_if
from fastloader.shortcuts.hugging_face.rows import PYTHON, Column, Rows

_NUMBERS = {pa.bool_(), pa.float32(), pa.float64(), pa.uint8(), pa.uint16(), pa.uint32()}
_NUMBERS |= {pa.int8(), pa.int16(), pa.int32(), pa.int64()}
_TEXTS = (pa.string(), pa.large_string())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_FORMATTERS = {PYTHON: "PythonFormatter", "torch": "TorchFormatter", "numpy": "NumpyFormatter"}
_FORMATTING = ("__call__", "format_row", "format_batch")
_TENSORISING = ("recursive_tensorize", "_recursive_tensorize", "_tensorize", "_consolidate")
_EXTRACTING = ("extract_row", "extract_batch", "_arrow_array_to_numpy")
# An open column of a record batch takes about 130 bytes, and some microseconds to open again.
_MOST_OPEN_COLUMNS = 1 << 15
# torch.tensor() of a NumPy bool calls this method, which was deprecated and is now gone.
TORCH_WARNS_OF_BOOLS = hasattr(np.bool_, "__index__")


class Field(NamedTuple):
    name: str
    format: str
    is_text: bool
    type: str  # Arrow's own types are slow to hash.


def field_of(field: pa.Field, format: str) -> Field:
    depth, inner = 0, field.type
    while type(inner) in _LISTS:
        depth, inner = depth + 1, inner.value_type
    is_text = type(inner) is pa.DataType and inner in _TEXTS
    is_number = type(inner) is pa.DataType and inner in _NUMBERS
    if not (is_text or is_number) or (format != PYTHON and depth + is_text > 1):
        raise Declined(f"the column {field.name!r} has the type {field.type}")
    if TORCH_WARNS_OF_BOOLS and format != PYTHON and field.type == pa.bool_():
        raise Declined(f"torch warns of the bools in {field.name!r} before NumPy 2.3")
    return Field(field.name, format, is_text and not depth, str(field.type))


def require_undecoded(features: Features, fields: Sequence[Field]) -> None:
    decoded = features._column_requires_decoding
    for field in fields:
        if decoded.get(field.name, True):
            raise Declined(f"the column {field.name!r} is decoded by the library")


class Reader:
    """Picks rows from record batches, each of which it opens when it is first needed."""

    def __init__(
        self, batches: list[pa.RecordBatch], firsts: np.ndarray, chosen: list[int] | None = None
    ) -> None:
        def export(number: int) -> tuple[Any, ...]:
            whole = batches[number]
            batch = whole if chosen is None else whole.select(chosen)
            try:
                batch.validate()  # C++ relies on this for the sizes of the buffers.
                return whole, *batch.__arrow_c_array__()
            except pa.ArrowException as error:
                raise Declined(f"a record batch is damaged ({error})") from None

        width = len(chosen) if chosen else batches[0].num_columns if batches else 1
        self._table = _core.ArrowTable(firsts, export, _MOST_OPEN_COLUMNS // width)

    def pick(self, numbers: np.ndarray) -> _core.ArrowRows:
        if (picked := self._table.pick(numbers)) is None or not len(numbers):
            raise Declined("an index is negative or out of range, or a batch is empty")
        return picked

    def rows(self, numbers: np.ndarray, fields: Sequence[Field]) -> Rows:
        picked, count = self.pick(numbers), len(numbers)
        return {
            name: Column(name, format, is_text, count, picked, key)
            for key, (name, format, is_text, _) in enumerate(fields)
        }


def find_patch(watch: PatchWatch, format: str) -> str | None:
    """Names a replaced function among those that turn Arrow's data into this format."""
    if format not in _FORMATTERS:
        return f"the dataset's format is {format!r}"
    formatter = getattr(formatting, _FORMATTERS[format])
    if registered_formatter(format) is not formatter:
        return f"the formatter for {format!r} has been replaced"
    found = [
        *(watch.patched(kind, *_FORMATTING) for kind in {formatter, formatters.PythonFormatter}),
        watch.patched(formatters.PythonArrowExtractor, "extract_row", "extract_batch"),
        None if format == PYTHON else watch.patched(formatter, *_TENSORISING),
        None if format == PYTHON else watch.patched(formatters.NumpyArrowExtractor, *_EXTRACTING),
        watch.patched(formatters.PythonFeaturesDecoder, "decode_row", "decode_batch"),
        watch.patched(Features, "decode_example", "decode_batch"),
    ]
    return next(filter(None, found), None) or (
        None if format == PYTHON else find_torch_patch(watch)
    )


def registered_formatter(format: str) -> Any:
    return formatting._FORMAT_TYPES.get(None if format == PYTHON else format)


def find_torch_patch(watch: PatchWatch) -> str | None:
    watch.add(torch, *(names := ("tensor", "as_tensor", "stack", "from_numpy")))
    replaced = (name for name in names if type(getattr(torch, name)) is not BuiltinFunctionType)
    return next((f"torch.{name} has been replaced" for name in replaced), None)


def require_no_mode() -> None:
    has_mode = torch_internals.active_modes() != (0, 0)
    decline_if("a torch mode, such as a default device, is in force" if has_mode else None)
