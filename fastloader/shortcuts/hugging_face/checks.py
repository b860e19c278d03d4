"""Compares this shortcut's results with the installed libraries'."""

import functools
import marshal
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from datasets.table import InMemoryTable

from fastloader import _core
from fastloader.compat.checks import PatchWatch
from fastloader.contract.declined import Declined
from fastloader.shortcuts.decision import Reporter, passes_fixed_cases
from fastloader.shortcuts.hugging_face.collators import (
    Counterpart,
    TorchDefault,
    WithoutUnusedColumns,
)
from fastloader.shortcuts.hugging_face.formats import TORCH_WARNS_OF_BOOLS
from fastloader.shortcuts.hugging_face.rows import PYTHON, Source, samples_of
from fastloader.shortcuts.hugging_face.tables import TableRows
from fastloader.transport.stacking import empty_tensor

_TOKENS = [[5, 7, 9], [70000], [3, -4]]
_COLUMNS = {
    "input_ids": (_TOKENS, pa.list_(pa.int32())),
    "attention_mask": ([[1, 1, 0], [1], [0, 1]], pa.list_(pa.int8())),
    "token_type_ids": ([[0, 1, 1], [1], [0, 2]], pa.list_(pa.uint8())),
    "special_tokens_mask": ([[1, 0, 0], [0], [0, 1]], pa.list_(pa.int8())),
    "labels": (_TOKENS[::-1], pa.list_(pa.int64())),
    "label": ([1, 0, -1], pa.int16()),
    "score": ([0.1, -2.5, 1e-50], pa.float64()),
    "flag": ([True, False, True], pa.bool_()),
    "pair": ([[0.1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    "text": (["é", "", "a\0"], pa.string()),
}
_SAMPLE_COLUMNS = "input_ids labels label score flag pair text"
_INDICES = [2, 0, 1]
_CHECKED_SAMPLES = 4


def content(value: Any) -> Any:
    """Gives plain data that is equal only for values of the same types, order, shapes and bits."""
    if isinstance(value, torch.Tensor):
        dense = value.contiguous()
        data = bytes(_core.view_at(dense.data_ptr(), dense.nbytes)) if dense.nbytes else b""
        return type(value), value.dtype, value.shape, data
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes(), value.flags.writeable
    if isinstance(value, Mapping):
        return type(value), [(key, content(item)) for key, item in value.items()]
    if isinstance(value, list):
        # marshal tells 1 from 1.0 and True, and is much quicker than a walk through a row.
        is_row = type(value) is list and {*map(type, value)} <= {int, float, bool}
        return (list, marshal.dumps(value, 2)) if is_row else [*map(content, value)]
    return type(value), repr(value)


def _source(names: str, format: str) -> TableRows:
    columns = {name: pa.array(*_COLUMNS[name]) for name in names.split()}
    if TORCH_WARNS_OF_BOOLS and format != PYTHON:
        columns.pop("flag", None)
    dataset = Dataset(InMemoryTable(pa.table(columns)), fingerprint="fixed")
    dataset._format_type = None if format == PYTHON else format  # set_format would hash it all.
    return TableRows(dataset)


def _samples_agree(format: str) -> bool:
    source = _source(_SAMPLE_COLUMNS, format)
    return content(samples_of(source.rows(_INDICES))) == content(source.librarys_samples(_INDICES))


def _batches_agree(format: str, kind: type[Counterpart]) -> bool:
    for collator, names in kind.fixed_cases():
        source, counterpart = _source(names, format), kind(collator, PatchWatch())
        ours = counterpart.gather(source.rows(_INDICES), empty_tensor)
        if content(ours) != content(counterpart.librarys_gather(source.librarys_samples(_INDICES))):
            return False
    return True


@functools.cache
def _fixed_cases(format: str, kind: Any) -> Callable[[], bool]:
    if kind is None:
        return functools.partial(_samples_agree, format)
    return functools.partial(_batches_agree, format, kind)


def require_agreement(
    source: Source, keys: Any, way: Counterpart | None, reporter: Reporter
) -> None:
    """Declines unless the fixed cases and a few of these keys give what they do in the library.

    It compares what the collator's counterpart gathers, or the samples if there is none.
    """
    rows = source.rows(keys := keys[:_CHECKED_SAMPLES])
    ours = way.gather(rows, empty_tensor) if way else samples_of(rows)
    inner: Any = way
    while isinstance(inner, WithoutUnusedColumns):
        inner = inner.inner
    # For tensors or arrays, some of transformers' collators give a warning.
    is_formatted = rows and (inner is None or type(inner) is TorchDefault)
    format = next(iter(rows.values())).format if is_formatted else PYTHON
    kind: Any = None if inner is None else type(inner)
    if not passes_fixed_cases(_fixed_cases(format, kind), reporter):
        raise Declined
    try:
        samples = source.librarys_samples(keys)
        theirs = way.librarys_gather(samples) if way else samples
    except Exception:
        raise Declined("the library raises an error for a batch") from None
    if content(ours) != content(theirs):
        reporter.differed("on your samples")
        raise Declined
