"""A dataset over arrays in storage: a row, a window or a patch of each is one sample."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.datasets.array import Array, budget_of
from fastloader.datasets.array import open as open_array
from fastloader.datasets.encoded_images import OnImage, as_file
from fastloader.datasets.operations import (
    PYTHON_TRANSFORM,
    is_operation,
    make_chain,
    split_transform,
)
from fastloader.formats.part import Shape
from fastloader.indices import as_indices, in_range
from fastloader.readers import Form, NativeDataset, NativePlan, Transformed
from fastloader.sampling.chunking import Chunking, chunking_of
from fastloader.storage.counters import SharedCounters


def _positive(value: Any, argument: str) -> Shape:
    entries = value if isinstance(value, tuple | list) else (value,)
    if not entries or not all(hasattr(n, "__index__") and not isinstance(n, bool) for n in entries):
        raise TypeError(f"{argument} must be an integer or a tuple of them, but got {value!r}.")
    if min(entries) < 1:
        raise ValueError(f"{argument} must be at least 1, but got {value!r}.")
    return tuple(map(operator.index, entries))


def _files(array: Array, stride: int, indices: list[int]) -> list[bytes]:
    return [as_file(array[index * stride]) for index in indices]


class _Sampling:
    """How a dataset's settings cut its arrays, as they are now, into samples."""

    def __init__(self, dataset: ArrayDataset) -> None:
        self.arrays, self.keys = dataset.arrays, dataset._keys
        self.settings = dataset._settings()
        self.parts = [array._parts for array in self.arrays]
        has_window = dataset.window is not None
        self.window = _positive(dataset.window, "window") if has_window else (1,)
        self.stride = _positive(dataset.stride, "stride")
        rank = len(self.window)
        if not isinstance(dataset.stride, tuple | list):
            self.stride *= rank
        if len(self.stride) != rank:
            raise ValueError(f"stride={dataset.stride} does not match window={dataset.window}.")

        lengths = self.arrays[0].shape[:rank]
        if any(array.shape[:rank] != lengths or array.ndim < rank for array in self.arrays):
            shared = "length" if rank == 1 else f"first {rank} axes"
            found = ", ".join(f"{array.shape} for {array._label}" for array in self.arrays)
            raise ValueError(f"The arrays must all have the same {shared}, but have {found}.")
        axes = list(zip(lengths, self.window, self.stride, strict=True))
        if has_window and any(window > length for length, window, _ in axes):
            found = f"{self.arrays[0].shape}: {self.arrays[0]._label}"
            raise ValueError(f"window={dataset.window} does not fit in an array of shape {found}.")
        self.counts = tuple((length - window) // stride + 1 for length, window, stride in axes)
        self.length = math.prod(self.counts)

        self.boxes = [(*self.window, *array.shape[rank:]) for array in self.arrays]
        self.shapes = [box if has_window else box[1:] for box in self.boxes]
        forms = list(map(Form, (array.dtype for array in self.arrays), self.shapes))
        named = dict(zip(self.keys or range(len(forms)), forms, strict=True))
        self.numeric_forms = {
            key: form for key, form in named.items() if form.dtype.kind in "biufc"
        }
        shapes = {
            key: form.shape if key in self.numeric_forms else None for key, form in named.items()
        }
        operations, self.transform = split_transform(dataset.transform, shapes)
        self.images = {n: op for n, op in enumerate(operations.values()) if type(op) is OnImage}
        self.operations = [None if type(op) is OnImage else op for op in operations.values()]
        for number, array in enumerate(self.arrays):
            if self.operations[number] is int:
                raise TypeError(f"transform has int for {array._label}. Use Convert for numbers.")
            if number in self.images and (not array.dtype.hasobject or self.shapes[number]):
                raise TypeError(
                    f"transform has an image transform for {array._label}, whose samples are "
                    f"{array.dtype}{list(self.shapes[number])}. It needs one image file for each "
                    "sample, as variable-length bytes."
                )
        self.chains, self.fields = zip(*map(make_chain, self.operations, forms), strict=True)
        self.direct = [number for number, array in enumerate(self.arrays) if array._is_direct]
        self._counters = dataset._counters
        self._source: _core.ArraySource | None = None

    def is_current(self, dataset: ArrayDataset) -> bool:
        return all(map(operator.is_, self.settings, dataset._settings())) and all(
            map(operator.is_, self.parts, [array._parts for array in self.arrays])
        )

    @property
    def source(self) -> _core.ArraySource:
        """Reads the fields that are not direct."""
        if self._source is None:
            overlap = any(map(operator.gt, self.window, self.stride))
            readers = [
                _core.ArrayField(array._engine(), box, chain, overlap)
                for array, box, chain in zip(self.arrays, self.boxes, self.chains, strict=True)
                if not array._is_direct
            ]
            self._source = _core.ArraySource(
                readers, self.counts, self.stride, [], self._counters.core
            )
        return self._source

    def source_with_files(self) -> _core.BatchSource:
        """Only an array's own library can find its variable-length values."""
        sources: list[_core.BatchSource] = [
            _core.PythonBytes(functools.partial(_files, self.arrays[number], self.stride[0]))
            for number in self.images
        ]
        owners = dict(zip(self.images, range(len(sources)), strict=True))
        if len(self.images) < len(self.arrays):
            sources.append(self.source)
        return _core.ZipSource(
            sources, [owners.get(n, len(owners)) for n in range(len(self.arrays))]
        )

    def read(self, indices: np.ndarray) -> list[np.ndarray]:
        """A column for each field."""
        columns = [np.empty((len(indices), *shape), dtype) for dtype, shape in self.fields]
        if len(self.direct) < len(columns):
            self.source.read(indices, [c for i, c in enumerate(columns) if i not in self.direct])
        for number in self.direct:
            array, box, apply = self.arrays[number], self.boxes[number], self.operations[number]
            starts = np.transpose(np.unravel_index(indices, self.counts)) * self.stride
            for position, start in enumerate(starts.tolist()):
                values = np.empty(box, array.dtype)
                array._read_box((*start, *[0] * (len(box) - len(start))), values)
                values = values.reshape(self.shapes[number])
                columns[number][position, ...] = apply(values) if apply else values
        return columns

    def _with_images(self, row: tuple[Any, ...], index: int) -> tuple[Any, ...]:
        values = list(row)
        for number, on_image in self.images.items():
            name = functools.partial("sample {} of {}".format, index, self.arrays[number]._label)
            values[number] = on_image(values[number], name)
        return tuple(values)

    def samples(self, columns: list[np.ndarray], indices: Any = ()) -> list[Any]:
        rows: Any = zip(*columns, strict=True)
        if self.images:
            rows = map(self._with_images, rows, indices)
        if self.keys is not None:
            rows = (dict(zip(self.keys, row, strict=True)) for row in rows)
        return list(rows if self.transform is None else map(self.transform, rows))


class ArrayDataset(NativeDataset):
    """Like `TensorDataset`, for arrays in storage. A sample is a tuple of NumPy arrays.

    Args:
        *arrays: Results of `fastloader.open`, or anything that it takes without a key. Given one
            dict of them, samples are dicts.
        window: With an integer, sample i is rows `[i * stride, i * stride + window)`. With a
            tuple, samples are patches over that many leading axes, counted in C order.
        stride: The distance between samples: an integer, or one for each axis of the window.
        transform: Called with each whole sample. A `Convert`, or a tuple or dict with a `Convert`
            or None for each array, is applied in C++ and keeps the native lane. So is a
            torchvision transform in such a tuple or dict, for an array of image files.
    """

    _OWN_STATE = ("_sampling", "_counters")

    def __init__(
        self,
        *arrays: Any,
        window: int | Sequence[int] | None = None,
        stride: int | Sequence[int] = 1,
        transform: Any = None,
    ) -> None:
        self._keys: tuple[Any, ...] | None = None
        # An h5py Group is a Mapping too, but it is a place to open an array from.
        if len(arrays) == 1 and isinstance(arrays[0], Mapping) and not hasattr(arrays[0], "id"):
            self._keys, arrays = tuple(arrays[0]), tuple(arrays[0].values())
        if not arrays:
            raise ValueError("ArrayDataset needs at least one array.")
        self.arrays = tuple(map(open_array, arrays))
        self.window, self.stride, self.transform = window, stride, transform
        self._counters = SharedCounters()
        self._sampling: _Sampling | None = _Sampling(self)
        if is_operation(transform):
            transform._check_fields(self._sampling.numeric_forms)

    def _settings(self) -> tuple[Any, ...]:
        transform = self.transform
        entries = transform.values() if type(transform) is dict else ()
        return (self.arrays, self.window, self.stride, transform, *entries)

    def _current(self) -> _Sampling:
        sampling = self._sampling
        if sampling is None or not sampling.is_current(self):
            sampling = self._sampling = _Sampling(self)
        return sampling

    def _read(self, indices: Any) -> list[Any]:
        def read() -> tuple[_Sampling, list[np.ndarray]]:
            sampling = self._current()
            if isinstance(indices, int):
                return sampling, sampling.read(np.array([in_range(indices, sampling.length)]))
            return sampling, sampling.read(as_indices(indices, sampling.length))

        sampling, columns = Array._retrying(read, self.arrays)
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
            columns = sampling.read(as_indices(indices, sampling.length))
            return sampling.samples([column[np.newaxis] for column in columns])[0]

        if self._current().transform is not None or self._has_images():
            raise TypeError(
                f"With a Python transform, an index must be an integer, not {indices!r:.80}."
            )
        return Array._retrying(read, self.arrays)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not ArrayDataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def __repr__(self) -> str:
        fields = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in self._current().fields)
        return f"<{type(self).__name__}: {len(self):,} samples of {fields}>"

    def _plan(self) -> NativePlan | str:
        self._begin_pass()
        sampling = self._current()
        if sampling.transform is not None:
            return PYTHON_TRANSFORM
        for number, array in enumerate(self.arrays):
            if number not in sampling.images and (obstacle := array._obstacle()):
                return obstacle
        if sampling.direct != list(sampling.images):
            return "an array has no elements"
        keys = self._keys or len(self.arrays)
        fields = [
            Transformed(sampling.images[number].transform) if number in sampling.images else form
            for number, form in enumerate(sampling.fields)
        ]
        source = sampling.source_with_files() if sampling.images else sampling.source
        return NativePlan(source, fields, sampling.length, keys)

    def _has_images(self) -> bool:
        return bool(self._current().images)

    def _chunking(self) -> Chunking | None:
        sampling = self._current()
        sizes = zip(sampling.boxes, self.arrays, strict=True)
        return chunking_of(
            sampling.parts,
            window=sampling.window[0],
            stride=sampling.stride[0],
            samples_per_step=math.prod(sampling.counts[1:]),
            budget_bytes=budget_of(self.arrays),
            cache=frozenset(array._cache for array in self.arrays if array._cache),
            sample_bytes=sum(math.prod(box) * array.dtype.itemsize for box, array in sizes),
        )

    def _chunk_user(self) -> _core.ArraySource:
        return self._current().source

    def _totals(self) -> dict[str, int]:
        totals = self._counters.totals()
        for number in self._current().direct:
            for name, amount in self.arrays[number]._counters.totals().items():
                totals[name] += amount
        return totals

    def _begin_pass(self) -> None:
        for array in self.arrays:
            array._begin_pass()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sampling": None}
