"""A drop-in replacement for `torch.utils.data.DataLoader`: the same batches, much sooner."""

from fastloader.handles.lazy import LazyHandle
from fastloader.loader import DataLoader
from fastloader.transport.structure import numpy_collate

__all__ = [
    "DataLoader",
    "LazyHandle",
    "numpy_collate",
]
