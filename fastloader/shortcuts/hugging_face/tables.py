"""The rows of a `datasets.Dataset`, also inside a `Subset`.

The dataset is looked at anew for each batch, since a loop without workers may change it any time.
"""

import operator
from typing import Any

import numpy as np
from datasets import Dataset, arrow_dataset
from datasets.formatting import formatting
from datasets.table import ConcatenationTable, InMemoryTable, MemoryMappedTable
from torch.utils.data import Subset

from fastloader.compat.checks import PatchWatch
from fastloader.contract.declined import Declined, decline_if
from fastloader.shortcuts.hugging_face import formats
from fastloader.shortcuts.hugging_face.formats import Field, Reader
from fastloader.shortcuts.hugging_face.rows import INT64, PYTHON, Rows
from fastloader.survey.wrappers import as_rows, unwrap

_METHODS = ("__getitem__", "__getitems__", "_getitem")
_TABLES = (InMemoryTable, MemoryMappedTable, ConcatenationTable)
_QUERYING = ("_query_table", "_query_table_with_indices_mapping", "_check_valid_index_key")


def _fields(dataset: Dataset) -> list[Field]:
    """Lists the columns that a sample has, in its order."""
    format, chosen = dataset._format_type or PYTHON, dataset._format_columns
    schema = list(dataset._data.schema)
    fields = [formats.field_of(it, format) for it in schema if chosen is None or it.name in chosen]
    if not fields or len({it.name for it in schema}) < len(schema):
        raise Declined("its format has no column, or two columns have one name")
    if dataset._output_all_columns and chosen is not None:
        fields += [formats.field_of(it, PYTHON) for it in schema if it.name not in chosen]
    return fields


def _find_patch(watch: PatchWatch, dataset: Dataset) -> str | None:
    tables = {type(table) for table in (dataset._data, dataset._indices) if table is not None}
    found = [
        formats.find_patch(watch, dataset._format_type or PYTHON),
        watch.patched(Dataset, *_METHODS),
        watch.patched(Subset, "__getitems__"),
        watch.patched(arrow_dataset, "query_table", "format_table", "get_formatter"),
        watch.patched(formatting, *_QUERYING),
        *(watch.patched(kind, "fast_gather", "fast_slice") for kind in tables),
        None if tables.issubset(_TABLES) else "its table is of an unknown class",
    ]
    return next(filter(None, found), None)


class TableRows:
    """Is the source for a map-style dataset. Its keys are the indices."""

    stands_alone = False

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.layout: tuple[Field, ...] = ()
        self._seen: tuple[tuple[Any, ...], Any] = ((), None)
        self._watch = PatchWatch()

    def librarys_samples(self, keys: Any) -> list[Any]:
        return self._dataset.__getitems__(keys)

    def rows(self, keys: Any) -> Rows:
        dataset, subsets = self._dataset, []
        while type(dataset) is Subset:
            subsets.append(dataset)
            dataset = dataset.dataset
        if type(dataset) is not Dataset:
            raise Declined(
                f"{type(dataset).__name__} is not exactly a datasets.Dataset or a Subset"
            )
        for each in (dataset, *subsets):
            if not vars(each).keys().isdisjoint(_METHODS):
                raise Declined(f"a method of the {type(each).__name__} has been replaced")
        self._follow(dataset)
        formats.require_undecoded(dataset._info.features, self.layout)
        try:
            numbers = as_rows(keys)
            numbers = next(unwrap(self._dataset).split(numbers)).rows if subsets else numbers
        except (TypeError, LookupError):
            raise Declined("an index is out of range, or no plain integer") from None
        if self._mapping:
            cells = self._mapping.pick(numbers).cells(0)
            numbers = np.empty(len(numbers), np.int64)
            if not (cells and cells.write(numbers.ctypes.data, numbers.nbytes, INT64)):
                raise Declined("the dataset's mapping of indices is damaged")
        return self._reader.rows(numbers, self.layout)

    def _follow(self, dataset: Dataset) -> None:
        format, chosen = dataset._format_type, dataset._format_columns
        if format == "custom" or dataset._format_kwargs:
            raise Declined("the dataset has a transform, or its format has options")
        held = dataset._data, dataset._indices, formats.registered_formatter(format or PYTHON)
        settings = format, chosen if chosen is None else list(chosen), dataset._output_all_columns
        is_same = settings == self._seen[1] and all(map(operator.is_, held, self._seen[0]))
        if not is_same or self._watch.has_changed():
            self._watch = PatchWatch()
            try:
                self._obstacle = _find_patch(self._watch, dataset)
                if not self._obstacle:
                    self._open(dataset)
            except Declined as why:
                self._obstacle = str(why)
            self._seen = held, settings
        decline_if(self._obstacle)

    def _open(self, dataset: Dataset) -> None:
        data, mapping, self.layout = dataset._data, dataset._indices, tuple(_fields(dataset))
        chosen = [data.schema.get_field_index(field.name) for field in self.layout]
        is_whole = chosen == list(range(data.num_columns))
        self._reader = Reader(data._batches, data._offsets, None if is_whole else chosen)
        self._mapping = None if mapping is None else Reader(mapping._batches, mapping._offsets)
