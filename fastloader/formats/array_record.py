"""ArrayRecord, the format of Grain. csrc/records/array_record_shard.h has its layout."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from fastloader import _core
from fastloader.formats import record_codecs
from fastloader.formats.mds import LFS_SIGNATURE
from fastloader.formats.storage import Store

# The header of the first block of every Riegeli file.
SIGNATURE = bytes.fromhex("83af70d10d884a3f 0000000000000000 4000000000000000")
_ARRAYS = "Read it with fastloader.open and ArrayDataset"
_OTHER_FORMATS = {
    LFS_SIGNATURE: "a Git LFS pointer. Run `git lfs pull`",
    b"\x89HDF": f"an HDF5 file. {_ARRAYS}",
    b"\x93NUMPY": f"a .npy file. {_ARRAYS}, or with FileDataset",
    b"PAR1": "a Parquet file, and RecordDataset reads MDS and ArrayRecord",
}


class Shard(NamedTuple):
    name: str
    chunks: _core.ArrayRecordIndex
    columns: None = None  # A record is one value.

    @property
    def records(self) -> int:
        return self.chunks.records

    def open(self, file: _core.ShardFile) -> _core.RecordShard:
        return _core.ArrayRecordShard(file, self.chunks)


@dataclass(frozen=True)
class ArrayRecordFile:
    store: Store
    index_name: str
    version: int
    shards: list[Shard]


def has_signature(store: Store, name: str) -> bool:
    with store.open(name) as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


def read_array_record(store: Store, name: str) -> ArrayRecordFile:
    version = store.version(name)
    with store.open(name) as file:
        start = file.read(len(SIGNATURE))
        size = file.seek(0, os.SEEK_END)
    if start != SIGNATURE:
        raise ValueError(f"Cannot read {name!r}: it is {_what_else(name, start)}.")
    chunks = _core.ArrayRecordIndex(
        store.core, os.fsencode(name), version, size, record_codecs.decompressor()
    )
    return ArrayRecordFile(store, name, version, [Shard(name, chunks)] if chunks.records else [])


def _what_else(name: str, start: bytes) -> str:
    if not start:
        return "empty. Even an ArrayRecord with no records is not, once its writer is closed"
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            return description
    if ".mds" in name.rpartition("/")[2].lower():
        return "one shard of an MDS dataset. Give the folder that holds its index.json"
    return "neither an ArrayRecord file nor a folder with an MDS index.json"
