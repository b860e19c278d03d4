"""Pickles open files (h5py's, memmaps, .npz archives and more) as the way to open them again."""

import io
import mmap
import os
import pickle
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from fastloader import system
from fastloader.handles import hdf5, netcdf, plain_files
from fastloader.handles.plain_files import path_of


class Reopener:
    """Reducers for one pickle. Objects of one file share one open file in the worker too."""

    def __init__(self) -> None:
        self._files: dict[object, _Call] = {}

    def reduce(self, candidate: Any) -> Any:
        if type(candidate) is _Call:
            return candidate.function, candidate.arguments
        if type(candidate) is np.memmap:
            return self._reduce_memmap(candidate)
        if type(candidate) is NpzFile:
            return _reduce_npz(candidate)
        if hdf5.is_handle(candidate):
            return self._reduce_hdf5(candidate)
        if netcdf.is_handle(candidate):
            return netcdf.reduce(candidate)
        return plain_files.reduce(candidate)

    def _reduce_hdf5(self, handle: Any) -> Any:
        if not handle.id:
            return _closed_hdf5, (type(handle).__name__,)
        if handle.id.fileno not in self._files:
            self._files[handle.id.fileno] = _describe_hdf5(handle.file)
        is_file = type(handle).__name__ == "File"
        if handle.name is None:
            raise pickle.PicklingError(
                f"Cannot send {handle!r} to a worker: it has no name in {handle.file.filename!r}."
            )
        return _member, (self._files[handle.id.fileno], None if is_file else handle.name)

    def _reduce_memmap(self, view: np.memmap) -> Any:
        whole: Any = view
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        # A copy-on-write map may hold changes that the file lacks. Such arrays travel by value.
        if not (type(whole) is np.memmap and isinstance(whole.base, mmap.mmap)):
            return NotImplemented
        if whole.mode == "c" or not view.size or not _still_maps(whole):
            return NotImplemented
        if id(whole) not in self._files:
            arguments = os.fspath(whole.filename or ""), whole.offset, whole.nbytes
            self._files[id(whole)] = _Call(_map_file, arguments)
        start = view.ctypes.data - whole.ctypes.data  # A slice's .offset is its parent's.
        return _memmap_view, (self._files[id(whole)], start, view.dtype, view.shape, view.strides)


class _Call:
    """Unpickles as `function(*arguments)`, once however often it is named."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments


def _describe_hdf5(file: Any) -> _Call:
    is_writable = file.mode != "r"
    if is_writable:
        file.flush()
    if not hdf5.reads_plain_file(file):
        return _describe_image(file)
    _, slots, size_bytes, weight = file.id.get_access_plist().get_cache()
    options = {"rdcc_nslots": slots, "rdcc_nbytes": size_bytes, "rdcc_w0": weight}
    options["swmr"] = file.swmr_mode
    if is_writable:
        # The parent's lock would keep a reader out, and so would the mark that the newer file
        # format keeps while it is being written, unless the reader is told to expect a writer.
        options["locking"] = False
        is_marked = not file.swmr_mode and file.id.get_create_plist().get_version()[0] >= 3
        if is_marked or _is_locked_against_readers(file):
            return _describe_image(file)
    return _Call(_open_hdf5, (path_of(file.id.get_vfd_handle(), file.filename), options))


def _is_locked_against_readers(file: Any) -> bool:
    """On Windows a lock binds even those who do not ask for one."""
    try:
        with system.read_apart(file.id.get_vfd_handle()) as apart:
            apart.read(1)
    except PermissionError:
        return True
    return False


def _describe_image(file: Any) -> _Call:
    image = file.id.get_file_image()
    try:
        _open_image(image).close()
    except OSError as error:  # Older HDF5 gives such an image a wrong checksum.
        raise OSError(
            f"Cannot send {file.filename!r} to workers while it is open for writing: this version "
            "of HDF5 cannot copy it. Upgrade h5py, or open the file for reading."
        ) from error
    return _Call(_open_image, (image,))


def _open_hdf5(path: str, options: dict[str, Any]) -> Any:
    import h5py

    return h5py.File(path, "r", **options)


def _open_image(image: bytes) -> Any:
    import h5py

    return h5py.File(io.BytesIO(image), "r")


def _member(file: Any, name: str | None) -> Any:
    return file if name is None else file[name]


def _closed_hdf5(kind: str) -> Any:
    """A dataset may keep a handle that it has closed; it is closed in the worker too."""
    import h5py

    with h5py.File(io.BytesIO(), "w") as file:
        return {"File": file, "Group": file["/"], "Dataset": file.create_dataset("x", 0, "u1")}[
            kind
        ]


def _still_maps(whole: Any) -> bool:
    """Tells whether the map's name still leads to the file that it shows."""
    try:
        named = os.stat(whole.filename or "")
        size_bytes = whole.base.size()
    except (OSError, ValueError):
        return False
    start = whole.ctypes.data - whole.offset % mmap.ALLOCATIONGRANULARITY
    is_gone = system.is_mapped_file_gone(start, whole.ctypes.data + whole.nbytes)
    return named.st_size == size_bytes if is_gone is None else not is_gone


def _map_file(path: str, offset: int, size_bytes: int) -> np.memmap:
    # Copy-on-write, because torch's spawned workers write to a copy.
    return np.memmap(path, np.uint8, "c", offset, (size_bytes,))


def _memmap_view(whole: np.memmap, start: int, dtype: Any, shape: Any, strides: Any) -> np.memmap:
    view = np.ndarray.__new__(np.memmap, shape, dtype, whole, start, strides)
    vars(view).update(vars(whole))
    return view


def _reduce_npz(archive: Any) -> Any:
    source = archive.zip and archive.zip.fp
    options = {
        "allow_pickle": archive.allow_pickle,
        "pickle_kwargs": archive.pickle_kwargs,
        "max_header_size": archive.max_header_size,
    }
    if not source:
        return _closed_npz, ()
    if isinstance(source, io.BytesIO):
        return _open_npz, (source.getvalue(), options)
    return _open_npz, (path_of(source.fileno(), os.fsdecode(source.name)), options)


def _open_npz(source: str | bytes, options: dict[str, Any]) -> NpzFile:
    stream = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
    return NpzFile(stream, own_fid=True, **options)


def _closed_npz() -> NpzFile:
    empty = io.BytesIO()
    np.savez(empty)
    with NpzFile(empty) as archive:
        return archive
