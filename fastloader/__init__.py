"""A drop-in replacement for `torch.utils.data.DataLoader`: the same batches, much sooner."""

import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("fastloader._core") is None:
    # Python was started in the source folder, which hides the copy that pip built from it.
    __path__ = pkgutil.extend_path(__path__, __name__)

from fastloader.contract.pickles import _unpickle
from fastloader.contract.pickles import find as _find
from fastloader.epoch import hooks
from fastloader.handles.lazy import LazyHandle
from fastloader.handles.packed_list import PackedList
from fastloader.integrations.hooks import FrameworkHooks
from fastloader.integrations.patching import patch, unpatch
from fastloader.loader import DataLoader
from fastloader.transport.structure import numpy_collate


def _published(function: Any) -> Any:
    """Makes a function pickle as one of this module. A class must keep its own, for `inspect`."""
    function.__module__ = __name__
    return function


hooks.current = FrameworkHooks()
for _function in (_unpickle, numpy_collate, patch, unpatch):
    _published(_function)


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
        if name not in __all__:
            raise AttributeError(f"module 'fastloader' has no attribute {name!r}")
        globals()[name] = value = _find(name)
        return value if isinstance(value, type) else _published(value)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
