"""What workers must know about the h5py objects that the parent has open.

Nothing here imports h5py: where nobody has, there are no such objects.
"""

import functools
import sys
from collections import deque
from typing import Any

_SEARCH_LIMIT = 2000


def is_handle_type(kind: type) -> bool:
    h5py = sys.modules.get("h5py")
    return h5py is not None and kind in (h5py.File, h5py.Group, h5py.Dataset)


def is_handle(candidate: object) -> bool:
    return is_handle_type(type(candidate))


def find_handles(dataset: object) -> list[Any]:
    """The open files, groups and datasets among the first objects that `dataset` holds."""
    h5f = sys.modules["h5py"].h5f
    if not h5f.get_obj_count(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET):
        return []
    found, seen, queue = [], {id(dataset)}, deque([dataset])
    while queue and len(seen) < _SEARCH_LIMIT:
        node = queue.popleft()
        if is_handle(node):
            found += [node] if node else []
            continue
        for child in _children(node):
            if id(child) not in seen:
                seen.add(id(child))
                queue.append(child)
    return found


def _children(node: Any) -> Any:
    if isinstance(node, dict | list | tuple):
        children = node.values() if isinstance(node, dict) else node
        holds_labels = len(children) > 64 and isinstance(next(iter(children)), str | int)
        return () if holds_labels or len(children) > _SEARCH_LIMIT else children
    if callable(node) or isinstance(node, type(sys)):
        return ()
    try:
        return object.__getattribute__(node, "__dict__").values()
    except AttributeError:
        return ()


def writable_files() -> list[Any]:
    """The low-level ids of the files that this process has open for writing."""
    h5py = sys.modules.get("h5py")
    if h5py is None:
        return []
    h5f = h5py.h5f
    files = {}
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


def state(handle: Any) -> object:
    """Changes when the handle is closed, or its dataset is refreshed to another shape."""
    return (handle.id.id, getattr(handle.id, "shape", None)) if handle.id else None
