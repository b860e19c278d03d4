"""A drop-in replacement for `torch.utils.data.DataLoader`: the same batches, much sooner."""

from fastloader.data.array import Array, open
from fastloader.data.array_dataset import ArrayDataset
from fastloader.data.cache import Cache
from fastloader.data.chunk_shuffle import ChunkShuffleSampler
from fastloader.data.convert import Convert
from fastloader.data.file_dataset import FileDataset
from fastloader.data.records import RecordDataset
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
