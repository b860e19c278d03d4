"""Runs a Keras `PyDataset` on fastloader's workers."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import RandomSampler

from fastloader.compat import keras_internals
from fastloader.loader import DataLoader

try:
    from keras.utils import PyDataset
except ModuleNotFoundError as error:
    if error.name != "keras":
        raise
    raise ImportError(f"{__name__} needs Keras 3. Run `pip install keras`.") from None

__all__ = ["from_pydataset"]


def from_pydataset(
    dataset: Any, *, num_workers: int | str | None = None, shuffle: bool = False, **options: Any
) -> DataLoader[Any]:
    """Makes a loader over an unchanged `PyDataset`, which Keras takes wherever it takes that.

    `fit`, `evaluate` and `predict` get the same batches in the same order, and call
    `on_epoch_begin` and `on_epoch_end` at the same points. A loop of your own over the loader
    calls them too, before the first batch and after the last.

    Args:
        num_workers: By default the dataset's `workers` if that is above 1, else "auto".
        shuffle: The order of batches in a loop of your own. In Keras, `fit(shuffle=...)` decides.
        **options: For the `DataLoader`, such as `worker_mode` or `multiprocessing_context`.
    """
    if not isinstance(dataset, PyDataset):
        raise TypeError(
            f"from_pydataset needs a keras.utils.PyDataset, not {type(dataset).__name__}. "
            "For a torch dataset, pass fastloader.DataLoader(dataset, ...) to fit()."
        )
    for name in options.keys() & {"batch_size", "sampler", "batch_sampler", "drop_last"}:
        raise ValueError(f"from_pydataset takes no {name}: a PyDataset makes its own batches.")
    if shuffle and dataset.num_batches is None:
        raise ValueError("shuffle=True needs a PyDataset with a length, and this one is endless.")
    if num_workers is None:
        workers = keras_internals.workers_of(dataset)
        num_workers = workers if workers > 1 else "auto"
    generator = options.pop("generator", None) or _private_generator()
    order = _Order(_Indices(dataset), generator if shuffle else None)
    options = {"collate_fn": _unchanged, **options, "num_workers": num_workers}
    return _PyDatasetLoader(dataset, None, sampler=order, generator=generator, **options)


def _private_generator() -> torch.Generator:
    """It follows `keras.utils.set_random_seed`, and takes no number from the model's generators."""
    twin = random.Random()
    twin.setstate(random.getstate())
    return torch.Generator().manual_seed(twin.getrandbits(63))


def _unchanged(batch: Any) -> Any:
    return batch


class _Indices:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        if (count := self._dataset.num_batches) is None:
            raise TypeError("An endless PyDataset has no length.")
        return int(count)

    def __iter__(self) -> Iterator[int]:
        return itertools.count() if self._dataset.num_batches is None else iter(range(len(self)))


class _Order:
    """Gives the order that Keras is about to ask in, or else the loader's own."""

    def __init__(self, indices: _Indices, shuffler: torch.Generator | None) -> None:
        self.sampler: Any = RandomSampler(indices, generator=shuffler) if shuffler else indices
        self.foreseen: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        return iter(self.sampler if self.foreseen is None else self.foreseen)


class _PyDatasetLoader(DataLoader[Any], PyDataset):
    """To Keras it is a PyDataset: only then does Keras shuffle, weigh classes and call the hooks.

    Keras asks for one index at a time. At the first, a pass starts over all that will follow.
    """

    sampler: Any
    dataset: Any
    _batches: Iterator[Any]
    _expected: Iterator[int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        DataLoader.__init__(self, *args, **kwargs)
        PyDataset.__init__(self)  # One worker: Keras calls __getitem__ directly.
        self._end_pass()

    @property
    def num_batches(self) -> int | None:
        return self.dataset.num_batches

    def on_epoch_begin(self) -> None:
        self._end_pass()  # With steps_per_epoch Keras reads on, and must see what a hook changed.
        self.dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._end_pass()
        self.dataset.on_epoch_end()

    def __getitem__(self, index: int) -> Any:
        if next(self._expected, None) != index:
            self._end_pass()
            if (indices := keras_internals.foresee(index)) is None:
                return self.dataset[index]
            self.sampler.foreseen = indices
            try:
                self._batches = DataLoader.__iter__(self)
            finally:
                self.sampler.foreseen = None
            self._expected = iter(indices[1:])
        return next(self._batches)

    def __iter__(self) -> Any:
        self.on_epoch_begin()
        yield from DataLoader.__iter__(self)
        self.on_epoch_end()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": iter(()), "_expected": iter(())}

    def _end_pass(self) -> None:
        self._batches, self._expected = iter(()), iter(())
