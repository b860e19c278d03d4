"""Defines the dataset over files of records."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fastloader import _core
from fastloader.contract.declined import Declined
from fastloader.contract.reader import NativeDataset
from fastloader.contract.source import Form, NativeSource, Transformed, Varying
from fastloader.randomness import pass_seed
from fastloader.readers.datasets.encoded_images import (
    OnImage,
    is_image_transform,
    starts_with_image,
)
from fastloader.readers.datasets.operations import (
    PYTHON_TRANSFORM,
    Operation,
    is_operation,
    make_chain,
    split_transform,
)
from fastloader.readers.datasets.record_files import RecordFiles
from fastloader.readers.datasets.record_samples import Selection
from fastloader.readers.datasets.record_sources import open_sources
from fastloader.readers.datasets.reopening import reopening_on_change
from fastloader.readers.formats.mds_encodings import image_file
from fastloader.readers.sampling.chunking import Chunking
from fastloader.readers.storage.cache import Cache, check_cache
from fastloader.readers.storage.counters import SharedCounters


class RecordDataset(NativeDataset):
    """Reads MDS folders, ArrayRecord files or WebDataset's tar shards in place.

    An MDS sample is a dict of its columns, with the values that mosaicml-streaming gives. An
    ArrayRecord sample is bytes, or an array if `dtype` is given. A tar sample is a dict of bytes by
    extension, and its `__key__`.

    Args:
        sources: A path or URL, a glob, a range such as "{000..099}.tar", or a list of them. Each
            is an MDS folder, an ArrayRecord or tar file, or a folder that holds those.
        columns: The MDS columns or tar fields to read. By default, all. "jpg;png" is the first of
            those that a sample has, under that whole name.
        skip_incomplete: Leave out the samples of tar shards that lack one of the columns.
        dtype, shape: Of the array that each ArrayRecord record holds in C order. One extent may be
            -1, and with no shape the array is flat.
        random_window: Take this many steps along axis 0 of every array column, from one random
            start, and read only those. `{column: steps}` names the columns and leaves the others
            whole. Starts are new in each epoch and follow from the loader's seed.
        transform: Applied to each sample. These keep the native lane: a `Convert`; a dict that has
            for some columns a `Convert`, a torchvision transform for image files, or `int` for
            digits; and a torchvision transform alone, for an ArrayRecord of image files.
        allow_pickle: Load pickles other than plain NumPy arrays, which can run any code.
        cache: Holds decompressed shards. With a directory, it stages remote ones, and keeps the
            indexes of tar shards for later jobs.
    """

    _OWN_STATE = ("_selection", "_cache", "_counters", "_files")

    def __init__(
        self,
        sources: Any,
        *,
        columns: Iterable[str] | None = None,
        skip_incomplete: bool = False,
        dtype: Any = None,
        shape: Sequence[int] | int | None = None,
        random_window: int | Mapping[str, int] | None = None,
        transform: Callable[[Any], Any] | Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
        cache: Cache | None = None,
    ) -> None:
        check_cache(cache)
        if not (transform is None or callable(transform) or isinstance(transform, Mapping)):
            raise TypeError(f"transform must be callable or a dict by column, not {transform!r}.")
        self.transform = transform
        self._selection = Selection.of(
            columns, dtype, shape, random_window, allow_pickle, skip_incomplete
        )
        self._cache = cache
        self._counters = SharedCounters()
        opened = open_sources(sources, cache)
        self._files = RecordFiles(opened, self._selection, self._counters, cache)
        if isinstance(transform, Operation):
            with suppress(Declined):
                forms = self._files.stored_fields
                transform._check_fields({k: v for k, v in forms.items() if isinstance(v, Form)})
        if isinstance(transform, Mapping):
            for maker in self._files.makers:
                split_transform(transform, dict.fromkeys(column.name for column in maker.columns))

    def __len__(self) -> int:
        return self._files.size

    def __getitem__(self, index: int) -> Any:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not RecordDataset.__getitem__:
            return [self[index] for index in indices]
        return self._samples(indices)

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        seed = 0 if self._selection.window is None else pass_seed.seed()

        def read() -> list[Any]:
            try:
                numbers = [_checked(index, self._files.size) for index in indices]
            except IndexError:  # A persistent worker's parent may have seen records added.
                self._begin_pass()
                numbers = [_checked(index, self._files.size) for index in indices]
            return self._files.read(numbers, seed)

        samples = reopening_on_change(read, self._begin_pass)
        return samples if self.transform is None else list(map(self._transformed, samples, indices))

    def _is_one_image(self) -> bool:
        is_bytes = self._selection.dtype is None and not self._files.makers[0].is_dict
        return is_bytes and starts_with_image(self.transform)

    def _has_images(self) -> bool:
        entries = self.transform.values() if isinstance(self.transform, Mapping) else ()
        return any(map(is_image_transform, entries)) or self._is_one_image()

    def _transformed(self, sample: Any, index: int) -> Any:
        def apply(transform: Any, value: Any) -> Any:
            if isinstance(transform, OnImage):
                return transform(value, lambda: self._files.name_record(operator.index(index)))
            return transform(value) if transform else value

        if type(sample) is bytes and self._is_one_image():
            return apply(OnImage(self.transform, 0), sample)
        if callable(self.transform):
            return self.transform(sample)
        by_column, _ = split_transform(self.transform, dict.fromkeys(sample))
        return {name: apply(each, sample[name]) for name, each in by_column.items()}

    def _begin_pass(self) -> None:
        if (sources := self._files.watch.reopen_changed(self._cache)) is not None:
            self._files = RecordFiles(sources, self._selection, self._counters, self._cache)

    def _native_source(self) -> NativeSource:
        transform = {"": self.transform} if self._is_one_image() else self.transform
        if callable(transform) and not is_operation(transform):
            raise Declined(PYTHON_TRANSFORM)
        files = self._files
        stored = files.stored_fields
        shapes = {name: form.shape if type(form) is Form else None for name, form in stored.items()}
        operations, _ = split_transform(transform, shapes)
        fields, outputs = [], list[Form | Varying | Transformed]()
        for name, form in stored.items():
            if isinstance(form, Varying):
                fields.append(_core.RecordField("", (), None))
                outputs.append(_bytes_field(name, form, operations[name]))
                continue
            if not (operations[name] is None or is_operation(operations[name])):
                raise Declined(f"column {name!r} holds numbers, and its transform is for bytes")
            try:
                chain, output = make_chain(operations[name], form)
            except (TypeError, ValueError) as error:  # The first sample raises it again.
                raise Declined(str(error)) from None
            fields.append(_core.RecordField(form.dtype.str, form.shape, chain))
            outputs.append(output)
        if is_operation(self.transform) and not any(operations.values()):
            raise Declined("the samples hold no numbers")
        keys = tuple(stored) if files.makers[0].is_dict else None
        remark = f"{files.codec_remark}, so Python's is called" if files.codec_remark else ""
        core = _core.RecordSource(files.reader, fields)
        return NativeSource(core, outputs, files.size, keys, remark)

    def _chunking(self, is_rough: bool = False) -> Chunking | None:
        return self._files.chunking

    def _chunk_user(self) -> _core.RecordReader:
        return self._files.reader

    def _reuse_state(self) -> tuple[object, list[object]]:
        signature, others = super()._reuse_state()
        return (self._files, signature), others


def _bytes_field(name: str, stored: Varying, transform: Any) -> Varying | Transformed:
    if isinstance(transform, OnImage) and stored.decode in (None, image_file):
        return Transformed(transform.transform)
    if stored.decode is image_file:
        raise Declined(f"column {name!r} is decoded in Python")
    if transform is int and stored.decode is None:
        return Varying(int, is_collated=True)
    if transform is not None:
        raise Declined(f"column {name!r} holds no numbers")
    return stored


def _checked(index: Any, size: int) -> int:
    try:
        number = operator.index(index)
    except TypeError:
        raise TypeError(f"A RecordDataset takes one integer as its index, not {index!r}.") from None
    if not -size <= number < size:
        raise IndexError(f"Index {number} is out of range for {size:,} records.")
    return number % size
