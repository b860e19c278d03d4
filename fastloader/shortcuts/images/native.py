"""Describes whole batches of images to the native lane."""

import dataclasses
import io
import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.datasets import CIFAR10, DatasetFolder, folder
from torchvision.transforms import Compose

from fastloader import _core
from fastloader._core import Bitmap, ImageSize, Packing
from fastloader.contract.declined import Declined
from fastloader.contract.reader import NativeDataset
from fastloader.contract.source import Form, Freeze, NativeSource, Transformed, Varying
from fastloader.pool.job import Job
from fastloader.randomness import pass_seed
from fastloader.randomness.generators import Generators
from fastloader.shortcuts.decision import Reporter, Where
from fastloader.shortcuts.images import checks, known_datasets
from fastloader.shortcuts.images.fused import Fused
from fastloader.shortcuts.images.narrowing import narrowed
from fastloader.shortcuts.images.pipeline import (
    Pipeline,
    runs_in_python,
    signature_of,
)
from fastloader.shortcuts.native.sources import INIT_IS_PYTHON, native_source, own_source, twin_of
from fastloader.shortcuts.pillow import traits
from fastloader.shortcuts.pillow.pictures import left_to_pillow
from fastloader.transport.stacking import TORCH_DTYPES

_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_LABEL = Form(np.dtype(np.int64), ())
_SAMPLED_NAMES = 16
_TRIED_SAMPLES = 8

# All loaders over a folder share one. The key is its samples' id and the working directory.
_lists: weakref.WeakValueDictionary[object, _core.LabelledFiles] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _ImagePart(NativeSource):
    """Describes one unwrapped dataset. `_with_images` must go around its source."""

    # These two have an entry for each field: its recipe, and whether its size varies in `core`.
    images: Sequence[_core.ImageField | None] = ()
    is_varying: Sequence[bool] = ()
    in_a_group: int = 64  # So many are read before the first of them is decoded.

    def layout(self) -> object:
        return super().layout(), self.is_varying, [*map(bool, self.images)]


def _with_images(whole: NativeSource, parts: list[_ImagePart]) -> NativeSource:
    ends = itertools.accumulate(part.length for part in parts)
    ranges = [_core.ImagePart(end, part.images) for end, part in zip(ends, parts, strict=True)]
    core = _core.ImageSource(whole.core, parts[0].is_varying, ranges, parts[0].in_a_group)
    return dataclasses.replace(whole, core=core, draws=True, keeps=any(it.keeps for it in parts))


class _Pillow:
    """Decodes for native threads the files that they do not decode themselves."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._open = reporter, Image.open

    def size_of(self, file: bytes) -> tuple[int, int]:
        return self._open(io.BytesIO(file)).size

    def decode(self, file: bytes, cause: str) -> bytes:
        if cause:
            self._reporter.gave_way(left_to_pillow(cause))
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
    start: bytes  # Relative paths start here.
    load: Callable[[str], Any]

    def __call__(self, path: str) -> Any:
        has_moved = not os.path.isabs(path) and os.getcwdb() != self.start
        return self.load(os.path.join(os.fsdecode(self.start), path) if has_moved else path)


def _with_recipes(transform: Any, recipes: dict[int, _FrozenRecipe]) -> Any:
    """Gives a twin's transform with the recipe in the place of each of those ids."""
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
        raise Declined("its targets are not one int or int64 for each image")
    return _core.MemoryRows(np.ascontiguousarray(targets), length, 8)


def _of_pixels(twin: Any, is_colour: bool, freeze: Freeze | None) -> NativeSource:
    if freeze:
        twin.data, twin.targets = freeze(twin.data), freeze(twin.targets)
    data = twin.data
    if not is_colour and type(data) is torch.Tensor and data.is_cpu and data.dtype is torch.uint8:
        data = data.numpy()
    is_bytes = type(data) is np.ndarray and data.dtype == np.uint8 and data.size
    if not is_bytes or data.ndim < 3 or data.shape[3:] != ((3,) if is_colour else ()):
        raise Declined("its data are not the usual uint8 pixels")
    size, packing = ImageSize(data.shape[2], data.shape[1]), Packing.GREY
    if is_colour:  # CIFAR's array is a transposed view of its files' planes.
        packing = Packing.RGB if data.flags.c_contiguous else Packing.COLOUR_PLANES
        data = data if packing is Packing.RGB else data.transpose(0, 3, 1, 2)
    if not data.flags.c_contiguous:
        raise Declined("its data are a strided view")
    pixels = _core.MemoryRows(data, len(data), data[0].nbytes)
    source = _core.ZipSource([pixels, _labels(twin, len(data))], [0, 1])
    fields = Transformed(twin.transform, Bitmap(size, packing)), _LABEL
    return NativeSource(
        source, fields, len(data), 2, dataset=twin, in_memory=[twin.data, twin.targets]
    )


class _Memory:
    """Keeps what one loader's passes would otherwise each work out again."""

    def __init__(self) -> None:
        self.lists: list[_core.LabelledFiles] = []
        self.checked: set[Hashable] = set()


def source_of(job: Job, where: Where) -> NativeSource:
    if job.worker_init_fn is not None:  # Even one that only seeds changes what transforms draw.
        raise Declined(INIT_IS_PYTHON)
    return native_source(job, where, _Describer(where), _with_images, narrowed)


class _Describer:
    """Describes the datasets of one pass: torchvision's, and ours with a field of images."""

    def __init__(self, where: Where) -> None:
        self._reporter, self._pipeline = where.reporter, Pipeline(where.reporter)
        self._claims = where.claims
        self._memory = memory = where.remembered(_Memory)
        self._last_lists, memory.lists = memory.lists, []  # They last until they are found again.

    def __call__(self, dataset: Any, freeze: Freeze | None) -> NativeSource:
        if isinstance(dataset, NativeDataset):
            return self._bound(own_source(dataset, freeze))
        base = known_datasets.base_of(dataset)
        try:
            if dataset.transform is None:
                raise Declined("it has no transform")
            if dataset.target_transform is not None:
                raise Declined("target_transform is Python code")
            twin = twin_of(dataset, type(dataset))
            if base is DatasetFolder:
                self._fused(dataset.transform, "RGB")  # Before a million paths are listed.
                # A group of files this small stays in the processor's cache, and a first batch
                # is shared evenly.
                source, options = self._of_files(twin), {"in_a_group": 4}
            else:
                source, options = _of_pixels(twin, base is CIFAR10, freeze), {}
        except (AttributeError, TypeError, UnicodeError, OSError) as error:
            raise Declined(str(error)) from None
        return self._bound(source, **options)

    def _frozen_loader(self, dataset: Any) -> _FrozenLoader:
        samples, start = dataset.samples, os.getcwdb()
        if type(dataset.loader) is _FrozenLoader:
            return dataset.loader
        if not known_datasets.loads_with_pillow(dataset):
            raise Declined("its loader is not torchvision's own for Pillow")
        if type(samples) is not list:
            raise Declined("its samples are not a list")
        listed = _lists.get(key := (id(samples), start))
        if listed is None or not listed.is_of(samples):
            listed = _lists[key] = _core.LabelledFiles(samples, start)
        self._memory.lists.append(listed)
        return _FrozenLoader(listed, start, folder.pil_loader)

    def _of_files(self, twin: Any) -> NativeSource:
        twin.loader = self._frozen_loader(twin)
        listed = twin.loader.listed
        twin.samples = samples = listed.pairs
        # Pillow holds the GIL for part of each file, so processes do better on other formats.
        names = [path.lower() for path, _ in samples[:: len(samples) // _SAMPLED_NAMES + 1]]
        if 2 * sum(name.endswith((".jpg", ".jpeg")) for name in names) <= len(names):
            raise Declined("most of its files are not JPEGs")
        source = _core.ZipSource([listed.files, listed.classes], [0, 1])
        fields = Transformed(twin.transform), _LABEL
        return NativeSource(source, fields, len(samples), 2, dataset=twin)

    def _bound(self, source: NativeSource, **options: Any) -> NativeSource:
        """Gives each Transformed field a recipe and a Form, and checks those on some samples."""
        twin, recipes = source.dataset, dict[int, _FrozenRecipe]()
        fields, images, signatures = list(source.fields), [], list[Any]([type(twin)])
        to_keep: list[tuple[_core.ImageField, Hashable]] = []
        try:
            for number, field in enumerate(source.fields):
                image = None
                if isinstance(field, Transformed):
                    image, fields[number], recipe = self._bind_field(field)
                    recipes[id(field.transform)] = recipe
                    signatures.append((number, recipe.signature))
                    if self._claims and not field.pixels:
                        to_keep.append((image, recipe.fused.fixed_steps))
                images.append(image)
            if not recipes:
                raise Declined("only some of the concatenated datasets have images")
            twin.transform = _with_recipes(twin.transform, recipes)
            is_varying = [
                isinstance(field, Varying) or (isinstance(field, Transformed) and not field.pixels)
                for field in source.fields
            ]
            described = {**vars(source), "fields": fields, **options}
            part = _ImagePart(**described, images=images, is_varying=is_varying)
            if (key := tuple(signatures)) not in self._memory.checked:
                self._check(part)
                self._memory.checked.add(key)
                self._reporter.forget()  # stats() begins anew with the pass.
        except _core.UnusualImage as unusual:
            raise Declined(str(unusual)) from None
        for image, fixed_steps in to_keep:  # Only now, so that the check decodes its files.
            image.keep_on(self._claims.core, self._claims.own_group(fixed_steps))
        return dataclasses.replace(part, keeps=bool(to_keep))

    def _fused(self, transform: Any, mode: str) -> _FrozenRecipe:
        if type(transform) is _FrozenRecipe:
            return transform
        pipeline = self._pipeline
        transforms = pipeline.catalogue.flatten(transform, takes_image=True)
        steps = pipeline.catalogue.known_start(transforms)
        if len(steps) < len(transforms):
            raise Declined(runs_in_python(transforms[len(steps)]))
        if obstacle := pipeline.obstacle(steps, decodes=False):
            raise Declined(obstacle)
        if (fused := pipeline.fuse(steps, mode)) is None:
            raise Declined("it has too many different transforms")
        if fused.count < len(steps):
            raise Declined(runs_in_python(transforms[fused.count]))
        if fused.dtype not in _NUMPY_DTYPES:
            raise Declined(f"its transform gives {fused.dtype or 'a PIL image'}")
        return _FrozenRecipe(fused, signature_of(steps, mode))

    def _bind_field(self, field: Transformed) -> tuple[_core.ImageField, Form, _FrozenRecipe]:
        pixels = field.pixels
        mode = "L" if pixels and pixels.packing is Packing.GREY else "RGB"
        frozen = self._fused(field.transform, mode)
        fused = frozen.fused
        if (size := fused.output_size(pixels.size if pixels else None)) is None:
            raise Declined("its transform does not give every image the same size")
        if not pixels and (obstacle := self._pipeline.obstacle([], decodes=True)):
            raise Declined(obstacle)
        if not pixels and traits.libjpeg() is None:
            raise Declined("this Pillow has no libjpeg-turbo that fastloader can use")
        recipe = fused.recipe(is_planar=True)
        if pixels:
            image = _core.ImageField.of_pixels(recipe, size, pixels)
        else:
            image = _core.ImageField.of_files(recipe, size, _Pillow(self._reporter))
        shape = fused.channels, size.height, size.width
        return image, Form(_NUMPY_DTYPES[fused.dtype], shape), frozen

    def _check(self, part: _ImagePart) -> None:
        source, passed = cast(_core.ImageSource, _with_images(part, [part]).core), 0
        for index in range(min(part.length, _TRIED_SAMPLES)):
            generators = Generators.seeded(index)
            try:
                fields, *words = source.try_sample(index, index)
                with generators.as_globals(), pass_seed.using(index):
                    sample = default_collate([part.dataset[index]])
            except Exception:  # A bad file raises its error when its batch is due.
                continue
            drew_alike = generators.states() == Generators.seeded(index, *words).states()
            if not (drew_alike and _is_same(part, fields, sample)):
                self._reporter.differed("on your images")
                raise Declined("the shortcut for torchvision is switched off")
            if (passed := passed + 1) == checks.CHECKED_SAMPLES:
                return
        if not passed:
            raise Declined("its first samples cannot be read")


def _is_same(part: NativeSource, fields: list[bytearray], batch: Any) -> bool:
    columns = [batch] if part.keys is None else batch.values() if type(batch) is dict else batch
    return all(
        checks.content(column) == (torch.Tensor, TORCH_DTYPES[form.dtype], (1, *form.shape), ours)
        for form, ours, column in zip(part.fields, fields, columns, strict=True)
        if isinstance(form, Form)
    )
