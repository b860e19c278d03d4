"""Plans whole batches of images for the native lane."""

import dataclasses
import io
import os
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.datasets import CIFAR10, DatasetFolder

from fastloader import _core, pass_seed
from fastloader._core import Bitmap, ImageSize, Packing
from fastloader.datasets.encoded_images import load_rgb
from fastloader.generator_states import seed_globals, skip_words, sparing_globals
from fastloader.readers import Form, NativePlan, Transformed, Varying, image_source
from fastloader.shortcuts.base import Witness
from fastloader.shortcuts.images import checks, habits, known_datasets
from fastloader.shortcuts.images.fused import Fused
from fastloader.shortcuts.images.pipeline import (
    Pipeline,
    left_to_pillow,
    runs_in_python,
    signature_of,
)
from fastloader.transport.stacking import TORCH_DTYPES

_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_LABEL = Form(np.dtype(np.int64), ())
_SAMPLED_NAMES = 16
_TRIED_SAMPLES = 8
# Few enough that a group of files stays in the processor's cache, and a first batch is shared
# evenly.
_FILES_IN_A_GROUP = 4


class _Obstacle(Exception):
    pass


class _Pillow:
    """Called by native threads, for the files that they do not decode themselves."""

    def __init__(self, witness: Witness) -> None:
        self._witness = witness

    def size_of(self, file: bytes) -> tuple[int, int]:
        return Image.open(io.BytesIO(file)).size

    def decode(self, file: bytes, cause: str) -> bytes:
        if cause:
            self._witness.gave_way(left_to_pillow(cause))
        return load_rgb(file).tobytes("raw", "RGBX")


def _labels(targets: Any, length: int) -> _core.BatchSource:
    """A copy, as a forked worker would have."""
    if type(targets) is torch.Tensor and targets.is_cpu and targets.dtype is torch.int64:
        targets = targets.numpy()
    if type(targets) is list and len(targets) == length and (packed := _core.as_int64(targets)):
        return _core.MemoryRows(packed, length, 8)
    if type(targets) is not np.ndarray or (targets.dtype, targets.shape) != (np.int64, (length,)):
        raise _Obstacle("its targets are not one int or int64 for each image")
    return _core.MemoryRows(targets.copy(), length, 8)


def _plan_pixels(dataset: Any, is_colour: bool) -> NativePlan:
    data = dataset.data
    if not is_colour and type(data) is torch.Tensor and data.is_cpu and data.dtype is torch.uint8:
        data = data.numpy()
    is_bytes = type(data) is np.ndarray and data.dtype == np.uint8 and data.size
    if not is_bytes or data.ndim < 3 or data.shape[3:] != ((3,) if is_colour else ()):
        raise _Obstacle("its data are not the usual uint8 pixels")
    size, packing = ImageSize(data.shape[2], data.shape[1]), Packing.GREY
    if is_colour:  # CIFAR's array is a transposed view of its files' planes.
        packing = Packing.RGB if data.flags.c_contiguous else Packing.COLOUR_PLANES
        data = data if packing is Packing.RGB else data.transpose(0, 3, 1, 2)
    if not data.flags.c_contiguous:
        raise _Obstacle("its data are a strided view")
    pixels = _core.MemoryRows(data, len(data), data[0].nbytes)
    source = _core.ZipSource([pixels, _labels(dataset.targets, len(data))], [0, 1])
    fields = Transformed(dataset.transform, Bitmap(size, packing)), _LABEL
    return NativePlan(source, fields, len(data), 2)


class Planner:
    """One loader's. See `readers.ImagePlanner`."""

    def __init__(self) -> None:
        self._lists: dict[tuple[int, bytes], _core.LabelledFiles] = {}
        self._last_lists = self._lists
        self._checked: set[Hashable] = set()

    def begin(self, witness: Witness) -> None:
        self._witness, self._pipeline = witness, Pipeline(witness)
        self._last_lists, self._lists = self._lists, {}

    def knows(self, dataset: Any) -> bool:
        return known_datasets.base_of(dataset) is not None

    def plan(self, dataset: Any) -> NativePlan | str:
        base = known_datasets.base_of(dataset)
        try:
            if dataset.transform is None:
                raise _Obstacle("it has no transform")
            if dataset.target_transform is not None:
                raise _Obstacle("target_transform is Python code")
            if is_folder := base is DatasetFolder:
                self._fused(dataset.transform, "RGB")  # Before a million paths are listed.
            return (
                self._plan_files(dataset) if is_folder else _plan_pixels(dataset, base is CIFAR10)
            )
        except (_Obstacle, AttributeError, TypeError, UnicodeError, OSError) as obstacle:
            return str(obstacle)

    def _plan_files(self, dataset: Any) -> NativePlan:
        samples, folder = dataset.samples, os.getcwdb()
        if not known_datasets.loads_with_pillow(dataset):
            raise _Obstacle("its loader is not torchvision's own for Pillow")
        if type(samples) is not list:
            raise _Obstacle("its samples are not a list")
        listed = self._last_lists.get(key := (id(samples), folder))
        if listed is None or not listed.is_of(samples):
            listed = _core.LabelledFiles(samples, folder)
        self._lists[key] = listed
        # Pillow holds the GIL for part of each file, so processes do better on other formats.
        names = [path.lower() for path, _ in samples[:: len(samples) // _SAMPLED_NAMES + 1]]
        if 2 * sum(name.endswith((".jpg", ".jpeg")) for name in names) <= len(names):
            raise _Obstacle("most of its files are not JPEGs")
        source = _core.ZipSource([listed.files, listed.classes], [0, 1])
        fields = Transformed(dataset.transform), _LABEL
        return NativePlan(source, fields, len(samples), 2, images_in_a_group=_FILES_IN_A_GROUP)

    def bind(self, dataset: Any, plan: NativePlan) -> NativePlan | str:
        fields, images, signatures = list(plan.fields), [], list[Any]([type(dataset)])
        try:
            for number, field in enumerate(plan.fields):
                image = None
                if isinstance(field, Transformed):
                    image, fields[number], signature = self._bind_field(field)
                    signatures.append((number, signature))
                images.append(image)
            is_varying = [
                isinstance(field, Varying) or (isinstance(field, Transformed) and not field.pixels)
                for field in plan.fields
            ]
            plan = dataclasses.replace(plan, fields=fields, images=images, is_varying=is_varying)
            if (key := tuple(signatures)) not in self._checked:
                self._check(dataset, plan)
                self._checked.add(key)
                self._witness.forget()  # stats() begins anew with the pass.
        except (_Obstacle, _core.UnusualImage) as obstacle:
            return str(obstacle)
        return plan

    def _fused(self, transform: Any, mode: str) -> tuple[Fused, Hashable]:
        pipeline = self._pipeline
        transforms = pipeline.catalogue.flatten(transform)
        steps = pipeline.catalogue.known_start(transforms)
        if len(steps) < len(transforms):
            raise _Obstacle(runs_in_python(transforms[len(steps)]))
        if obstacle := pipeline.obstacle(steps, decodes=False):
            raise _Obstacle(obstacle)
        if (fused := pipeline.fuse(steps, mode)) is None:
            raise _Obstacle("it has too many different transforms")
        if fused.count < len(steps):
            raise _Obstacle(runs_in_python(transforms[fused.count]))
        if fused.dtype not in _NUMPY_DTYPES:
            raise _Obstacle(f"its transform gives {fused.dtype or 'a PIL image'}")
        return fused, signature_of(steps, mode)

    def _bind_field(self, field: Transformed) -> tuple[_core.ImageField, Form, Hashable]:
        pixels = field.pixels
        mode = "L" if pixels and pixels.packing is Packing.GREY else "RGB"
        fused, signature = self._fused(field.transform, mode)
        if (size := fused.output_size(pixels.size if pixels else None)) is None:
            raise _Obstacle("its transform does not give every image the same size")
        if not pixels and (obstacle := self._pipeline.obstacle([], decodes=True)):
            raise _Obstacle(obstacle)
        if not pixels and habits.libjpeg() is None:
            raise _Obstacle("this Pillow has no libjpeg-turbo that fastloader can use")
        recipe = fused.recipe(is_planar=True)
        if pixels:
            image = _core.ImageField.of_pixels(recipe, size, pixels)
        else:
            image = _core.ImageField.of_files(recipe, size, _Pillow(self._witness))
        shape = fused.channels, size.height, size.width
        return image, Form(_NUMPY_DTYPES[fused.dtype], shape), signature

    def _check(self, dataset: Any, plan: NativePlan) -> None:
        source, passed = image_source(plan.source, [plan]), 0
        for index in range(min(plan.length, _TRIED_SAMPLES)):
            with sparing_globals(), pass_seed.using(index):
                try:
                    fields, *words = source.try_sample(index, index)
                    seed_globals(index)
                    sample = default_collate([dataset[index]])
                except Exception:  # A bad file raises its error when its batch is due.
                    continue
                after = checks.generator_states()
                seed_globals(index)
                skip_words(*words)
                if after != checks.generator_states() or not _is_same(plan, fields, sample):
                    self._witness.differed("on your images")
                    raise _Obstacle("the shortcut for torchvision is switched off")
            if (passed := passed + 1) == checks.CHECKED_SAMPLES:
                return
        if not passed:
            raise _Obstacle("its first samples cannot be read")


def _is_same(plan: NativePlan, fields: list[bytearray], batch: Any) -> bool:
    columns = [batch] if plan.keys is None else batch.values() if type(batch) is dict else batch
    return all(
        checks.content(column) == (torch.Tensor, TORCH_DTYPES[form.dtype], (1, *form.shape), ours)
        for form, ours, column in zip(plan.fields, fields, columns, strict=True)
        if isinstance(form, Form)
    )
