"""Reads mosaicml-streaming's MDS, where an `index.json` lists the shards beside it."""

import json
import os
import posixpath
from typing import Any, NamedTuple
from urllib.parse import unquote

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.readers.formats.codecs import OF_RECORDS
from fastloader.readers.formats.record_file import Opening, RecordFile, StoredColumn
from fastloader.readers.formats.registry import LFS
from fastloader.readers.storage.stores import Store

INDEX_NAME = "index.json"
MAX_INDEX_BYTES = 512 << 20
MAX_COLUMNS = 1 << 16
_MAX_SHARD_BYTES = 2**32 - 1


@storable
class Shard(NamedTuple):
    name: str
    columns: tuple[StoredColumn, ...]
    records: int
    raw_bytes: int
    codec: str
    stored_bytes: int

    def open(self, file: _core.ShardFile) -> _core.RecordShard:
        codec = OF_RECORDS.get(self.codec)
        return _core.MdsShard(file, self.records, self.raw_bytes, codec, self.stored_bytes)


class MdsFolder(RecordFile):
    format = "MDS"

    @classmethod
    def read(cls, store: Store, name: str, version: int, opening: Opening) -> RecordFile:
        return cls(store, name, version, [*_shards(store, name)])


def _shards(store: Store, name: str) -> list[Shard]:
    folder = name.rpartition("/")[0]
    with store.open(name) as file:
        if (size := file.seek(0, os.SEEK_END)) > MAX_INDEX_BYTES:
            raise ValueError(
                f"Cannot read {name!r}: it has {size:,} bytes, over the limit of "
                f"{MAX_INDEX_BYTES >> 20} MiB. Divide the shards among several folders."
            )
        file.seek(0)
        text = file.read(size)
    try:
        known_columns: dict[tuple[StoredColumn, ...], tuple[StoredColumn, ...]] = {}
        listed = [_forms_of(entry, folder, known_columns) for entry in _entries(text)]
    except ValueError as error:
        raise ValueError(f"Cannot read {name!r}: {error}.") from None
    listed = [forms for forms in listed if forms[0].records]
    if store.is_local:
        return [_present_form(forms, name) for forms in listed]
    # The writer uploads only the compressed shards, but a copied folder may have only the others.
    sample = next((forms[-1] for forms in listed if len(forms) > 1), None)
    choice = -1 if sample is None or store.version(sample.name) else 0
    return [forms[choice] for forms in listed]


def _entries(text: bytes) -> list[Any]:
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(index, dict) or not isinstance(index.get("shards"), list):
        raise ValueError("it has no list of shards, so it is not an MDS index")
    if index.get("version") != 2:
        raise ValueError(f"it is of MDS version {index.get('version')!r}, and only 2 is known")
    return index["shards"]


def _field(entry: Any, key: str, kind: type) -> Any:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind:
        raise ValueError(f"a shard's {key!r} is {value!r:.80}, not of type {kind.__name__}")
    return value


def _size(entry: Any, key: str, limit: int) -> int:
    if not 0 <= (size := _field(entry, key, int)) <= limit:
        raise ValueError(f"a shard's {key!r} is {size}, outside the limit of 0 to {limit:,}")
    return size


def _forms_of(entry: Any, folder: str, known_columns: dict[Any, Any]) -> list[Shard]:
    if (kind := _field(entry, "format", str)) != "mds":
        raise ValueError(f"its shards are of streaming's format {kind!r}, and only 'mds' is read")
    columns = _columns(entry)
    columns = known_columns.setdefault(columns, columns)
    raw = _field(entry, "raw_data", dict)
    raw_bytes = _size(raw, "bytes", _MAX_SHARD_BYTES)
    records = _size(entry, "samples", max(0, raw_bytes // 4 - 2))
    forms = [Shard(_inside(folder, raw), columns, records, raw_bytes, "", raw_bytes)]
    if entry.get("zip_data") is not None:
        codec = _field(entry, "compression", str).partition(":")[0]
        if codec not in OF_RECORDS:
            raise ValueError(f"a shard has the unknown compression {codec!r}")
        packed = _field(entry, "zip_data", dict)
        stored_bytes = _size(packed, "bytes", 2 * raw_bytes + 1024)
        name = _inside(folder, packed)
        forms.append(Shard(name, columns, records, raw_bytes, codec, stored_bytes))
    return forms


def _columns(entry: Any) -> tuple[StoredColumn, ...]:
    names, encodings, sizes = (
        _field(entry, key, list) for key in ("column_names", "column_encodings", "column_sizes")
    )
    if not 0 < len(names) == len(encodings) == len(sizes) <= MAX_COLUMNS:
        raise ValueError(
            f"a shard has {len(names)} column names, {len(encodings)} encodings and {len(sizes)} "
            f"sizes. They must be equally many, from 1 to {MAX_COLUMNS:,}"
        )
    sizes = [0 if size is None else size for size in sizes]
    if (
        any(type(text) is not str for text in names + encodings)
        or any(type(size) is not int or not 0 <= size <= _MAX_SHARD_BYTES for size in sizes)
        or len(set(names)) < len(names)
    ):
        raise ValueError("a shard's columns have a bad name, encoding or size")
    return tuple(map(StoredColumn, names, encodings, sizes))


def _inside(folder: str, file: dict[str, Any]) -> str:
    """Links are followed, as whoever made them had the folder in hand. The index is only data."""
    path = _field(file, "basename", str).replace("\\", "/")  # Windows may have merged it.
    for reading in (path, unquote(path).replace("\\", "/")):  # A web server takes the second.
        if reading.startswith("/") or "::" in reading or ".." in reading.split("/"):
            raise ValueError(f"the shard {path!r} lies outside its folder")
    if not path.isprintable() or posixpath.normpath(path) == ".":
        raise ValueError(f"{path!r} is not the name of a file")
    return f"{folder}/{posixpath.normpath(path)}"


def _present_form(forms: list[Shard], index_name: str) -> Shard:
    """Picks the first whole one, since an interrupted decompression may have left a part."""
    complaint: OSError | None = None
    for shard in forms:
        try:
            size = os.stat(shard.name).st_size
        except FileNotFoundError:
            continue
        if size == shard.stored_bytes:
            return shard
        with open(shard.name, "rb") as file:
            start = file.read(64)
        complaint = OSError(
            LFS.refusal(shard.name)
            if LFS.begins(start)
            else f"Cannot read {shard.name!r}: it has {size:,} bytes, but {index_name!r} says "
            f"{shard.stored_bytes:,}. If it is still being written, wait; otherwise copy it again."
        )
    raise complaint or FileNotFoundError(
        f"Cannot read {forms[-1].name!r}: there is no such file, though {index_name!r} lists it."
    )
