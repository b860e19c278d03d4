"""The codecs of record files that the extension does not decode itself."""

import bz2
import functools
import os
import zlib
from importlib.util import find_spec

from fastloader import _core
from fastloader.formats import codecs

NAMES = ("br", "bz2", "gz", "snappy", "zstd")
_PACKAGES = {"br": "brotli", "snappy": "cramjam", "zstd": "zstandard"}


@functools.cache
def decompressor() -> _core.Decompressor:
    codecs.available(_core.Codec.GZIP)  # Loads libdeflate.
    brotli = find_spec("_brotli")
    library = brotli.origin if brotli and brotli.has_location else None
    return _core.Decompressor(os.fsencode(library or ""), _decompress)


def _decompress(codec: str, data: bytes, size: int) -> bytes | str:
    """At most about `size` bytes, or in words why there are none."""
    try:
        return _DECODERS[codec](data, size)
    except ImportError as error:
        raise ImportError(
            f"These records are compressed with {codec}: `pip install {_PACKAGES[codec]}`."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Each library has exceptions of its own.
        return f"its {codec} data does not decode ({error})"


def _brotli(data: bytes, size: int) -> bytes:
    import brotli

    return brotli.Decompressor().process(data, output_buffer_limit=size + 1)


def _bzip2(data: bytes, size: int) -> bytes:
    return _whole(bz2.BZ2Decompressor(), data, size)


def _gzip(data: bytes, size: int) -> bytes:
    return _whole(zlib.decompressobj(wbits=16 + zlib.MAX_WBITS), data, size)


def _whole(stream: "bz2.BZ2Decompressor | zlib._Decompress", data: bytes, size: int) -> bytes:
    decoded = stream.decompress(data, size + 1)
    if not stream.eof:  # The checksum comes last.
        raise ValueError(f"it does not end after {size} bytes")
    return decoded


def _snappy(data: bytes, size: int) -> bytes:
    from cramjam import snappy

    return bytes(snappy.decompress_raw(data)) if snappy.decompress_raw_len(data) == size else b""


def _zstd(data: bytes, size: int) -> bytes:
    import zstandard

    return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(size + 1)


_DECODERS = {"br": _brotli, "bz2": _bzip2, "gz": _gzip, "snappy": _snappy, "zstd": _zstd}
