"""The record formats, and which of them a file is."""

import re
from contextlib import suppress

from fastloader.readers.formats import array_record, codecs, mds, tar
from fastloader.readers.formats.record_file import START_BYTES, Opening, RecordFile
from fastloader.readers.storage.stores import Store

RECORD_FORMATS: tuple[type[RecordFile], ...] = (
    mds.MdsFolder,
    array_record.ArrayRecordFile,
    tar.TarFile,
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


def format_of(store: Store, name: str) -> type[RecordFile]:
    base = name.rpartition("/")[2]
    if base == mds.INDEX_NAME:
        return mds.MdsFolder
    with store.open(name) as file:
        start = file.read(START_BYTES)
    signed = [kind for kind in RECORD_FORMATS if kind.has_signature(start)]
    named = [kind for kind in RECORD_FORMATS if re.search(kind.named_like, base, re.IGNORECASE)]
    if signed or named:  # One that is damaged is not passed over.
        return (signed or named)[0]
    what = _what_else(start)
    if not what and ".mds" in base.lower():
        what = "one shard of an MDS dataset. Give the folder that holds its index.json"
    raise NotRecords(
        f"Cannot read {name!r}: it is {what or f'of no record format ({FORMAT_NAMES})'}."
    )


def read_record_file(
    kind: type[RecordFile], store: Store, name: str, opening: Opening
) -> RecordFile:
    codecs.load_libraries()
    try:
        file = kind.read(store, name, store.version(name), opening)
    except (ConnectionError, TimeoutError):
        raise
    except (OSError, ValueError):
        with suppress(OSError), store.open(name) as opened:
            if what := _what_else(opened.read(START_BYTES)):
                raise ValueError(f"Cannot read {name!r}: it is {what}.") from None
        raise
    opening.note_done(name)
    return file


def _what_else(start: bytes) -> str | None:
    if not start:
        return "empty. Even a file with no records is not, once its writer is closed"
    return next((what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic)), None)
