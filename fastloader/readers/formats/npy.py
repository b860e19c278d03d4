"""Reads NumPy's .npy files, alone or in a .npz archive."""

import ast
import functools
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np

from fastloader import _core
from fastloader._core import Codec
from fastloader.contract.pickles import storable
from fastloader.readers.formats import codecs
from fastloader.readers.formats.part import (
    Box,
    Part,
    Shape,
    choose_key,
    cut,
    is_number,
    one_chunk_table,
)
from fastloader.readers.formats.registry import NPY
from fastloader.readers.storage.stores import Store

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, UnicodeError, RuntimeError)
MAX_HEADER_BYTES = 1 << 20
# A stored member's checksum covers all of it, so it is checked once, when that is quick.
MAX_CHECKED_MEMBER_BYTES = 256 << 20


@storable
class Header(NamedTuple):
    raw: bytes
    shape: Shape
    dtype: np.dtype
    is_fortran: bool

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@functools.lru_cache(maxsize=16)  # The files of one dataset have few different headers.
def _parse(text: str) -> tuple[Shape, np.dtype, bool]:
    try:
        fields = ast.literal_eval(text)
    except SyntaxError:
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=\s*[,)])", "", text))
    shape, is_fortran = fields["shape"], fields["fortran_order"]
    is_shape = isinstance(shape, tuple) and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or not isinstance(is_fortran, bool):
        raise ValueError("bad shape or order")
    dtype = np.lib.format.descr_to_dtype(fields["descr"])
    if dtype.shape:
        raise ValueError("bad element type")
    return shape, dtype, is_fortran


def read_header(file: IO[bytes], label: str) -> Header:
    """NumPy's own reader has no public form for version 3, and refuses long headers."""
    start = file.read(8)
    if len(start) < 8 or not NPY.begins(start):
        raise OSError(f"Cannot read {label}: it is {'not a .npy file' if start else 'empty'}.")
    if start[6] not in (1, 2, 3):
        raise OSError(f"Cannot read {label}: .npy version {start[6]}.{start[7]} is unknown.")
    size_field = file.read(2 if start[6] == 1 else 4)
    size = int.from_bytes(size_field, "little")
    if size > MAX_HEADER_BYTES:
        raise OSError(f"Cannot read {label}: its header has {size:,} bytes, over the 1 MiB limit.")
    text = file.read(size)
    try:
        if len(text) < size:
            raise ValueError("it is cut short")
        shape, dtype, is_fortran = _parse(text.decode("utf-8" if start[6] == 3 else "latin-1"))
    except Exception as error:  # Parsing arbitrary text fails in many ways.
        raise OSError(f"Cannot read {label}: its .npy header is damaged ({error}).") from error
    if dtype.hasobject:
        raise ValueError(
            f"{label} holds pickled Python objects, which are not read because that runs code. "
            "If you trust it, pass on the result of np.load(..., allow_pickle=True)."
        )
    return Header(start + size_field + text, shape, dtype, is_fortran)


def check_size(header: Header, size_bytes: int, label: str) -> None:
    needed = len(header.raw) + header.data_bytes
    if size_bytes < needed:
        raise OSError(
            f"Cannot read {label}: its only chunk ends at byte {needed:,}, but it has "
            f"{size_bytes:,} bytes. If it is still being written, wait; otherwise copy it again."
        )


def read_values(file: IO[bytes], header: Header, label: str) -> np.ndarray:
    data = np.empty(header.data_bytes, np.uint8)
    check_size(header, len(header.raw) + file.readinto(data), label)  # type: ignore[attr-defined]
    return np.ndarray(header.shape, header.dtype, data, order="F" if header.is_fortran else "C")


class NpyPart(Part):
    format = "npy"
    store: Store

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.file, self.version = store, name, store.version(name)
        self.label = repr(name)
        with store.open(name) as file:
            self._describe(read_header(file, self.label))
            check_size(self.header, file.seek(0, os.SEEK_END), self.label)

    def _describe(self, header: Header) -> None:
        self.header = header
        self.shape, self.dtype = header.shape, header.dtype
        self.is_direct = header.data_bytes == 0
        self.start, self.stored_bytes = len(header.raw), header.data_bytes
        self.stages: list[codecs.Stage] = []
        if not is_number(self.dtype):
            self.obstacle = f"its elements ({self.dtype.str}) are not numbers"

    def chunk_map(self) -> _core.ChunkMap:
        codecs.load_libraries()
        layout = self.layout(
            self.stages,
            axis_order=tuple(reversed(range(len(self.shape)))) if self.header.is_fortran else None,
            header_bytes=len(self.header.raw) if self.stages else 0,
        )
        table = one_chunk_table(self.start, self.stored_bytes)
        file = os.fsencode(self.file)
        return _core.table_map(layout, self.store.core, file, self.version, table, None)

    def read_box(self, box: Box) -> np.ndarray:
        return cut(np.zeros(self.shape, self.dtype), box)  # Only an array of no bytes is direct.

    def for_field(self, name: str) -> Part:
        return self.replace(obstacle=None) if self.stages or not self.is_decoded else self

    def reopen(self) -> Part:
        return NpyPart(self.store, self.file)


@contextmanager
def _archive(store: Store, name: str, label: str) -> Iterator[tuple[IO[bytes], zipfile.ZipFile]]:
    try:
        with store.open(name) as file, zipfile.ZipFile(file) as archive:
            yield file, archive
    except _ZIP_ERRORS as error:
        message = f"Cannot read {label}: the archive or this chunk of it is damaged ({error})."
        raise OSError(message) from error
    except OSError as error:
        if name in str(error) or label in str(error):
            raise
        raise OSError(f"Cannot read {label}: {error}.") from error


def _members(archive: zipfile.ZipFile, name: str) -> dict[str, zipfile.ZipInfo]:
    members = {
        member.filename[:-4]: member
        for member in archive.infolist()
        if member.filename.lower().endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }
    if not members:
        raise OSError(
            f"Cannot read {name!r}: it is a zip archive without .npy files. For a zipped Zarr "
            "store or a torch.save file, open it with its library and pass the array."
        )
    return members


class NpzPart(NpyPart):
    format = "npz"

    def __init__(self, store: Store, name: str, key: str | None) -> None:
        self.store, self.file, self.version = store, name, store.version(name)
        with _archive(store, name, repr(name)) as (file, archive):
            members = _members(archive, name)
            if key is not None and key not in members:
                key = key.strip("/").removesuffix(".npy")
            self.key = key if key in members else choose_key(list(members), key, name)
            self.label = f"{self.key!r} in {name!r}"
            member = members[self.key]
            self.member = member.filename
            with archive.open(member) as contents:
                self._describe(read_header(contents, self.label))
            check_size(self.header, member.file_size, self.label)
            file.seek(member.header_offset + 26)  # The name and the extra field are so long.
            start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))

        self.is_decoded = member.compress_type != zipfile.ZIP_STORED
        if not self.is_decoded:
            self.start += start
            return
        self.start, self.stored_bytes = start, member.compress_size
        self.codecs = (zipfile.compressor_names.get(member.compress_type, "unknown"),)  # type: ignore[attr-defined]
        has_no_tail = member.file_size == len(self.header.raw) + self.header.data_bytes
        stages: list[codecs.Stage] = [(Codec.DEFLATE, 0), (Codec.EXPECT_CRC32, member.CRC)]
        if member.compress_type != zipfile.ZIP_DEFLATED or not has_no_tail:
            self.obstacle = f"it is compressed with {self.codecs[0]}"
        elif missing := codecs.first_missing(codec for codec, _ in stages):
            self.obstacle = missing
        else:
            self.stages = stages

    @classmethod
    def from_file(cls, store: Store, name: str, key: str | None) -> Part:
        return cls(store, name, key)

    @classmethod
    def keys_in(cls, store: Store, name: str) -> list[str]:
        with _archive(store, name, repr(name)) as (_, archive):
            return list(_members(archive, name))

    def prepare(self) -> None:
        if self.is_decoded or not self.store.is_local:
            return
        if self.header.data_bytes <= MAX_CHECKED_MEMBER_BYTES:
            with self._contents() as contents:
                while contents.read(1 << 20):  # The end raises if the checksum differs.
                    pass

    @contextmanager
    def _contents(self) -> Iterator[IO[bytes]]:
        with (
            _archive(self.store, self.file, self.label) as (_, archive),
            archive.open(self.member) as contents,
        ):
            yield contents

    def chunk_map(self) -> _core.ChunkMap:
        if self.stages or not self.is_decoded:
            return super().chunk_map()
        pending = np.zeros(4, np.uint64)  # It stays so, and the chunk comes from read_box().
        layout = self.layout([(Codec.DEFLATE, 0)])
        storage, file = self.store.core, os.fsencode(self.file)
        return _core.table_map(layout, storage, file, self.version, pending, self.read_chunk)

    def read_box(self, box: Box) -> np.ndarray:
        with self._contents() as contents:
            values = read_values(contents, read_header(contents, self.label), self.label)
        return cut(values, box)

    def reopen(self) -> Part:
        return NpzPart(self.store, self.file, self.key)
