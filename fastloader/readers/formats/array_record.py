"""Reads ArrayRecord, whose layout is in csrc/sources/records/array_record_shard.h."""

import os
from typing import NamedTuple

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.readers.formats.record_file import Opening, RecordFile
from fastloader.readers.formats.registry import ARRAY_RECORD
from fastloader.readers.storage.stores import Store

storable(_core.ArrayRecordIndex)
_FIRST_CODEC_AT = 104
_CODECS = {b"z": "zstd", b"b": "br", b"s": "snappy"}


@storable
class Shard(NamedTuple):
    name: str
    chunks: _core.ArrayRecordIndex
    columns: None = None
    codec: str = ""

    @property
    def records(self) -> int:
        return self.chunks.records

    def open(self, file: _core.ShardFile) -> _core.RecordShard:
        return _core.ArrayRecordShard(file, self.chunks)


class ArrayRecordFile(RecordFile):
    format = "ArrayRecord"

    @classmethod
    def read(cls, store: Store, name: str, version: int, opening: Opening) -> RecordFile:
        with store.open(name) as file:
            start, size = file.read(_FIRST_CODEC_AT + 1), file.seek(0, os.SEEK_END)
        if not ARRAY_RECORD.begins(start):
            raise ValueError(f"Cannot read {name!r}: it does not begin as an ArrayRecord does.")
        chunks = _core.ArrayRecordIndex(store.core, os.fsencode(name), version, size)
        shard = Shard(name, chunks, codec=_CODECS.get(start[_FIRST_CODEC_AT:], ""))
        return cls(store, name, version, [shard] if chunks.records else [])
