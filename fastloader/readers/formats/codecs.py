"""Lists what each format calls the codecs, and what decodes them here."""

import bz2
import functools
import gzip
import io
import lzma
import os
import warnings
import zlib
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

from fastloader import _core, system
from fastloader._core import Codec
from fastloader.compat.frames import users_stack_level
from fastloader.contract.pickles import storable

Filter = tuple[str, str, float, float]  # It has the stored and decoded type, scale and offset.
Stage = tuple[Codec, int | Filter]
storable(Codec)
STREAM_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_DEFLATE = "libdeflate, from `pip install deflate`"
_BLOSC = "the library of the blosc2 wheel, which was missing when fastloader was built"


def _brotli(data: bytes, size: int) -> bytes:
    import brotli

    return brotli.Decompressor().process(data, output_buffer_limit=size + 1)


def _snappy(data: bytes, size: int) -> bytes:
    from cramjam import snappy

    return bytes(snappy.decompress_raw(data)) if snappy.decompress_raw_len(data) == size else b""


def _zstd(file: IO[bytes]) -> Any:
    import zstandard

    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)


class Known(NamedTuple):
    name: str  # numcodecs calls it so too, if `is_in_zarr`.
    is_in_zarr: bool = False
    hdf5: tuple[int, str] | None = None  # The HDF Group registers these.
    records: str | None = None
    library: str | None = None
    # Python decodes records with one of these: as a stream, or up to a given size.
    open: Callable[[IO[bytes]], Any] | None = None
    decode: Callable[[bytes, int], bytes] | None = None
    package: str | None = None


TABLE = {
    Codec.ZLIB: Known("zlib", True, (1, "gzip"), library=_DEFLATE),
    Codec.GZIP: Known("gzip", True, records="gz", library=_DEFLATE, open=gzip.open),
    Codec.DEFLATE: Known("deflate", library=_DEFLATE),
    Codec.EXPECT_CRC32: Known("CRC-32", library=_DEFLATE),
    Codec.ZSTD: Known("zstd", True, (32015, "zstd"), "zstd", _BLOSC, _zstd, package="zstandard"),
    Codec.LZ4_SIZED: Known("lz4", True, library=_BLOSC),
    Codec.LZ4_HDF5: Known("lz4", hdf5=(32004, "lz4"), library=_BLOSC),
    Codec.BLOSC: Known("blosc", True, (32001, "blosc"), library=_BLOSC),
    Codec.BLOSC2_FRAME: Known("blosc2", hdf5=(32026, "blosc2"), library=_BLOSC),
    Codec.LZF: Known("lzf", hdf5=(32000, "lzf")),
    Codec.SHUFFLE: Known("shuffle", True, (2, "shuffle")),
    Codec.FLETCHER32: Known("fletcher32", True, (3, "fletcher32")),
    Codec.CRC32C: Known("crc32c", True),
    Codec.BROTLI: Known("brotli", records="br", decode=_brotli, package="brotli"),
    Codec.BZIP2: Known("bzip2", records="bz2", open=bz2.open),
    Codec.SNAPPY: Known("snappy", records="snappy", decode=_snappy, package="cramjam"),
    Codec.XZ: Known("xz", records="xz", open=lzma.open),
    Codec.CAST: Known("quantize"),
    Codec.DELTA: Known("delta"),
    Codec.SCALE_OFFSET: Known("fixedscaleoffset"),
}
OF_ZARR = {known.name: codec for codec, known in TABLE.items() if known.is_in_zarr}
OF_FILTERS = {TABLE[c].name: c for c in (Codec.CAST, Codec.DELTA, Codec.SCALE_OFFSET)}
OF_HDF5 = {known.hdf5[0]: (known.hdf5[1], codec) for codec, known in TABLE.items() if known.hdf5}
OF_RECORDS = {known.records: codec for codec, known in TABLE.items() if known.records}


def _file_of(module: str) -> str | None:
    try:
        spec = find_spec(module)
    except ImportError:
        return None
    return spec.origin if spec and spec.has_location else None


@functools.cache
def load_libraries() -> bool:
    """Must run in each process before it decodes. Returns whether libdeflate is there."""
    _core.set_fallback_decoder(_decode_in_python)
    if brotli := _file_of("_brotli"):
        _core.load_brotli(os.fsencode(brotli))
    places = _file_of("deflate._deflate"), *system.DEFLATE_LIBRARIES
    return any(place and _core.load_libdeflate(os.fsencode(place)) for place in places)


def missing_library(codec: Codec) -> str | None:
    """Names what the extension lacks to decode it at full speed."""
    library, has_libdeflate = TABLE[codec].library, load_libraries()
    is_complete = _core.codec_is_available(codec) and (has_libdeflate or library != _DEFLATE)
    return None if is_complete else library


@functools.cache
def _is_native(codec: Codec) -> bool:
    if library := missing_library(codec):
        warnings.warn(
            f"Reading {TABLE[codec].name} data is slower than it should be here: fastloader needs "
            f"{library}.",
            stacklevel=users_stack_level(),
        )
    return _core.codec_is_available(codec)


def first_missing(codecs: Iterable[Codec]) -> str | None:
    """Says which has no native decoder, and warns once if a library is missing."""
    missing = next((codec for codec in codecs if not _is_native(codec)), None)
    return None if missing is None else f"there is no native {TABLE[missing].name} decoder here"


def _decode_in_python(codec: Codec, data: bytes, size: int) -> bytes:
    """Gives at most about `size` bytes. C++ reports a ValueError as damage to the record."""
    known = TABLE[codec]
    try:
        if known.open:  # The checksum comes last, so one more byte is asked for.
            return known.open(io.BytesIO(data)).read(size + 1)
        if known.decode:
            return known.decode(data, size)
    except ImportError as error:
        raise ImportError(
            f"These records are compressed with {known.name}: `pip install {known.package}`."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Each library has exceptions of its own.
        raise ValueError(f"its {known.name} data does not decode ({error})") from None
    raise ValueError(f"there is no {known.name} decoder")
