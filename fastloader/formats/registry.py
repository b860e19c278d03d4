"""The record formats, and which of them a file is."""

import re

from fastloader.formats import array_record, codecs, mds
from fastloader.formats.record_file import START_BYTES, RecordFile
from fastloader.storage.cache import Cache
from fastloader.storage.stores import Store

RECORD_FORMATS: tuple[type[RecordFile], ...] = (
    mds.MdsFolder,
    array_record.ArrayRecordFile,
)
FORMAT_NAMES = ", ".join(kind.format for kind in RECORD_FORMATS)

_ARRAYS = "Read it with fastloader.open and ArrayDataset"
_OTHER_FORMATS = {
    mds.LFS_SIGNATURE: "a Git LFS pointer. Run `git lfs pull`",
    b"\x89HDF": f"an HDF5 file. {_ARRAYS}",
    b"\x93NUMPY": f"a .npy file. {_ARRAYS}, or with FileDataset",
    b"PAR1": f"a Parquet file, and RecordDataset reads {FORMAT_NAMES}",
}


class NotRecords(ValueError):
    """Neither its name nor its first bytes are those of a record file."""


def read_record_file(store: Store, name: str, cache: Cache | None) -> RecordFile:
    codecs.load_libraries()
    version, base = store.version(name), name.rpartition("/")[2]  # First, so that a change shows.
    if base == mds.INDEX_NAME:
        return mds.MdsFolder.read(store, name, version, cache)
    with store.open(name) as file:
        start = file.read(START_BYTES)
    named = [kind for kind in RECORD_FORMATS if re.search(kind.named_like, base, re.IGNORECASE)]
    kinds = [kind for kind in RECORD_FORMATS if kind.has_signature(start)]
    other = next((what for sign, what in _OTHER_FORMATS.items() if start.startswith(sign)), None)
    if kinds or (named and start and not other):
        return (kinds or named)[0].read(store, name, version, cache)
    if not start:
        other = "empty. Even a file with no records is not, once its writer is closed"
    elif ".mds" in base.lower():
        other = other or "one shard of an MDS dataset. Give the folder that holds its index.json"
    # A file that is named like one is not passed over because it is damaged.
    raise (ValueError if named else NotRecords)(
        f"Cannot read {name!r}: it is {other or f'of no record format ({FORMAT_NAMES})'}."
    )
