"""The rows of a `datasets.IterableDataset`, where the library keeps them in Arrow to the end."""

from typing import Any

import numpy as np
import pyarrow as pa
from datasets import IterableDataset
from datasets import iterable_dataset as library

from fastloader.compat.checks import PatchWatch, patched_method
from fastloader.contract.declined import Declined, decline_if
from fastloader.shortcuts.hugging_face import formats, stream_keys
from fastloader.shortcuts.hugging_face.rows import PYTHON, Rows

_METHODS = ("__iter__", "_iter_pytorch", "_prepare_ex_iterable_for_iteration")


def _find_patch() -> str | None:
    formatted = getattr(library, "FormattedExamplesIterable", IterableDataset)
    return (
        patched_method(IterableDataset, *_METHODS)
        or patched_method(formatted, "__iter__", "_iter_arrow")
        or patched_method(library.RebatchedArrowExamplesIterable, "_iter_arrow")
        or patched_method(library, "get_formatter", "_batch_to_examples")
    )


def version_obstacle() -> str | None:
    """Ask this outside the workers, in which the library would shard the stream that it tries."""
    if patch := _find_patch() or formats.find_patch(PatchWatch(), PYTHON):
        return patch
    works = stream_keys.works_with_this_version()
    return None if works else "this version of datasets streams its rows in another way"


class StreamRows:
    """Is the source for an iterable dataset. A key is a record batch and a row of it."""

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
        self.keys = stream_keys.keys_of(dataset)
        self._batches: list[pa.RecordBatch] = []

    def _look_for_patches(self) -> None:
        self._watch = PatchWatch()
        self._patch = formats.find_patch(self._watch, self._format)
        self._formatter = formats.registered_formatter(self._format)

    def librarys_samples(self, keys: Any) -> list[Any]:
        formatter = self._formatter(features=self._features)
        tables = [pa.Table.from_batches([batch.slice(row, 1)]) for batch, row in keys]
        if self._is_formatted:
            return [formatter.format_row(table) for table in tables]
        batches = map(formatter.format_batch, tables)
        return [sample for batch in batches for sample in library._batch_to_examples(batch)]

    def rows(self, keys: Any) -> Rows:
        if self._watch.has_changed():
            self._look_for_patches()
        decline_if(self._patch)
        batches = list({id(batch): batch for batch, _ in keys}.values())
        if [*map(id, batches)] != [*map(id, self._batches)]:
            if any(batch.schema != self._schema for batch in batches):
                raise Declined("the stream's rows are not as its features say")
            firsts = np.cumsum([0, *map(len, batches)], dtype=np.int64)
            self._firsts = dict(zip(map(id, batches), firsts.tolist(), strict=False))
            self._batches, self._reader = batches, formats.Reader(batches, firsts)
        numbers = [self._firsts[id(batch)] + row for batch, row in keys]
        return self._reader.rows(np.array(numbers, np.int64), self.layout)
