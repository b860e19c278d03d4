"""Reads the samples of an ArrayDataset."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.compat.once import once
from fastloader.contract.source import Form
from fastloader.randomness.pass_seed import Turn
from fastloader.readers.datasets.array import Array, Derived
from fastloader.readers.datasets.encoded_images import OnImage, as_file
from fastloader.readers.datasets.operations import make_chain, split_transform
from fastloader.readers.datasets.row_reader import budget_of, cache_names
from fastloader.readers.datasets.sample_layout import SampleLayout, Settings
from fastloader.readers.sampling.chunking import Chunking, chunking_of
from fastloader.readers.storage.counters import SharedCounters


def _files(array: Array, places: _core.SamplePlaces, field: int, indices: list[int]) -> list[bytes]:
    rows = (places.select(field, index, 0, 0, 0)[0][0, 2] for index in indices)
    return [as_file(array[row]) for row in rows]


class ArraySamples:
    def __init__(self, given: Settings, counters: SharedCounters) -> None:
        self.arrays, self.keys = given.arrays, given.keys
        self.stored = list({id(s): s for a in self.arrays for s in a._stored_arrays()}.values())
        self._made_from = self._state(given)
        self.layout = layout = SampleLayout(given)
        self.length = layout.length
        forms = list(map(Form, (array.dtype for array in self.arrays), layout.shapes))
        named = dict(zip(self.keys or range(len(forms)), forms, strict=True))
        self.numeric_forms = {key: it for key, it in named.items() if it.dtype.kind in "biufc"}
        shapes = dict.fromkeys(named) | {key: it.shape for key, it in self.numeric_forms.items()}
        operations, self.transform = split_transform(given.transform, shapes)
        self.images = {n: op for n, op in enumerate(operations.values()) if type(op) is OnImage}
        self.operations = [None if type(op) is OnImage else op for op in operations.values()]
        for number, array in enumerate(self.arrays):
            if self.operations[number] is int:
                raise TypeError(f"transform has int for {array._label}. Use Convert for numbers.")
            if number in self.images and (not array.dtype.hasobject or layout.shapes[number]):
                raise TypeError(
                    f"transform has an image transform for {array._label}, whose samples are "
                    f"{array.dtype}{list(layout.shapes[number])}. It needs one image file for each "
                    "sample, as variable-length bytes."
                )
        self.chains, self.fields = zip(*map(make_chain, self.operations, forms), strict=True)
        self.direct = [number for number, array in enumerate(self.arrays) if array._is_direct]
        self._counters = counters

    def _state(self, given: Settings) -> list[Any]:
        entries = given.transform.values() if type(given.transform) is dict else ()
        return [*given, *entries, *(array._parts for array in self.stored)]

    def is_current(self, given: Settings) -> bool:
        now = self._state(given)
        return len(now) == len(self._made_from) and all(map(operator.is_, now, self._made_from))

    @once
    def _places(self) -> _core.SamplePlaces:
        return self.layout.places()

    @once
    def source(self) -> _core.ArraySource | _core.SelectionSource:
        """Reads the fields that are not direct."""
        layout, counters = self.layout, self._counters.core
        fields = [(n, array) for n, array in enumerate(self.arrays) if n not in self.direct]
        if layout.is_grid and not any(isinstance(array, Derived) for _, array in fields):
            readers = [
                _core.ArrayField(a._engine(), layout.boxes[n], self.chains[n], layout.has_overlap)
                for n, a in fields
            ]
            return _core.ArraySource(readers, layout.counts, layout.stride, [], counters)
        tilings = {n: array._tiling() for n, array in fields}
        tiles = sum(len(tiling.tiles) for tiling in tilings.values())
        overlap = layout.has_overlap or tiles > len(self.stored)
        selected = [
            _core.SelectionField(tilings[n].engine(array.dtype, overlap), n, self.chains[n])
            for n, array in fields
        ]
        return _core.SelectionSource(selected, self._places, counters)

    def source_with_files(self) -> _core.BatchSource:
        """Only an array's own library can find its variable-length values."""
        sources: list[_core.BatchSource] = [
            _core.PythonBytes(functools.partial(_files, self.arrays[number], self._places, number))
            for number in self.images
        ]
        owners = dict(zip(self.images, range(len(sources)), strict=True))
        if len(self.images) < len(self.arrays):
            sources.append(self.source)
        owner_of_field = [owners.get(number, len(owners)) for number in range(len(self.arrays))]
        return _core.ZipSource(sources, owner_of_field)

    def read(self, indices: np.ndarray, turn: Turn) -> list[np.ndarray]:
        columns = [np.empty((len(indices), *shape), dtype) for dtype, shape in self.fields]
        if outputs := [column for n, column in enumerate(columns) if n not in self.direct]:
            if isinstance(self.source, _core.ArraySource):
                self.source.read(indices, outputs)
            else:
                self.source.read(indices, outputs, *turn)
        for number, (at, index) in itertools.product(self.direct, enumerate(indices.tolist())):
            array, apply = self.arrays[number], self.operations[number]
            selection = self._places.select(number, index, turn.seed, turn.batch, turn.place + at)
            values = array._tiling().read_slowly(selection, array.dtype)
            values = values.reshape(self.layout.shapes[number])
            columns[number][at, ...] = apply(values) if apply else values
        return columns

    def _with_images(self, row: tuple[Any, ...], index: int) -> tuple[Any, ...]:
        values = list(row)
        for number, on_image in self.images.items():
            name = functools.partial("sample {} of {}".format, index, self.arrays[number]._label)
            values[number] = on_image(values[number], name)
        return tuple(values)

    def samples(self, columns: Sequence[np.ndarray], indices: Any = ()) -> list[Any]:
        rows: Any = zip(*columns, strict=True)
        if self.images:
            rows = map(self._with_images, rows, indices)
        if self.keys is not None:
            rows = (dict(zip(self.keys, row, strict=True)) for row in rows)
        return list(rows if self.transform is None else map(self.transform, rows))

    def chunking(self, is_rough: bool) -> Chunking | None:
        layout = self.layout
        reaches = zip(self.arrays, layout.reaches, strict=True)
        sizes = zip(layout.boxes, self.arrays, strict=True)
        return chunking_of(
            [track for array, reach in reaches for track in array._tiling().tracks(*reach)],
            layout.timeline,
            samples_per_time=math.prod(layout.counts[1:]),
            budget_bytes=budget_of(self.stored),
            caches=cache_names(self.stored),
            is_rough=is_rough,
            sample_bytes=sum(math.prod(box) * array.dtype.itemsize for box, array in sizes),
            is_foreseen=not layout.random_window,
        )
