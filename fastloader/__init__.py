"""A drop-in replacement for `torch.utils.data.DataLoader`: the same batches, much sooner."""

import importlib
import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("fastloader._core") is None:
    # Python was started in the source folder, which hides the copy that pip built from it.
    __path__ = pkgutil.extend_path(__path__, __name__)

from fastloader.compat import old_pickles  # noqa: F401
from fastloader.epoch import hooks
from fastloader.handles.lazy import LazyHandle
from fastloader.handles.packed_list import PackedList
from fastloader.integrations.hooks import FrameworkHooks
from fastloader.integrations.patching import patch, unpatch
from fastloader.loader import DataLoader
from fastloader.transport.structure import numpy_collate

hooks.current = FrameworkHooks()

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
    "stack",
    "unpatch",
]

# The readers are imported on first use: every spawned worker imports this package too.
_READERS = {
    "Array": "datasets.array",
    "ArrayDataset": "datasets.array_dataset",
    "Cache": "storage.cache",
    "ChunkShuffleSampler": "sampling.chunk_shuffle",
    "Convert": "datasets.convert",
    "FileDataset": "datasets.file_dataset",
    "RecordDataset": "datasets.records",
    "open": "datasets.opening",
    "stack": "datasets.opening",
}

if TYPE_CHECKING:
    from fastloader.readers.datasets.array import Array
    from fastloader.readers.datasets.array_dataset import ArrayDataset
    from fastloader.readers.datasets.convert import Convert
    from fastloader.readers.datasets.file_dataset import FileDataset
    from fastloader.readers.datasets.opening import open, stack
    from fastloader.readers.datasets.records import RecordDataset
    from fastloader.readers.sampling.chunk_shuffle import ChunkShuffleSampler
    from fastloader.readers.storage.cache import Cache
else:

    def __getattr__(name: str) -> Any:
        if name not in _READERS:
            raise AttributeError(f"module 'fastloader' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"fastloader.readers.{_READERS[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
