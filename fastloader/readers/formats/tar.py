"""Reads WebDataset's shards, in which neighbouring files with one stem make a sample.

Python's tarfile is not used. It takes a damaged or missing header for the end of the archive, which
would drop samples in silence, and is several times slower.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from fastloader import system
from fastloader.readers.formats.record_table import KEY, BadFile, Located, TableFile

_BLOCK = 512
_MAX_EXTENSION_BYTES = 16 << 20
_MAX_PADDING_BYTES = 2 << 20
_MAX_RECORD_BYTES = 64 << 20  # `tar -b` pads to a whole record.
_METADATA = re.compile(rb"__[^/]*__($|/)")
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")


class TarFile(TableFile):
    format = "tar"
    is_archive = True
    advice = " A sample's files must be neighbours, as from `tar --sort=name --hard-dereference`."

    @staticmethod
    def scan(file: IO[bytes]) -> Iterator[Located]:
        key, fields = b"", dict[str, tuple[int, int]]()
        for name, offset, size in _files(file):
            folder, slash, base = name.rpartition(b"/")
            stem, dot, extension = base.partition(b".")
            if not (stem and dot) or _METADATA.match(name):
                continue
            if folder + slash + stem != key:
                if fields:
                    yield key, fields
                key, fields = folder + slash + stem, {}
            if (field := system.decode_name(extension).lower()) in fields or field == KEY:
                sample = system.decode_name(key)
                raise BadFile(f"its sample {sample!r} has the field {field!r} twice")
            fields[field] = offset, size
        if fields:
            yield key, fields


def _files(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    at, extended = 0, dict[bytes, bytes]()
    header = _read(file, 0, _BLOCK)
    while _is_header(header):
        at, kind = at + _BLOCK, header[156]
        size = _number(header[124:136])
        if kind in b"LKxXg":
            if size > _MAX_EXTENSION_BYTES:
                raise BadFile(f"a header has {size:,} bytes, over the limit of 16 MiB")
            data = _read(file, at, size)
            if kind in b"LxX":
                extended |= {b"path": _text(data)} if kind in b"L" else _pax_records(data)
        else:
            size = _number(extended[b"size"], 10) if b"size" in extended else size
            name = _text(header[:100])
            if header[257:263] == b"ustar\0" and header[345]:  # GNU has times in that place.
                name = _text(header[345:500]) + b"/" + name
            name = extended.get(b"path", name)
            if kind in b"S" or (extended and any(k.startswith(b"GNU.sparse") for k in extended)):
                shown = system.decode_name(name)
                raise BadFile(f"{shown!r} is a sparse file. Pack it without --sparse")
            if kind in b"0\x007":
                yield name, at, size
            size, extended = 0 if kind in b"123456" else size, {}  # Links and folders have no data.
        at += size + -size % _BLOCK
        header = _read(file, at, _BLOCK)
    _check_end(file, at, header)


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    # A file system refuses to seek beyond its largest file.
    is_inside = offset < 1 << 43 and file.seek(offset) == offset
    if not is_inside or len(data := file.read(size)) < size:
        raise EOFError
    return data


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes, base: int = 8) -> int:
    if field[:1] == b"\x80":  # GNU writes 8 GiB and more this way.
        return int.from_bytes(field[1:], "big")
    with suppress(ValueError):
        if (number := int(_text(field).strip() or b"0", base)) >= 0:
            return number
    raise BadFile("a header is damaged")


def _is_header(block: bytes) -> bool:
    """Is true if its bytes add up to its checksum, in whose place they count as spaces."""
    try:
        wanted = int(_text(block[148:156]), 8) - 8 * 32 + sum(block[148:156])
    except ValueError:
        return False
    # Half of an Adler-32 is that sum, and quicker. Some old writers added signed bytes.
    is_sum = (zlib.adler32(block, 0) & 0xFFFF) == wanted % 65521
    return is_sum or wanted == sum(memoryview(block).cast("b"))


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(data) and data[at]:
        match = _PAX_RECORD.match(data, at)
        if match is None or not match.end() < (at := at + int(match[1])) <= len(data):
            raise BadFile("a pax header is damaged")
        records[match[2]] = data[match.end() : at - 1]
    return records


def _check_end(file: IO[bytes], at: int, block: bytes) -> None:
    """An unfinished download has zeros too, so only padding may follow them."""
    if any(block):
        raise BadFile(f"the header at byte {at:,} is damaged" if at else "it is not a tar file")
    rest = file.read(_MAX_PADDING_BYTES + 1)
    if len(rest) > _MAX_PADDING_BYTES:
        rest += file.read(_MAX_RECORD_BYTES)
    size = at + _BLOCK + len(rest)
    # Long padding is believed only if it fills up a record whose size is a power of two.
    longest = max(_MAX_PADDING_BYTES, min(size & -size, _MAX_RECORD_BYTES) + _BLOCK)
    used = len(rest.rstrip(b"\0"))
    blocks = (rest[start : start + _BLOCK] for start in range(0, used, _BLOCK))
    if len(rest) > longest or any(map(_is_header, blocks)):
        raise BadFile(
            f"it ends at byte {at:,}, but more follows. It is damaged, not fully downloaded, "
            "several archives joined with cat, or padded by a `tar -b` that is no power of two"
        )
