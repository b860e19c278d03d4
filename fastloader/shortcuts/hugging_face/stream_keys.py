"""Runs a `datasets.IterableDataset` so that it says where each row is, and does not cut it out.

The library itself reads, shards and shuffles, and keeps its state. It does so for a twin of the
dataset that has the Arrow format. Its last loop, which cuts tables into rows and counts them, runs
over stand-ins that only note which row it has got to.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from datasets import DatasetInfo, Features, IterableDataset, Value
from datasets import iterable_dataset as library

Key = tuple[pa.RecordBatch, int]


def _conformed(batch: pa.RecordBatch, features: Features) -> pa.RecordBatch:
    """Casts the rows to the dataset's features, by the library's own code."""
    source = library.ArrowExamplesIterable(lambda: [("", pa.Table.from_batches([batch]))], {})
    ((_, table),) = library.FormattedExamplesIterable(source, None, features, {}).iter_arrow()
    (cast,) = table.to_batches()
    return cast


@dataclass
class _Cursor:
    features: Features
    schema: pa.Schema
    blank_row: pa.RecordBatch
    key: Any = None
    is_conformed: bool = True

    def conformed_key(self) -> Key:
        """Raises the library's error for a row that cannot be cast, when the library would."""
        if self.is_conformed:
            return self.key
        batch, row = self.key
        return _conformed(batch.slice(row, 1), self.features), 0


@dataclass
class _UncutTable:
    table: pa.Table
    cursor: _Cursor

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: Any) -> "_UncutTable":
        return _UncutTable(self.table.take(indices), self.cursor)

    def to_reader(self, max_chunksize: int) -> Iterator[pa.RecordBatch]:
        cursor = self.cursor
        for batch in self.table.to_batches():
            if not len(batch):
                yield batch  # The library counts these too.
            elif batch.schema != cursor.schema:
                with contextlib.suppress(Exception):  # It is raised again for the row at fault.
                    batch = _conformed(batch, cursor.features)
            cursor.is_conformed = batch.schema == cursor.schema
            for row in range(len(batch)):
                cursor.key = batch, row
                yield cursor.blank_row


class _Uncut(library._BaseExamplesIterable):
    """Gives the tables of another of the library's iterables, and shares its state."""

    def __init__(self, ex_iterable: Any, cursor: _Cursor) -> None:
        super().__init__()
        self.ex_iterable, self._cursor = ex_iterable, cursor  # The library looks for this name.

    def iter_arrow(self) -> Iterator[tuple[str, _UncutTable]]:
        for _, table in self.ex_iterable.iter_arrow():
            yield "", _UncutTable(table, self._cursor)

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def shuffle_data_sources(self, *arguments: Any, **named: Any) -> "_Uncut":
        return _Uncut(self.ex_iterable.shuffle_data_sources(*arguments, **named), self._cursor)

    def shard_data_sources(self, *arguments: Any, **named: Any) -> "_Uncut":
        return _Uncut(self.ex_iterable.shard_data_sources(*arguments, **named), self._cursor)

    def _init_state_dict(self) -> Any:
        return self.ex_iterable._init_state_dict()

    def state_dict(self) -> Any:
        return self.ex_iterable.state_dict()

    def load_state_dict(self, state_dict: Any) -> Any:
        return self.ex_iterable.load_state_dict(state_dict)


def keys_of(dataset: IterableDataset) -> Iterator[Key]:
    blank_row = pa.record_batch([[0]], ["x"]).select([])
    cursor = _Cursor(dataset.features, dataset.features.arrow_schema, blank_row)
    own = {
        "_ex_iterable": _Uncut(dataset._ex_iterable, cursor),
        "_formatting": library.FormattingConfig("arrow"),
        "_info": DatasetInfo(),
    }
    vars(twin := object.__new__(IterableDataset)).update(vars(dataset), **own)
    rows = iter(twin)
    try:
        has_rows = next(rows, None) is not None
    finally:  # The library has made this pass's state by now, and changes it in place from here on.
        vars(dataset).update({name: it for name, it in vars(twin).items() if name not in own})
    if has_rows:
        yield cursor.conformed_key()
        for _ in rows:
            yield cursor.conformed_key()


@functools.cache
def works_with_this_version() -> bool:
    """Older versions go another way for the Arrow format, with another order and another state."""
    table = pa.Table.from_batches([pa.record_batch([[0, 1, 2]], ["x"])] * 2)
    source = library.ArrowExamplesIterable(lambda: [(0, table), (1, table[1:3])], {})

    def agrees(ranks: Any) -> bool:
        info = DatasetInfo(features=Features(x=Value("float32")))
        stream = IterableDataset(source, info, distributed=ranks)
        theirs = [(sample, stream.state_dict()) for sample in stream]
        ours = [(batch.to_pylist()[row], stream.state_dict()) for batch, row in keys_of(stream)]
        return repr(ours) == repr(theirs) and "batch_idx" in repr(theirs)

    try:
        return agrees(None) and agrees(library.DistributedConfig(rank=1, world_size=2))
    except Exception:
        return False
