"""What workers must know about the h5py objects that the parent has open.

Nothing here imports h5py: where nobody has, there are no such objects.
"""

import functools
import sys
from typing import Any


def is_handle_type(kind: type) -> bool:
    h5py = sys.modules.get("h5py")
    return h5py is not None and kind in (h5py.File, h5py.Group, h5py.Dataset)


def is_handle(candidate: object) -> bool:
    return is_handle_type(type(candidate))


def writable_files() -> list[Any]:
    """The low-level ids of the files that this process has open for writing."""
    h5py = sys.modules.get("h5py")
    if h5py is None:
        return []
    h5f = h5py.h5f
    files = {}
    with h5py._objects.phil:  # It keeps other threads from closing a file meanwhile.
        for opened in h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET):
            if opened.fileno not in files:
                files[opened.fileno] = h5py.h5i.get_file_id(opened)
        return [file for file in files.values() if file.get_intent() & h5f.ACC_RDWR]


def flush(files: list[Any]) -> None:
    """Leave nothing dirty in HDF5's caches, which a worker's reads would evict into the file."""
    for file in files:
        sys.modules["h5py"].h5f.flush(file)


def shield(files: list[Any]) -> None:
    """In a forked worker: never close or flush the parent's writable files, which corrupts them."""
    if not files:
        return
    h5py = sys.modules["h5py"]
    numbers = {file.fileno for file in files}
    for file in files:
        for opened in h5py.h5f.get_obj_ids(file):
            h5py.h5i.inc_ref(opened)  # Dropping the last reference would close it too.

    def skip_for_parents(method: Any) -> Any:
        @functools.wraps(method)
        def guarded(self: Any) -> None:
            if not (self.id and self.id.fileno in numbers):
                method(self)

        return guarded

    for kind, name in ((h5py.File, "close"), (h5py.File, "flush"), (h5py.Dataset, "flush")):
        setattr(kind, name, skip_for_parents(getattr(kind, name)))


def reads_plain_file(handle: Any) -> bool:
    h5py = sys.modules["h5py"]
    return h5py.h5i.get_file_id(handle.id).get_access_plist().get_driver() == h5py.h5fd.SEC2


def state(handle: Any) -> tuple[Any, ...] | None:
    """Changes when the handle is closed, or its dataset is refreshed to another shape."""
    return (handle.id.id, getattr(handle.id, "shape", None)) if handle.id else None
