"""Lists what the loader asks of our arrays and datasets. It knows them by these classes alone."""

import os
import weakref
from typing import Any

from torch.utils import data

from fastloader import _core
from fastloader.contract.declined import Declined
from fastloader.contract.pickles import storable
from fastloader.contract.source import Freeze, NativeSource


@storable
class Reader:
    """Reads through the extension. Each registers itself, since a dataset may hide it anywhere."""

    _counters: Any

    def __new__(cls, *_: Any, **__: Any) -> Any:
        reader = super().__new__(cls)
        registered[id(reader), os.getpid()] = reader
        return reader

    def _begin_pass(self) -> None:
        """Notices files that have changed."""

    def _totals(self) -> dict[str, int]:
        """Returns what it has read so far, in all workers together."""
        return self._counters.totals()

    def _chunking(self, is_rough: bool = False) -> Any:
        """Returns a `Chunking` if samples share chunks, which may be an estimate if `is_rough`."""

    def _chunking_under(self, length: int, is_rough: bool = False) -> Any:
        """Gives the chunking of a user's dataset that holds it, or raises Declined."""
        if len(self) != length:  # type: ignore[arg-type]
            raise Declined("their lengths differ")
        return self._chunking(is_rough)

    def _keep_shared_chunks(self, length: int) -> None:
        """Caches even chunks that a read uses up, if a dataset of that length reads them again."""

    def _chunk_user(self) -> _core.ArraySource | _core.SelectionSource | _core.RecordReader:
        """Returns the source that a sampler is to tell of the samples that will be read."""
        raise NotImplementedError


# The key is a reader's id, and the process that made it.
registered: weakref.WeakValueDictionary[tuple[int, int], Reader] = weakref.WeakValueDictionary()


class NativeDataset(Reader, data.Dataset[Any]):
    """C++ threads may be able to make the batches of such a dataset."""

    _OWN_STATE: tuple[str, ...]  # These attributes only follow from the others.

    def _native_source(self) -> NativeSource:
        """Describes the dataset to the native lane, or raises Declined."""
        raise NotImplementedError

    def _freeze_arrays(self, freeze: Freeze) -> None:
        """Has a twin of the user's dataset read `freeze(array)` for each array in memory."""

    def _has_images(self) -> bool:
        """Tells whether a field has a torchvision transform."""
        return False

    def _reuse_state(self) -> tuple[object, list[object]]:
        others = {key: value for key, value in vars(self).items() if key not in self._OWN_STATE}
        return [(key, id(value)) for key, value in others.items()], list(others.values())
