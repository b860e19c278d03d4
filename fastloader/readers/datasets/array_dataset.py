"""Defines a dataset in which a row, a window or a patch of stored arrays is one sample."""

import copy
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.contract.declined import Declined
from fastloader.contract.indices import as_indices, in_range
from fastloader.contract.reader import NativeDataset
from fastloader.contract.source import Freeze, NativeSource, Transformed
from fastloader.randomness import pass_seed
from fastloader.readers.datasets.array import Array
from fastloader.readers.datasets.array_samples import ArraySamples
from fastloader.readers.datasets.opening import open as open_array
from fastloader.readers.datasets.operations import PYTHON_TRANSFORM, is_operation
from fastloader.readers.datasets.row_reader import retrying
from fastloader.readers.datasets.sample_layout import Declared, Settings, as_episode_ends
from fastloader.readers.formats.converted import masks_integers
from fastloader.readers.formats.part import Part
from fastloader.readers.sampling.chunking import Chunking
from fastloader.readers.storage.counters import SharedCounters

_NO_TURN = pass_seed.Turn()


class ArrayDataset(NativeDataset):
    """Works like `TensorDataset`, for arrays in storage. A sample is a tuple of NumPy arrays.

    Args:
        *arrays: Results of `fastloader.open`, or anything that it takes without a key. Given one
            dict of them, samples are dicts.
        window: With an integer, sample i is rows `[i * stride, i * stride + window)`. With a
            tuple, samples are patches over that many leading axes, counted in C order.
        stride: The distance between samples: an integer, or one for each axis of the window.
        transform: Called with each whole sample. A `Convert`, or a tuple or dict with a `Convert`
            or None for each array, is applied in C++ and keeps the native lane. So is a
            torchvision transform in such a tuple or dict, for an array of image files.
        steps: Such as `{"x": [-1, 0], "y": [6]}`. At time t, field f is `a[t + steps[f]]`, and
            one that is not named is `a[t]`. The fields of a tuple are named 0, 1 and so on.
        episode_ends: The row at which each episode ends. No step or window crosses one.
        pad: None keeps only the times whose steps all fit. "edge" keeps every time, and repeats
            the first or last row of the episode.
        random_window: The extents of the last axes of a sample. Each time that the sample is
            loaded, they are cut from a new random place, the same in every field.
    """

    _OWN_STATE = ("_sampling", "_counters")
    # Not under the arguments' names, which users' subclasses may have for their own attributes.
    _declared = Declared()

    def __init__(
        self,
        *arrays: Any,
        window: int | Sequence[int] | None = None,
        stride: int | Sequence[int] = 1,
        transform: Any = None,
        steps: Any = None,
        episode_ends: Any = None,
        pad: str | None = None,
        random_window: int | Sequence[int] | None = None,
    ) -> None:
        self._keys: tuple[Any, ...] | None = None
        # An h5py Group is a Mapping too, but it is a place to open an array from.
        if len(arrays) == 1 and isinstance(arrays[0], Mapping) and not hasattr(arrays[0], "id"):
            self._keys, arrays = tuple(arrays[0]), tuple(arrays[0].values())
        if not arrays:
            raise ValueError("ArrayDataset needs at least one array.")
        self.arrays = tuple(map(open_array, arrays))
        self.window, self.stride, self.transform = window, stride, transform
        ends = None if episode_ends is None else as_episode_ends(episode_ends)
        self._declared = Declared(copy.deepcopy(steps), ends, pad, copy.copy(random_window))
        self._counters = SharedCounters()
        self._sampling: ArraySamples | None = ArraySamples(self._settings(), self._counters)
        if is_operation(transform):
            transform._check_fields(self._sampling.numeric_forms)
        for array, operation in zip(self._sampling.arrays, self._sampling.operations, strict=True):
            if operation and (masked := next(filter(masks_integers, array._stored_parts()), None)):
                operation._check_missing_values(masked.label)

    def _settings(self) -> Settings:
        changeable = self.window, self.stride, self.transform
        return Settings(self.arrays, self._keys, *changeable, self._declared)

    def _take_turns(self, count: int) -> pass_seed.Turn:
        return _NO_TURN if self._declared.random_window is None else pass_seed.take_turns(count)

    def _current(self) -> ArraySamples:
        sampling, settings = self._sampling, self._settings()
        if sampling is None or not sampling.is_current(settings):
            sampling = self._sampling = ArraySamples(settings, self._counters)
        return sampling

    def _read(self, indices: Any) -> list[Any]:
        turn = self._take_turns(1 if isinstance(indices, int) else len(indices))

        def read() -> tuple[ArraySamples, list[np.ndarray]]:
            sampling = self._current()
            if isinstance(indices, int):
                return sampling, sampling.read(np.array([in_range(indices, sampling.length)]), turn)
            return sampling, sampling.read(as_indices(indices, sampling.length), turn)

        sampling, columns = retrying(read, self.arrays)
        return sampling.samples(columns, [indices] if isinstance(indices, int) else indices)

    def __len__(self) -> int:
        return self._current().length

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int and (not hasattr(index, "__index__") or np.ndim(index)):
            return self._read_stacked(index)
        return self._read(operator.index(index))[0]

    def _read_stacked(self, indices: Any) -> Any:
        """A slice or a list gives stacked fields, as with TensorDataset."""
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))

        def read() -> Any:
            sampling = self._current()
            rows = as_indices(indices, sampling.length)
            columns = sampling.read(rows, self._take_turns(len(rows)))
            return sampling.samples([column[np.newaxis] for column in columns])[0]

        if self._current().transform is not None or self._has_images():
            raise TypeError(
                f"With a Python transform, an index must be an integer, not {indices!r:.80}."
            )
        return retrying(read, self.arrays)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not ArrayDataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def __repr__(self) -> str:
        fields = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in self._current().fields)
        return f"<{type(self).__name__}: {len(self):,} samples of {fields}>"

    def _native_source(self) -> NativeSource:
        self._begin_pass()
        sampling = self._current()
        if sampling.transform is not None:
            raise Declined(PYTHON_TRANSFORM)
        for number, array in enumerate(self.arrays):
            if number not in sampling.images and (obstacle := array._obstacle()):
                raise Declined(obstacle)
        if sampling.direct != list(sampling.images):
            raise Declined("an array has no elements")
        keys = self._keys or len(self.arrays)
        fields = [
            Transformed(sampling.images[number].transform) if number in sampling.images else form
            for number, form in enumerate(sampling.fields)
        ]
        source = sampling.source_with_files() if sampling.images else sampling.source
        takes_turns = self._declared.random_window is not None
        held = [values for array in self.arrays for values in _in_memory(array)]
        return NativeSource(
            source, fields, sampling.length, keys, takes_turns=takes_turns, in_memory=held
        )

    def _freeze_arrays(self, freeze: Freeze) -> None:
        change = functools.partial(_frozen_part, freeze)
        self.arrays = tuple(it._with_parts(change) if _in_memory(it) else it for it in self.arrays)

    def _has_images(self) -> bool:
        return bool(self._current().images)

    def _chunking(self, is_rough: bool = False) -> Chunking | None:
        return self._current().chunking(is_rough)

    def _chunk_user(self) -> _core.ArraySource | _core.SelectionSource:
        return self._current().source

    def _totals(self) -> dict[str, int]:
        direct = (self.arrays[number] for number in self._current().direct)
        return self._counters.totals(
            s._counters for array in direct for s in array._stored_arrays()
        )

    def _begin_pass(self) -> None:
        for array in self.arrays:
            array._begin_pass()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sampling": None}


def _in_memory(array: Array) -> list[np.ndarray]:
    parts = array._stored_parts()
    return [it for part in parts for it in part.held() if isinstance(it, np.ndarray)]


def _frozen_part(freeze: Freeze, part: Part) -> Part:
    """Gives a part that reads copies. One that converts another part has that as an attribute."""
    held = {id(each) for each in part.held() if isinstance(each, np.ndarray)}
    if not held:
        return part
    frozen = {name: freeze(it) for name, it in vars(part).items() if id(it) in held}
    inner = {name: it for name, it in vars(part).items() if isinstance(it, Part)}
    return part.replace(**frozen, **{name: _frozen_part(freeze, it) for name, it in inner.items()})
