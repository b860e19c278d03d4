"""Recognises torchvision's datasets, and leads their samples to a pipeline."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torchvision
from torchvision.datasets import CIFAR10, MNIST, DatasetFolder, folder

from fastloader.compat.checks import patched_method
from fastloader.contract.reader import NativeDataset
from fastloader.readers.datasets import encoded_images
from fastloader.readers.datasets.encoded_images import Undecoded
from fastloader.shortcuts.decision import StandIn
from fastloader.shortcuts.drives import opens
from fastloader.shortcuts.images.pipeline import Pipeline
from fastloader.survey.wrappers import Nest, as_rows, unwrap

BASES = (DatasetFolder, CIFAR10, MNIST)
LOADERS = "default_loader", "pil_loader"


def base_of(dataset: Any) -> Any:
    """Finds the class of torchvision's whose `__getitem__` alone makes its samples, if any."""
    kind = type(dataset)
    if not str(kind.__module__).startswith("torchvision.") or hasattr(dataset, "__getitems__"):
        return None
    base = next((b for b in BASES if getattr(kind, "__getitem__", None) is b.__getitem__), None)
    return None if base is None or patched_method(base, "__getitem__") else base


def loads_with_pillow(dataset: Any) -> bool:
    loader = getattr(dataset, "loader", None)
    is_default = loader is folder.default_loader and torchvision.get_image_backend() == "PIL"
    is_stock = not patched_method(folder, *LOADERS)
    return (is_default or loader is folder.pil_loader) and is_stock


def _read(path: Any) -> bytes:
    """Reads a file with one `stat`, as Pillow's loader makes. A file object would make two."""
    descriptor = opens.descriptor_of(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size_bytes = os.fstat(descriptor).st_size
        file = os.read(descriptor, size_bytes + 1) if size_bytes else b""
    finally:
        os.close(descriptor)
    if len(file) != size_bytes:
        raise OSError("it was not read whole")
    return file


class _Disguise(StandIn):
    """Takes a dataset's place in its class's own `__getitem__`, with our loader and transform."""

    def __init__(self, dataset: Any, pipeline: Pipeline) -> None:
        super().__init__(dataset, transform=functools.partial(pipeline.apply, dataset.transform))

    def loader(self, path: Any) -> Any:
        load = functools.partial(self._original.loader, path)
        is_known = loads_with_pillow(self._original)
        return Undecoded(functools.partial(_read, path), load) if is_known else load()


def fetch(getitem: Callable[[Any, Any], Any], pipeline: Pipeline, dataset: Any, index: Any) -> Any:
    has_transform = getattr(dataset, "transform", None) is not None
    return getitem(_Disguise(dataset, pipeline) if has_transform else dataset, index)


def _is_stock(nest: Nest) -> bool:
    leaves = nest.leaves()
    is_known = not nest.override() and all(map(base_of, leaves))
    return is_known and any(leaf.transform is not None for leaf in leaves)


def has_own_images(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, NativeDataset) and leaf._has_images() for leaf in leaves)


def can_fetch(dataset: Any) -> bool:
    nest = unwrap(dataset)
    return _is_stock(nest) or has_own_images(nest.leaves())


def fetch_unpatched(dataset: Any, pipeline: Pipeline, _: Any, as_torch: Callable[..., Any]) -> Any:
    """Fetches a batch's samples without workers, where no library may be patched."""
    nest = unwrap(dataset)  # Anew, since the loop may change it at any time.
    if not _is_stock(nest):
        with encoded_images.applying(pipeline.apply):  # Our own datasets ask for it themselves.
            return as_torch()

    def load(index: Any) -> Any:
        leaf, own_index = dataset, index
        with contextlib.suppress(TypeError, LookupError):
            if nest.members:
                (share,) = nest.split(as_rows([index]))
                leaf, own_index = share.dataset, int(share.rows[0])
        base = base_of(leaf)
        return fetch(base.__getitem__, pipeline, leaf, own_index) if base else dataset[index]

    return as_torch(load)
