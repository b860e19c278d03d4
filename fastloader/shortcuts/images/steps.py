"""Recognises the known transforms, and gives a signature of all that decides what one does."""

import enum
import math
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader._core import ImageLibrary
from fastloader.compat import torch_internals
from fastloader.compat.checks import PatchWatch, patched_method
from fastloader.compat.torchvision_internals import (
    FILL,
    LOG_RATIO,
    PRESET,
    PRESET_SETTINGS,
    PRESETS,
)
from fastloader.shortcuts.images import wrappers

_PACKAGES = ("torchvision", "timm")
_RESAMPLING = ("size", "interpolation", "antialias")
_PADDING = ("size", "padding", "pad_if_needed", "padding_mode")
_IN_BOTH = {
    "Resize": (*_RESAMPLING, "max_size"),
    "CenterCrop": ("size",),
    "RandomHorizontalFlip": ("p",),
    "RandomVerticalFlip": ("p",),
    "ToTensor": (),
    "PILToTensor": (),
    "ConvertImageDtype": ("dtype",),
    "Normalize": ("mean", "std"),
    "Compose": (),
}
MODULES = {
    ImageLibrary.V1: "torchvision.transforms",
    ImageLibrary.V2: "torchvision.transforms.v2",
    ImageLibrary.TIMM: "timm.data.transforms",
}
# These are each library's classes, with the attributes that they go by.
_KNOWN = {
    ImageLibrary.V1: {
        **_IN_BOTH,
        "RandomResizedCrop": (*_RESAMPLING, "scale", "ratio"),
        "RandomCrop": (*_PADDING, "fill"),
        PRESET: (),
    },
    ImageLibrary.V2: {
        **_IN_BOTH,
        "RandomResizedCrop": (*_RESAMPLING, "scale", "ratio", LOG_RATIO),
        "RandomCrop": (*_PADDING, FILL),
        "ToImage": (),
        "ToDtype": ("dtype", "scale"),
        "ToPureTensor": (),
    },
    ImageLibrary.TIMM: {
        "RandomResizedCropAndInterpolation": ("size", "interpolation", "scale", "ratio"),
        "ToTensor": ("dtype",),
        "MaybeToTensor": (),
        "MaybePILToTensor": (),
    },
}
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, type})
_NOT_CALLED = {"__init__", "__repr__", "extra_repr", "__init_subclass__"}
_MAX_DEPTH = 16
_MOST_VALUES = 16


class Kind(NamedTuple):
    library: ImageLibrary
    name: str
    settings: tuple[str, ...]
    methods: frozenset[str]


class Step(NamedTuple):
    transform: Any
    kind: Kind
    signature: tuple[type, Hashable]


def _frozen(value: Any) -> Hashable:
    kind = type(value)
    if kind in _PLAIN or isinstance(value, enum.Enum):
        return value
    # Settings are compared for each image. One as large as a mean image is no recipe's anyway.
    if (kind is list or kind is tuple) and len(value) <= _MOST_VALUES:
        return tuple(map(_frozen, value))
    if kind is dict:
        return tuple(map(_frozen, value.items()))
    is_tensor = kind is torch.Tensor and value.is_cpu and not value.requires_grad
    is_array = is_tensor or kind is np.ndarray or isinstance(value, np.generic)
    if is_array and math.prod(value.shape) <= _MOST_VALUES:
        return value.dtype, _frozen(value.tolist())
    raise TypeError(f"a setting is a {kind.__name__}")


def _class_named(library: ImageLibrary, name: str) -> Any:
    return getattr(sys.modules.get(PRESETS if name == PRESET else MODULES[library]), name, None)


def _find_kind(cls: type, watch: PatchWatch) -> Kind | None:
    for library, classes in _KNOWN.items():
        name = cls.__name__
        if name in classes and _class_named(library, name) is cls:
            bases = [b for b in cls.__mro__ if b.__module__.partition(".")[0] in _PACKAGES]
            methods = {
                base: [n for n, m in vars(base).items() if callable(m) and not isinstance(m, type)]
                for base in bases
            }
            every = frozenset().union(*methods.values())
            watch.add(cls, "__call__", *every - _NOT_CALLED)
            if cls not in bases or any(patched_method(b, *names) for b, names in methods.items()):
                return None
            return Kind(library, name, classes[name], every)
    return None


def may_read_metadata(transforms: list[Any]) -> bool:
    """Tells whether the user's own code gets the image, and may go by its orientation, say."""
    for transform in transforms:
        kind = type(transform)
        is_stock = str(kind.__module__).startswith(("torchvision.transforms.", "timm.data."))
        if not is_stock or kind.__name__ == "Lambda" or hasattr(transform, "transforms"):
            return True
        if torch_internals.has_forward_hooks(transform):
            return True
        if kind.__name__.endswith(("ToTensor", "ToImage")):
            return False
    return True


class Catalogue:
    """Remembers which classes are known. It is out of date once `watch` has changed."""

    def __init__(self) -> None:
        self._kinds: dict[type, Kind | None] = {}
        self.watch = PatchWatch()

    def kind_of_class(self, cls: type) -> Kind | None:
        if cls not in self._kinds:
            self._kinds[cls] = _find_kind(cls, self.watch)
        return self._kinds[cls]

    def patched_classes(self) -> list[str]:
        """Names the known classes that have been imported and patched."""
        found = [_class_named(library, name) for library in _KNOWN for name in _KNOWN[library]]
        return [
            cls.__name__ for cls in found if isinstance(cls, type) and not self.kind_of_class(cls)
        ]

    def _kind_of(self, transform: Any) -> Kind | None:
        kind = self.kind_of_class(type(transform))
        if kind is None or not kind.methods.isdisjoint(vars(transform)):
            return None
        return None if torch_internals.has_forward_hooks(transform) else kind

    def flatten(self, transform: Any, takes_image: bool, depth: int = 0) -> list[Any]:
        """Lists the transforms that it applies one after another. An image is one of Pillow's."""
        kind = self._kind_of(transform)
        if depth == _MAX_DEPTH:
            return [transform]
        if kind is None:
            is_wrapper = wrappers.may_wrap(type(transform))
            if is_wrapper and (inner := wrappers.wrapped_by(transform)) is not None:
                found = self.flatten(inner, takes_image, depth + 1)
                if any(map(self._kind_of, found)):
                    return found
        elif kind.name == "Compose":
            return self.flatten_each(transform.transforms, takes_image, depth + 1)
        elif kind.name == PRESET and takes_image:
            return self.steps_of_preset(transform) or [transform]
        return [transform]

    def flatten_each(self, transforms: Any, takes_image: bool, depth: int = 0) -> list[Any]:
        found: list[Any] = []
        for transform in transforms:
            found += self.flatten(transform, takes_image and not found, depth)
        return found

    def steps_of_preset(self, preset: Any) -> list[Any] | None:
        try:
            settings = _frozen([getattr(preset, name) for name in PRESET_SETTINGS])
        except (AttributeError, TypeError):
            return None
        steps = wrappers.steps_of_preset(preset.__class__, settings)
        # The preset calls functions, so a patch to the classes would not have reached it.
        return steps if steps and all(map(self._kind_of, steps)) else None

    def known_start(self, transforms: list[Any]) -> list[Step]:
        """Gives the steps up to the first transform that is not known."""
        steps = []
        for transform in transforms:
            kind = self._kind_of(transform)
            if kind is None or kind.name in ("Compose", PRESET):
                break
            try:
                settings = _frozen([getattr(transform, name) for name in kind.settings])
            except (AttributeError, TypeError):
                break
            steps.append(Step(transform, kind, (type(transform), settings)))
        return steps
