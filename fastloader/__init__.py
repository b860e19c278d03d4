"""A drop-in replacement for `torch.utils.data.DataLoader`: the same batches, much sooner."""

import importlib
import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("fastloader._core") is None:
    # Python was started in the source folder, which hides the copy that pip built from it.
    __path__ = pkgutil.extend_path(__path__, __name__)

from fastloader.handles.lazy import LazyHandle
from fastloader.loader import DataLoader
from fastloader.packed_list import PackedList
from fastloader.patching import patch, unpatch
from fastloader.transport.structure import numpy_collate

__all__ = [
    "Array",
    "ArrayDataset",
    "Cache",
    "ChunkShuffleSampler",
    "Convert",
    "DataLoader",
    "FileDataset",
    "LazyHandle",
    "PackedList",
    "RecordDataset",
    "numpy_collate",
    "open",
    "patch",
    "unpatch",
]

# The readers are imported on first use: every spawned worker imports this package too.
_READERS = {
    "Array": "array",
    "ArrayDataset": "array_dataset",
    "Cache": "cache",
    "ChunkShuffleSampler": "chunk_shuffle",
    "Convert": "convert",
    "FileDataset": "file_dataset",
    "RecordDataset": "records",
    "open": "array",
}

if TYPE_CHECKING:
    from fastloader.data.array import Array, open
    from fastloader.data.array_dataset import ArrayDataset
    from fastloader.data.cache import Cache
    from fastloader.data.chunk_shuffle import ChunkShuffleSampler
    from fastloader.data.convert import Convert
    from fastloader.data.file_dataset import FileDataset
    from fastloader.data.records import RecordDataset
else:

    def __getattr__(name: str) -> Any:
        if name not in _READERS:
            raise AttributeError(f"module 'fastloader' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"fastloader.data.{_READERS[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
