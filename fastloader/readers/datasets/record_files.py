"""Holds a RecordDataset's files as they were when it opened them."""

import os
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.compat.once import once
from fastloader.contract.declined import Declined
from fastloader.contract.pickles import is_pickling_for_worker, storable
from fastloader.contract.source import Form, Varying
from fastloader.readers.datasets.record_samples import (
    Column,
    SampleMaker,
    Selection,
    is_plain_array,
)
from fastloader.readers.datasets.record_sources import ChangeWatch
from fastloader.readers.formats import codecs
from fastloader.readers.formats.record_file import RecordFile
from fastloader.readers.sampling.chunking import Chunking
from fastloader.readers.storage.cache import Cache, default_bytes, default_cache
from fastloader.readers.storage.counters import SharedCounters

# The default cache holds enough to read in order while workers cross a boundary.
_DEFAULT_GROUPS = 4


def _kind_of(column: Column) -> object:
    """Whether arrays agree is seen record by record, but bytes do not tell what they stand for."""
    is_bytes = column.encoding.layout is _core.ColumnEncoding.BYTES
    return column.name, column.encoding if is_bytes else None


@storable
class RecordFiles:
    """It never changes. When a file does, the dataset makes a new one."""

    def __init__(
        self,
        sources: list[RecordFile],
        selection: Selection,
        counters: SharedCounters,
        given_cache: Cache | None,
        parents_cache: Cache | None = None,
    ) -> None:
        self.sources, self.watch = sources, ChangeWatch(sources)
        self._arguments = sources, selection, counters, given_cache
        self._shards: list[tuple[str, int, SampleMaker]] = []
        makers: dict[Any, SampleMaker] = {}
        shards, self.size = [], 0
        stored = [one for some in sources for one in some.shards]
        chosen = iter(sources[0].choose(stored, selection.columns, selection.skip_incomplete))
        for source in sources:
            index_name = os.fsencode(source.index_name)
            for whole, shard in zip(source.shards, chosen, strict=False):
                if whole.records and not shard.records:
                    continue
                if shard.columns not in makers:
                    makers[shard.columns] = SampleMaker(selection, shard.columns, source.index_name)
                maker = makers[shard.columns]
                name, storage = os.fsencode(shard.name), source.store.core
                file = _core.ShardFile(storage, name, index_name, source.version, maker.core)
                shards.append(shard.open(file))
                self._shards.append((shard.name, self.size, maker))
                self.size += shard.records
        names = {shard.codec for source in sources for shard in source.shards if shard.codec}
        codecs.load_libraries()
        self.codec_remark = codecs.first_missing(map(codecs.OF_RECORDS.__getitem__, sorted(names)))
        self.makers = list(makers.values())
        self.reader = _core.RecordReader(shards, counters.core)
        self.cache, self._budget_bytes = given_cache, given_cache.memory if given_cache else 0
        if given_cache is None and (need_bytes := self._need_bytes()):
            self.cache = parents_cache or default_cache(self, need_bytes)
            # What else this process has opened must not change a sampler's order.
            self._budget_bytes = min(default_bytes(need_bytes), self.cache.memory)
        if self.cache is not None:
            self.reader.use_cache(self.cache._core, given_cache is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFiles, (*self._arguments, self.cache if is_pickling_for_worker() else None)

    def _need_bytes(self) -> int:
        grouping = self.reader.grouping()
        wanted_bytes = min(grouping.total_bytes, _DEFAULT_GROUPS * grouping.largest_bytes)
        return wanted_bytes + grouping.table_bytes

    @once
    def chunking(self) -> Chunking | None:
        grouping = self.reader.grouping()
        if not grouping.largest_bytes or self.cache is None:
            return None
        starts = np.frombuffer(grouping.starts, np.int64)
        sample_bytes = max(1, grouping.total_bytes // self.size)
        if not grouping.needs_whole_groups:  # A true shuffle wastes nothing.
            sample_bytes = grouping.largest_bytes
        sizes = grouping.largest_bytes, self._budget_bytes, sample_bytes
        return Chunking(starts, *sizes, caches=frozenset({self.cache._name}))

    @once
    def stored_fields(self) -> dict[str, Form | Varying]:
        """Gives the form of each value of the first record for C++, or raises Declined."""
        if not self.size:
            raise Declined("the dataset is empty")
        columns = self.makers[0].columns
        kinds = {tuple(map(_kind_of, maker.columns)) for maker in self.makers}
        if len(kinds) > 1:
            raise Declined("the shards have different columns")
        for column in columns:
            is_bytes = column.encoding.layout is _core.ColumnEncoding.BYTES
            if is_bytes and not column.encoding.is_varying:
                raise Declined(f"{column.description} is decoded in Python")
        try:
            ((_, (found, _, steps)),) = self.reader.read([0], 0)
        except (OSError, ValueError) as error:
            raise Declined(f"the first record cannot be read ({error})") from None
        fields: dict[str, Form | Varying] = {}
        for column, parts in zip(columns, found, strict=True):
            if column.encoding.is_varying:
                fields[column.name] = Varying(column.encoding.finish)
                continue
            if not is_plain_array(parts):
                raise Declined(f"{column.description} is a pickle that is loaded in Python")
            dtype = np.dtype(parts[1])
            if dtype.kind not in "biufc" or not dtype.isnative or dtype.char in "gG":
                raise Declined(f"{column.description} has the dtype {dtype}, which no tensor has")
            fields[column.name] = Form(dtype, tuple(parts[2]))
        if steps < 0 and any(column.window for column in columns):
            raise Declined("no column has an axis for random_window")
        return fields

    def name_record(self, index: int) -> str:
        index %= self.size
        name, first, _ = next(shard for shard in reversed(self._shards) if shard[1] <= index)
        return f"record {index - first} of {name!r}"

    def read(self, indices: list[int], seed: int) -> list[Any]:
        samples = []
        for index, (shard, found) in zip(indices, self.reader.read(indices, seed), strict=True):
            try:
                samples.append(self._shards[shard][2].make(*found))
            except ValueError as error:
                message = f"Cannot read {self.name_record(index)}: {error}."
                raise ValueError(message) from error.__cause__
        return samples
