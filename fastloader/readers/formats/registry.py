"""Lists every file format that we read or refuse, and tells which of them a file is."""

import functools
import lzma
import os
import pkgutil
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from fastloader.readers.storage.stores import Store, not_found

_START_BYTES = 512


class Format(NamedTuple):
    """Recognises a format. Its reader is given as "module:Class", and imported on first use."""

    what: str  # It completes "it is" in a message.
    magic: bytes | tuple[bytes, ...] | Callable[[bytes], bool] = ()
    way_out: str = ""
    name: str = ""
    arrays: str = ""  # This names a subclass of Part.
    records: str = ""  # This names a subclass of RecordFile.
    named_like: str = ""  # This pattern for file names counts only after the magic.
    marks: tuple[str, ...] = ()  # A folder is of this format if it has one of these files.
    codec: str = ""  # A table of records may be compressed with it as a whole.

    def begins(self, start: bytes) -> bool:
        return self.magic(start) if callable(self.magic) else start.startswith(self.magic)

    def refusal(self, name: str, wanted: "Format | None" = None) -> str:
        reader = "open and ArrayDataset" if self.arrays else "RecordDataset"
        way_out = self.way_out or f"Read it with fastloader.{reader}."
        what = f"{self.what}, not {wanted.what}" if wanted else self.what
        return f"Cannot read {name!r}: it is {what}. {way_out}"


def _is_tar(start: bytes) -> bool:
    with suppress(zlib.error, lzma.LZMAError):
        if (codec := compression_of(start)) == "gz":
            start = zlib.decompressobj(wbits=31).decompress(start, _START_BYTES)
        elif codec == "xz":
            start = lzma.LZMADecompressor().decompress(start, _START_BYTES)
    return start[257:262] == b"ustar"


_ARRAYS = "Read it with fastloader.open and ArrayDataset"
_UNPACK = "Unpack it first."
NPY = Format(
    "a .npy file", b"\x93NUMPY", f"{_ARRAYS}, or FileDataset.", ".npy", arrays="npy:NpyPart"
)
HDF5 = Format("an HDF5 file", b"\x89HDF", name="HDF5", arrays="hdf5:Hdf5Part")
ZARR = Format(
    "a Zarr store", name="Zarr", arrays="zarr:ZarrPart", marks=("zarr.json", ".zarray", ".zgroup")
)
ARRAY_RECORD = Format(
    "an ArrayRecord file",
    bytes.fromhex("83af70d10d884a3f 0000000000000000 4000000000000000"),
    name="ArrayRecord",
    records="array_record:ArrayRecordFile",
    named_like=r"\.(array_?records?|riegeli)\b",
)
LFS = Format("a Git LFS pointer", b"version https://git-lfs", "Run `git lfs pull`.")

# The first row that matches decides.
FORMATS = (
    NPY,
    HDF5,
    ZARR,
    Format(
        "a .npz or zip file",
        (b"PK\x03\x04", b"PK\x05\x06"),
        f"{_ARRAYS}, or pack its files with tar.",
        name=".npz",
        arrays="npy:NpzPart",
    ),
    Format("an MDS dataset", name="MDS", records="mds:MdsFolder", marks=("index.json",)),
    ARRAY_RECORD,
    Format(
        "a tar file",
        _is_tar,
        name="tar",
        records="tar:TarFile",
        named_like=r"\.(tar(\.(gz|bz2|xz|zstd?|lz4))?|tgz|tbz2?|txz|tzst)($|\?)",
    ),
    LFS,
    Format("empty", lambda start: not start, "Its writer may not have been closed."),
    Format("a git-annex pointer", b"/annex/objects/", "Run `git annex get`."),
    Format("a web page", (b"<!DOCTYPE", b"<html"), "Its download has probably failed."),
    Format("compressed with gzip as a whole", b"\x1f\x8b\x08", _UNPACK, codec="gz"),
    Format("compressed with bzip2 as a whole", b"BZh", _UNPACK, codec="bz2"),
    Format("compressed with xz as a whole", b"\xfd7zXZ\0", _UNPACK, codec="xz"),
    Format("compressed with zstd as a whole", b"\x28\xb5\x2f\xfd", _UNPACK),
    Format("compressed with LZ4 as a whole", b"\x04\x22\x4d\x18", _UNPACK),
    Format("NetCDF-3", b"CDF", "Pass xarray.open_dataset(path)[key], or run `nccopy -k nc4`."),
    Format("HDF4", b"\x0e\x03\x13\x01", "Convert it with h4toh5."),
    Format("a GRIB file", b"GRIB", "Open it with xarray, and pass the variable."),
    Format("a Parquet file", b"PAR1", "Read that table with pyarrow or Hugging Face's datasets."),
    Format("a MATLAB 7.3 file that is cut short or damaged", b"MATLAB 7.3", "Copy it again."),
    Format(
        "a MATLAB file older than version 7.3, or damaged",
        b"MATLAB 5.0",
        "Pass scipy.io.loadmat(path)[key], or save it with -v7.3.",
        named_like=r"\.mat$",
    ),
    Format("one MDS shard", (), "Give the folder to RecordDataset.", named_like=r"\.mds"),
)


class HoldsRecords(OSError):
    """A file that was opened as an array is of a record format."""


class NotRecords(OSError, ValueError):
    """A file that was opened for records is something else. Handlers of either type catch it."""


@functools.cache
def _load(reader: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{reader}")


def record_names() -> str:
    return ", ".join(it.name for it in FORMATS if it.records)


def compression_of(start: bytes) -> str:
    return next((it.codec for it in FORMATS if it.codec and it.begins(start)), "")


def by_contents(store: Store, name: str) -> Format | None:
    with store.open(name) as file:
        start = file.read(_START_BYTES)
    return next((it for it in FORMATS if it.begins(start)), None)


def by_name(name: str) -> Format | None:
    base = name.rpartition("/")[2]
    for it in FORMATS:
        if base in it.marks or (it.named_like and re.search(it.named_like, base, re.IGNORECASE)):
            return it
    return None


def of_folder(store: Store, *folders: str) -> Format | None:
    marks = ((it, f"{folder}/{mark}") for it in FORMATS for folder in folders for mark in it.marks)
    return next((it for it, file in marks if store.version(file)), None)


def of_file(store: Store, name: str) -> Format | None:
    found = by_contents(store, name)
    if found and (found.arrays or found.records):
        return found
    with store.open(name) as file:  # HDF5 may begin after a user block of 512 << n bytes.
        for shift in range((max(0, file.seek(0, os.SEEK_END) - 1) >> 9).bit_length()):
            file.seek(512 << shift)
            if file.read(8) == b"\x89HDF\r\n\x1a\n":
                return HDF5
    named = by_name(name)
    is_packed_table = found and found.codec and named and named.records
    return named if is_packed_table else found or named


def array_reader(store: Store, name: str, key: str | None) -> tuple[Any, str]:
    """Gives the Part class for a file or folder, and its name without a final "zarr.json"."""
    folder, _, base = name.rpartition("/")
    if found := next((it for it in FORMATS if base in it.marks), None):
        name = folder
    elif (kind := store.kind(name)) == "file":
        if not (found := of_file(store, name)):
            names = ", ".join(it.name for it in FORMATS if it.arrays)
            with store.open(name) as file:
                raise OSError(
                    f"Cannot read {name!r}: it is of no known format ({names}). It starts with "
                    f"{file.read(12)!r}. For a file of bare numbers, pass dtype=."
                )
    # An object store has no folders, and a store's root need not have metadata of its own.
    elif not (found := of_folder(store, name, *([f"{name}/{key.strip('/')}"] if key else []))):
        if kind is None:
            raise not_found(name)
        raise OSError(
            f"Cannot read {name!r}: it is a folder, but not a Zarr store. To join the files in it, "
            f"pass a glob such as {name + '/*.npy'!r}."
        )
    if not found.arrays:
        raise (HoldsRecords if found.records else OSError)(found.refusal(name))
    return _load(found.arrays), name


def record_reader(store: Store, name: str) -> Any:
    """Gives the RecordFile class for a file, or None. Its name counts too, so damage is noticed."""
    found = by_contents(store, name)
    found = found if found and found.records else by_name(name)
    return _load(found.records) if found and found.records else None
