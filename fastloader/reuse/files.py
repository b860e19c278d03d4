"""Snapshots of open files. A file's own changes are seen through its descriptor: descriptors.py."""

import io
from typing import Any

from numpy.lib.npyio import NpzFile

from fastloader.handles import hdf5
from fastloader.reuse.snapshot import Identity, Spot


def visit_handle(spot: Spot, handle: Any) -> None:
    spot.probe(Identity)
    if type(handle) is NpzFile:
        spot.probe(lambda it: it.zip is None)
    elif handle.id and not hdf5.reads_plain_file(handle):
        raise spot.uncomparable("is an HDF5 file opened with another driver")
    elif spot.scope.by_value:
        spot.probe(lambda it: (hdf5.state(it) or ())[1:])
    else:
        spot.probe(hdf5.state)


def visit_stream(spot: Spot, stream: Any) -> None:
    """A file object that `open()` made."""
    if stream.closed:
        spot.probe(lambda it: it.closed)
        return
    is_text = isinstance(stream, io.TextIOWrapper)
    binary = stream.buffer if is_text else stream
    if type(getattr(binary, "raw", binary)) is not io.FileIO or not stream.seekable():
        raise spot.uncomparable(f"is a {type(stream).__name__} on no plain file")
    if stream.writable():
        # A text file that is also read is still most likely a log, whose lines must follow on.
        if stream.readable() and not is_text:
            spot.snapshot.updated_files.add(stream.fileno())
        raise spot.uncomparable("is a file that is open for writing")
    spot.probe(Identity)
    spot.probe(lambda it: it.tell(), lambda it, saved: it.seek(saved))


def visit_memory_stream(spot: Spot, stream: io.BytesIO | io.StringIO) -> None:
    spot.probe(lambda it: None if it.closed else it.tell(), lambda it, saved: it.seek(saved))
    if not stream.closed:
        spot.spend(len(stream.getvalue()) / 5e9)
        spot.probe(lambda it: it.getvalue())
