"""Indexes a record file into a table of byte ranges by record and field."""

import hashlib
import io
import os
import tempfile
import warnings
import zipfile
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fastloader import _core, system
from fastloader.contract.pickles import storable
from fastloader.readers.formats import codecs, table_samples
from fastloader.readers.formats.part import MAX_CHUNK_BYTES
from fastloader.readers.formats.record_file import Opening, RecordFile, StoredColumn
from fastloader.readers.formats.registry import compression_of
from fastloader.readers.formats.table_samples import KEY, dotted_key
from fastloader.readers.storage.stores import Store

MAX_FIELDS = 256
# The name holds the version of the format.
_FOLDER_NAME = "fastloader-index-1"
_IN_TEXT = 1 << 63
_FAR_BUFFER_BYTES = 4 << 20  # Far away, a request for each header costs more than all the bytes.

# This is a record's key, and each field's offset and size. No field starts at 0.
Located = tuple[bytes, dict[str, tuple[int, int]]]


class BadFile(Exception):
    """A format's `scan` raises this with the cause as its text."""


@storable
class TableShard(NamedTuple):
    name: str
    fields: tuple[str, ...]  # KEY comes first.
    spans: np.ndarray  # Each record has an offset and a size for each field, or zeros.
    text: np.ndarray
    raw_bytes: int
    codec: str
    stored_bytes: int

    @property
    def columns(self) -> tuple[StoredColumn, ...]:
        return tuple(StoredColumn(f, "file name" if f == KEY else "bytes", 0) for f in self.fields)

    @property
    def records(self) -> int:
        return len(self.spans)

    def open(self, file: _core.ShardFile) -> _core.RecordShard:
        codec = codecs.OF_RECORDS.get(self.codec)
        return _core.TableShard(
            file, self.spans, self.text, self.raw_bytes, codec, self.stored_bytes
        )

    def key(self, record: int) -> str:
        offset, size = self.spans[record, 0].tolist()
        return system.decode_name(self.text[offset - _IN_TEXT :][:size].tobytes())


class TableFile(RecordFile):
    """Reads one shard, perhaps compressed as a whole. A format only has to `scan` it."""

    advice = ""

    @staticmethod
    def scan(file: IO[bytes]) -> Iterator[Located]:
        """Seeks only forwards. Raises BadFile, above all for a file that is cut short."""
        raise NotImplementedError

    @classmethod
    def read(cls, store: Store, name: str, version: int, opening: Opening) -> RecordFile:
        directory = opening.cache and opening.cache.directory
        digest = hashlib.blake2b(os.fsencode(f"{cls.format} {name}"), digest_size=16).hexdigest()
        path = directory / _FOLDER_NAME / f"{digest}.npz" if directory else None
        shard = _load(path, name, version) if path else None
        if shard is None:
            shard = cls._index(store, name, opening)
            if path and store.version(name) == version:
                _save(path, shard, version)
        return cls(store, name, version, [shard] if shard.records else [])

    @classmethod
    def choose(
        cls, shards: Sequence[Any], columns: Sequence[str] | None, skip_incomplete: bool
    ) -> Sequence[TableShard]:
        return table_samples.choose(shards, columns, skip_incomplete, cls.advice)

    @classmethod
    def _index(cls, store: Store, name: str, opening: Opening) -> TableShard:
        with store.open(name) as stored:
            stored_bytes = stored.seek(0, os.SEEK_END)
            stored.seek(0)
            source = stored if store.is_local else io.BufferedReader(stored, _FAR_BUFFER_BYTES)  # type: ignore[type-var]
            codec = compression_of(source.read(8))
            if codec == "xz":  # It may be padded, and Python takes zeros for another stream.
                stored_bytes = _end_before_zeros(source, stored_bytes)
            source.seek(0)
            packed: Any = _Prefix(source, stored_bytes)
            file = codecs.TABLE[codecs.OF_RECORDS[codec]].open(packed) if codec else source  # type: ignore[misc]

            def located() -> Iterator[Located]:
                for number, record in enumerate(cls.scan(file)):
                    if not number % 64:
                        opening.note_progress(name, source.tell() / stored_bytes)
                    yield record

            try:
                fields, spans, text = _tabulate(_bounded(located()) if codec else located())
                raw_bytes = file.seek(0, os.SEEK_END)  # This tests a compressed file's checksum.
            except (BadFile, *codecs.STREAM_ERRORS) as error:
                if isinstance(error, OSError) and (error.errno or name in str(error)):
                    raise
                cause = _CUT_SHORT if isinstance(error, EOFError) else error
                raise OSError(f"Cannot read {name!r}: {cause}.") from None
        return TableShard(name, fields, spans, text, raw_bytes, codec, stored_bytes)


_CUT_SHORT = "it is cut short. If it is still being written, wait; otherwise copy it again"


def _end_before_zeros(file: IO[bytes], end: int) -> int:
    while True:
        start = file.seek(max(0, end - (1 << 16)))
        if (kept := len(file.read(end - start).rstrip(b"\0"))) or not start:
            return start + kept
        end = start


class _Prefix:
    def __init__(self, file: IO[bytes], size_bytes: int) -> None:
        self._file, self._left_bytes = file, size_bytes

    def seekable(self) -> bool:
        return True  # A decompressor seeks forwards by reading.

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, self._left_bytes))
        self._left_bytes -= len(data)
        return data


def _bounded(records: Iterator[Located]) -> Iterator[Located]:
    for record in records:
        if max(map(sum, record[1].values())) > MAX_CHUNK_BYTES - (4 << 20):
            raise BadFile("it decompresses to more than the limit of 4 GiB. Decompress it first")
        yield record


def _tabulate(records: Iterator[Located]) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    entries: dict[str, array[int]] = {KEY: array("Q")}  # Each holds records, offsets and sizes.
    text, count = bytearray(), 0
    for key, spans in records:
        entries[KEY].extend((count, _IN_TEXT + len(text), len(key)))
        text += key
        for field, span in spans.items():
            if field not in entries:
                if len(entries) > MAX_FIELDS:
                    cause = f"its samples have over {MAX_FIELDS} kinds of field, the limit."
                    raise BadFile(f"{cause}{dotted_key(system.decode_name(key), [field])}"[:-1])
                entries[field] = array("Q")
            entries[field].extend((count, *span))
        count += 1
    fields = (KEY, *sorted(entries.keys() - {KEY}))
    table = np.zeros((count, len(fields), 2), np.uint64)
    for position, field in enumerate(fields):
        listed = np.array(entries[field], np.uint64).reshape(-1, 3)
        table[listed[:, 0], position] = listed[:, 1:]
    return fields, table, np.frombuffer(bytes(text), np.uint8)


def _load(path: Path, name: str, version: int) -> TableShard | None:
    """Whatever is wrong with it, the shard is only indexed again. Zip has checksums."""
    try:
        with open(path, "rb") as file, np.load(file) as saved:
            indexed_version, raw_bytes, stored_bytes = saved["numbers"].tolist()
            codec, *fields = saved["names"].tolist()
            if indexed_version != version:
                return None
            spans, text = saved["spans"], saved["text"]
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return None
    return TableShard(name, tuple(fields), spans, text, raw_bytes, codec, stored_bytes)


def _save(path: Path, shard: TableShard, version: int) -> None:
    numbers = np.array([version, shard.raw_bytes, shard.stored_bytes], np.uint64)
    names = np.array([shard.codec, *shard.fields])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Other jobs may be reading.
            draft = Path(folder, path.name)
            np.savez(draft, numbers=numbers, names=names, spans=shard.spans, text=shard.text)
            draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"Cannot keep indexes in {str(path.parent)!r}: {error.strerror}. The next job will "
            "make them again.",
            stacklevel=1,
        )
