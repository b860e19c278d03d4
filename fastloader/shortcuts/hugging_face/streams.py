"""The rows of a `datasets.IterableDataset`, where the library keeps them in Arrow to the end.

The library itself reads, shards and shuffles, and keeps its state. It does so for a twin of the
dataset that has the Arrow format. Only its last step, which formats one row at a time, is left out.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import DatasetInfo, Features, IterableDataset, Value
from datasets import iterable_dataset as library

from fastloader.compat.checks import PatchWatch, patched_method
from fastloader.contract.declined import Declined, decline_if
from fastloader.shortcuts.hugging_face import formats
from fastloader.shortcuts.hugging_face.rows import PYTHON, Rows

_METHODS = ("__iter__", "_iter_pytorch", "_prepare_ex_iterable_for_iteration")


def _one_row_tables(dataset: IterableDataset) -> Iterator[pa.Table]:
    twin = object.__new__(IterableDataset)
    vars(twin).update(vars(dataset), _formatting=library.FormattingConfig("arrow"))
    tables = iter(twin)
    try:
        first = next(tables, None)
    finally:  # The library has made this pass's state by now, and changes it in place from here on.
        dataset._state_dict = twin._state_dict
    if first is not None:
        yield first
        yield from tables


@functools.cache
def _twin_keeps_the_state() -> bool:
    """Older versions go another way for the Arrow format, with another order and state."""
    table = pa.table({"x": [1, 2]})
    source = library.ArrowExamplesIterable(lambda: iter([(0, table), (1, table)]), {})
    dataset = IterableDataset(source, DatasetInfo(features=Features(x=Value("int64"))))
    theirs = [(sample, dataset.state_dict()) for sample in dataset]
    ours = [(row.to_pylist()[0], dataset.state_dict()) for row in _one_row_tables(dataset)]
    counts_rows = "batch_idx" in repr(theirs)  # Only the way through Arrow does.
    return ours == theirs and counts_rows and hasattr(library.StepExamplesIterable, "_iter_arrow")


def _find_patch() -> str | None:
    formatted = getattr(library, "FormattedExamplesIterable", IterableDataset)
    return (
        patched_method(IterableDataset, *_METHODS)
        or patched_method(formatted, "__iter__")
        or patched_method(library, "get_formatter", "_batch_to_examples")
    )


def version_obstacle() -> str | None:
    """Ask this outside the workers, in which the library would shard the stream that it tries."""
    if patch := _find_patch() or formats.find_patch(PatchWatch(), PYTHON):
        return patch
    return None if _twin_keeps_the_state() else "this version of datasets streams Python objects"


class StreamRows:
    """Is the source for an iterable dataset. Its keys are tables of one row."""

    stands_alone = True  # The library formats each row by itself, so no two share memory.

    def __init__(self, dataset: Any) -> None:
        if type(dataset) is not IterableDataset or not vars(dataset).keys().isdisjoint(_METHODS):
            raise Declined(f"{type(dataset).__name__} is not exactly a datasets.IterableDataset")
        decline_if(_find_patch())
        features, formatting, inner = dataset.features, dataset._formatting, dataset._ex_iterable
        if not (features and inner.iter_arrow and (formatting or inner.features != features)):
            raise Declined("the stream's samples are made in Python, as they are after map")
        self._format = (formatting and formatting.format_type) or PYTHON
        if self._format not in (PYTHON, "torch"):
            raise Declined(f"the stream's format is {self._format!r}")
        self._features, self._schema = features, features.arrow_schema
        self.layout = tuple(formats.field_of(field, self._format) for field in self._schema)
        formats.require_undecoded(features, self.layout)
        self._is_formatted = bool(formatting)
        self._look_for_patches()
        decline_if(self._patch)
        self.keys = _one_row_tables(dataset)

    def _look_for_patches(self) -> None:
        self._watch = PatchWatch()
        self._patch = formats.find_patch(self._watch, self._format)
        self._formatter = formats.registered_formatter(self._format)

    def librarys_samples(self, keys: Any) -> list[Any]:
        formatter = self._formatter(features=self._features)
        if self._is_formatted:
            return [formatter.format_row(table) for table in keys]
        batches = map(formatter.format_batch, keys)
        return [sample for batch in batches for sample in library._batch_to_examples(batch)]

    def rows(self, keys: Any) -> Rows:
        if self._watch.has_changed():
            self._look_for_patches()
        decline_if(self._patch)
        try:
            joined = pa.concat_tables(keys).combine_chunks()
        except pa.ArrowException as error:
            raise Declined(f"the stream's rows cannot be joined ({error})") from None
        batches, count = joined.to_batches(), len(keys)
        if [*map(len, batches)] != [count] or not joined.schema.equals(self._schema):
            raise Declined("the stream's rows are not as its features say")
        return formats.Reader(batches, np.array([0, count], np.int64)).rows(
            np.arange(count, dtype=np.int64), self.layout
        )
