"""Pickles a file that is open for reading, and an archive on one, as the way to open it again."""

import bz2
import gc
import gzip
import io
import lzma
import os
import threading
import zipfile
from typing import Any

from fastloader import system
from fastloader.compat import cpython

_LOCK = type(threading.RLock())
_STREAMS = (io.FileIO, io.BufferedReader, io.TextIOWrapper)
_DECOMPRESSORS = (gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile)


def path_of(descriptor: int, name: str) -> str:
    """The file's name may be relative to a directory that the parent has left."""
    if (path := system.path_of(descriptor)) is None:
        return os.path.abspath(name)
    return name if os.path.realpath(name) == path else path


def reduce(candidate: Any) -> Any:
    """NotImplemented for anything else. A TarFile needs no more than that its file pickles."""
    kind = type(candidate)
    if kind in _STREAMS:
        return _reduce_stream(candidate)
    if kind in _DECOMPRESSORS:
        return _reduce_decompressor(candidate)
    if kind is zipfile.ZipFile and candidate.mode == "r":
        members = vars(candidate)
        locks = [name for name, value in members.items() if type(value) is _LOCK]
        return _blank_zip, (locks,), {k: v for k, v in members.items() if k not in locks}
    return NotImplemented


def _reduce_stream(stream: Any) -> Any:
    is_text = type(stream) is io.TextIOWrapper
    if stream.closed:
        return _closed, (is_text,)
    binary = stream.buffer if is_text else stream
    if type(getattr(binary, "raw", binary)) is not io.FileIO:
        return NotImplemented
    if stream.writable() or not stream.seekable():
        return NotImplemented
    descriptor, name = stream.fileno(), stream.name
    path = path_of(descriptor, "" if isinstance(name, int) else os.fsdecode(name))
    if not (os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(descriptor))):
        return NotImplemented  # It has been replaced or deleted, so the name is another file's.
    options: dict[str, Any] = {"mode": "rb", "buffering": 0 if type(stream) is io.FileIO else -1}
    if is_text:
        options = {
            "encoding": stream.encoding,
            "errors": stream.errors,
            "newline": _newline(stream),
        }
    return _open_at, (path, options, stream.tell())


def _newline(stream: io.TextIOWrapper) -> str | None:
    """The argument that it was opened with, which it does not tell but shows in what it holds."""
    held = gc.get_referents(stream)
    for decoder in held:
        if isinstance(decoder, io.IncrementalNewlineDecoder):
            state = decoder.getstate()
            decoder.reset()
            translates = "\r" not in decoder.decode("\r\n".encode(stream.encoding))
            decoder.setstate(state)
            return None if translates else ""
    return next(each for each in held if type(each) is str and each in ("\n", "\r", "\r\n"))


def _open_at(path: str, options: dict[str, Any], position: int) -> Any:
    stream = open(path, **options)  # noqa: SIM115
    stream.seek(position)
    return stream


def _closed(is_text: bool) -> Any:
    with open(os.devnull, "r" if is_text else "rb") as stream:
        return stream


def _reduce_decompressor(stream: Any) -> Any:
    if stream.closed:
        return _closed, (False,)
    source: Any = stream.fileobj if type(stream) is gzip.GzipFile else cpython.source_of(stream)
    if stream.writable() or type(source) not in _STREAMS:
        return NotImplemented
    path = path_of(source.fileno(), os.fsdecode(source.name))
    return _decompress_at, (type(stream), path, stream.tell())


def _decompress_at(kind: Any, path: str, position: int) -> Any:
    stream = kind(path)
    stream.seek(position)
    return stream


def _blank_zip(locks: list[str]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile.__new__(zipfile.ZipFile)
    vars(archive).update({name: threading.RLock() for name in locks})
    return archive
