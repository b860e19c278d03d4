"""Which codecs the extension can decode here."""

import functools
import os
from importlib.util import find_spec

from fastloader import _core

Stage = tuple[_core.Codec, int]

_DEFLATE = (_core.Codec.ZLIB, _core.Codec.GZIP, _core.Codec.DEFLATE, _core.Codec.EXPECT_CRC32)


def _load_libdeflate() -> None:
    try:
        spec = find_spec("deflate._deflate")
    except ImportError:
        spec = None
    for library in (spec and spec.origin, "libdeflate.so.0", "libdeflate.0.dylib"):
        if library and _core.load_libdeflate(os.fsencode(library)):
            return


@functools.cache
def available(codec: _core.Codec) -> bool:
    """Whether `codec` decodes a known input right. Loads its library on first use."""
    if codec in _DEFLATE:
        _load_libdeflate()
    return _core.codec_is_available(codec)


def first_missing(stages: list[Stage]) -> str | None:
    """In words, why these stages cannot be decoded natively, if they cannot."""
    for codec, _ in stages:
        if not available(codec):
            return f"this installation has no native {codec.name.lower()} decoder"
    return None
