"""Plans whole batches of images for the native lane."""

import dataclasses
import io
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.datasets import CIFAR10, DatasetFolder, folder
from torchvision.transforms import Compose

from fastloader import _core, pass_seed
from fastloader._core import Bitmap, ImageSize, Packing
from fastloader.generator_states import Generators
from fastloader.readers import Form, NativePlan, Transformed, Varying, image_source, twin_of
from fastloader.shortcuts.base import Witness
from fastloader.shortcuts.images import checks, habits, known_datasets
from fastloader.shortcuts.images.fused import Fused
from fastloader.shortcuts.images.narrowing import narrowed
from fastloader.shortcuts.images.pipeline import (
    Pipeline,
    left_to_pillow,
    runs_in_python,
    signature_of,
)
from fastloader.transport.stacking import TORCH_DTYPES
from fastloader.wrappers import Nest

_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_LABEL = Form(np.dtype(np.int64), ())
_SAMPLED_NAMES = 16
_TRIED_SAMPLES = 8
# Few enough that a group of files stays in the processor's cache, and a first batch is shared
# evenly.
_FILES_IN_A_GROUP = 4

# By the id of a folder's samples and the working directory. All loaders over it share one.
_lists: weakref.WeakValueDictionary[object, _core.LabelledFiles] = weakref.WeakValueDictionary()


class _Obstacle(Exception):
    pass


class _Pillow:
    """Called by native threads, for the files that they do not decode themselves."""

    def __init__(self, witness: Witness) -> None:
        self._witness, self._open = witness, Image.open

    def size_of(self, file: bytes) -> tuple[int, int]:
        return self._open(io.BytesIO(file)).size

    def decode(self, file: bytes, cause: str) -> bytes:
        if cause:
            self._witness.gave_way(left_to_pillow(cause))
        return self._open(io.BytesIO(file)).convert("RGB").tobytes("raw", "RGBX")


class _FrozenRecipe(Compose):
    """Takes a transform's place in a dataset's twin."""

    def __init__(self, fused: Fused, signature: Hashable) -> None:
        self.transforms, self.fused, self.signature = fused.as_written, fused, signature

    def __call__(self, image: Any) -> Any:
        return checks.apply_all(self.transforms, image)


class _FrozenLoader(NamedTuple):
    """Takes the place of the loader in a folder's twin."""

    listed: _core.LabelledFiles
    start: bytes  # Of relative paths.
    load: Callable[[str], Any]

    def __call__(self, path: str) -> Any:
        has_moved = not os.path.isabs(path) and os.getcwdb() != self.start
        return self.load(os.path.join(os.fsdecode(self.start), path) if has_moved else path)


def _with_recipes(transform: Any, recipes: dict[int, _FrozenRecipe]) -> Any:
    """A twin's transform, with the recipe for each of those ids."""
    if type(transform) is dict:
        return {key: recipes.get(id(each), each) for key, each in transform.items()}
    if isinstance(transform, tuple) and not callable(transform):
        return tuple(recipes.get(id(each), each) for each in transform)
    return recipes[id(transform)]


def _labels(twin: Any, length: int) -> _core.BatchSource:
    targets = twin.targets
    if type(targets) is list and (packed := _core.as_int64(targets)):
        targets = twin.targets = np.frombuffer(packed, np.int64)
    if type(targets) is torch.Tensor and targets.is_cpu and targets.dtype is torch.int64:
        targets = targets.numpy()
    if type(targets) is not np.ndarray or (targets.dtype, targets.shape) != (np.int64, (length,)):
        raise _Obstacle("its targets are not one int or int64 for each image")
    return _core.MemoryRows(np.ascontiguousarray(targets), length, 8)


def _plan_pixels(dataset: Any, is_colour: bool) -> NativePlan:
    twin, data = twin_of(dataset, type(dataset)), dataset.data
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
    source = _core.ZipSource([pixels, _labels(twin, len(data))], [0, 1])
    fields = Transformed(dataset.transform, Bitmap(size, packing)), _LABEL
    return NativePlan(source, fields, len(data), 2, dataset=twin)


class Planner:
    """One loader's. See `readers.ImagePlanner`."""

    def __init__(self) -> None:
        self._lists: list[_core.LabelledFiles] = []  # Kept for the next pass.
        self._last_lists = self._lists
        self._checked: set[Hashable] = set()

    def begin(self, witness: Witness) -> None:
        self._witness, self._pipeline = witness, Pipeline(witness)
        self._last_lists, self._lists = self._lists, []

    def knows(self, dataset: Any) -> bool:
        return known_datasets.base_of(dataset) is not None

    def narrowed(self, nest: Nest) -> Nest:
        return narrowed(nest)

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

    def _frozen_loader(self, dataset: Any) -> _FrozenLoader:
        samples, start = dataset.samples, os.getcwdb()
        if type(dataset.loader) is _FrozenLoader:
            return dataset.loader
        if not known_datasets.loads_with_pillow(dataset):
            raise _Obstacle("its loader is not torchvision's own for Pillow")
        if type(samples) is not list:
            raise _Obstacle("its samples are not a list")
        listed = _lists.get(key := (id(samples), start))
        if listed is None or not listed.is_of(samples):
            listed = _lists[key] = _core.LabelledFiles(samples, start)
        self._lists.append(listed)
        return _FrozenLoader(listed, start, folder.pil_loader)

    def _plan_files(self, dataset: Any) -> NativePlan:
        twin = twin_of(dataset, type(dataset))
        twin.loader = self._frozen_loader(dataset)
        listed = twin.loader.listed
        twin.samples = samples = listed.pairs
        # Pillow holds the GIL for part of each file, so processes do better on other formats.
        names = [path.lower() for path, _ in samples[:: len(samples) // _SAMPLED_NAMES + 1]]
        if 2 * sum(name.endswith((".jpg", ".jpeg")) for name in names) <= len(names):
            raise _Obstacle("most of its files are not JPEGs")
        source = _core.ZipSource([listed.files, listed.classes], [0, 1])
        fields = Transformed(dataset.transform), _LABEL
        return NativePlan(
            source, fields, len(samples), 2, images_in_a_group=_FILES_IN_A_GROUP, dataset=twin
        )

    def bind(self, plan: NativePlan) -> NativePlan | str:
        twin, recipes = plan.dataset, dict[int, _FrozenRecipe]()
        fields, images, signatures = list(plan.fields), [], list[Any]([type(twin)])
        try:
            for number, field in enumerate(plan.fields):
                image = None
                if isinstance(field, Transformed):
                    image, fields[number], recipe = self._bind_field(field)
                    recipes[id(field.transform)] = recipe
                    signatures.append((number, recipe.signature))
                images.append(image)
            twin.transform = _with_recipes(twin.transform, recipes)
            is_varying = [
                isinstance(field, Varying) or (isinstance(field, Transformed) and not field.pixels)
                for field in plan.fields
            ]
            plan = dataclasses.replace(plan, fields=fields, images=images, is_varying=is_varying)
            if (key := tuple(signatures)) not in self._checked:
                self._check(plan)
                self._checked.add(key)
                self._witness.forget()  # stats() begins anew with the pass.
        except (_Obstacle, _core.UnusualImage) as obstacle:
            return str(obstacle)
        return plan

    def _fused(self, transform: Any, mode: str) -> _FrozenRecipe:
        if type(transform) is _FrozenRecipe:
            return transform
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
        return _FrozenRecipe(fused, signature_of(steps, mode))

    def _bind_field(self, field: Transformed) -> tuple[_core.ImageField, Form, _FrozenRecipe]:
        pixels = field.pixels
        mode = "L" if pixels and pixels.packing is Packing.GREY else "RGB"
        frozen = self._fused(field.transform, mode)
        fused = frozen.fused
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
        return image, Form(_NUMPY_DTYPES[fused.dtype], shape), frozen

    def _check(self, plan: NativePlan) -> None:
        source, passed = image_source(plan.source, [plan]), 0
        for index in range(min(plan.length, _TRIED_SAMPLES)):
            generators = Generators.seeded(index)
            try:
                fields, *words = source.try_sample(index, index)
                with generators.as_globals(), pass_seed.using(index):
                    sample = default_collate([plan.dataset[index]])
            except Exception:  # A bad file raises its error when its batch is due.
                continue
            drew_alike = generators.states() == Generators.seeded(index, *words).states()
            if not (drew_alike and _is_same(plan, fields, sample)):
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
