"""Turns a known crop, resize or flip into the extension's.

Each function raises ValueError or TypeError for settings that it does not cover, and the library
then gives its own result or error.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from fastloader import _core
from fastloader._core import Filter, ImageLibrary, ImageSize, PadMode, Rounding
from fastloader.compat import torchvision_internals
from fastloader.shortcuts.images import library_traits
from fastloader.shortcuts.images.steps import Step

_PILLOWS_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_FILTERS = {name: Filter[name.upper()] for name in _PILLOWS_FILTERS.values()}
_PAD_MODES = {mode.name.lower(): mode for mode in PadMode}
_LONGEST = 1 << 20


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("unusual settings")


def _lengths(value: Any, least: int = 1) -> list[int]:
    lengths = list(value) if type(value) in (list, tuple) else [value]
    _require(all(type(length) is int and least <= length <= _LONGEST for length in lengths))
    return lengths


def _size(value: Any) -> ImageSize:
    height, width = _lengths(value)
    return ImageSize(width, height)


def _range(value: Any) -> tuple[float, float]:
    low, high = value
    _require({type(low), type(high)} <= {int, float} and 0 <= low <= high < _LONGEST)
    return low, high


def _filter(step: Step, interpolation: Any, on_tensor: bool) -> Filter:
    if isinstance(interpolation, int):
        name = _PILLOWS_FILTERS.get(interpolation)
    elif type(interpolation) is str and step.kind.library is ImageLibrary.V2:
        name = interpolation
    else:
        name = interpolation.value
    _require(name in (("bilinear", "bicubic") if on_tensor else _FILTERS))
    _require(not on_tensor or library_traits.resizes_tensors_as_torch(_FILTERS[str(name)]))
    return _FILTERS[str(name)]


def _rounding(step: Step, on_tensor: bool) -> Rounding:
    antialias = getattr(step.transform, "antialias", True)
    _require(antialias is True or (antialias is None and not on_tensor))
    return Rounding.TORCH if on_tensor else Rounding.PILLOW


def _random_resized_crop(step: Step, on_tensor: bool, channels: int) -> Any:
    crop, library = step.transform, step.kind.library
    ratio, interpolations = _range(crop.ratio), [crop.interpolation]
    _require(ratio[0] > 0)
    if library is ImageLibrary.TIMM:
        log_ratio = [*map(math.log, ratio)]
        if type(crop.interpolation) in (list, tuple):
            interpolations = crop.interpolation
            _require(len(interpolations) > 1)
    elif library is ImageLibrary.V2:
        log_ratio = torchvision_internals.log_ratio(crop)
    else:
        log_ratio = torch.tensor(ratio).log().tolist()
    filters = [_filter(step, each, on_tensor) for each in interpolations]
    settings = _size(crop.size), _range(crop.scale), ratio, log_ratio, filters
    return _core.RandomResizedCrop(library, *settings, _rounding(step, on_tensor))


def _resize(step: Step, on_tensor: bool, channels: int) -> Any:
    resize = step.transform
    how = _filter(step, resize.interpolation, on_tensor), _rounding(step, on_tensor)
    if len(lengths := _lengths(resize.size)) == 2:
        _require(resize.max_size is None)
        return _core.Resize(_size(lengths), 0, 0, *how)
    (shorter,) = lengths
    (longest,) = [0] if resize.max_size is None else _lengths([resize.max_size], shorter + 1)
    return _core.Resize(ImageSize(0, 0), shorter, longest, *how)


def _colour(fill: Any, channels: int) -> list[int]:
    values = list(fill) if type(fill) in (list, tuple) else [0 if fill is None else fill]
    _require(len(values) in (1, channels) and all(value in range(256) for value in values))
    return [int(value) for value in (values * 4)[:4]]


def _random_crop(step: Step, on_tensor: bool, channels: int) -> Any:
    crop, is_v2 = step.transform, step.kind.library is ImageLibrary.V2
    padding = _lengths(0 if crop.padding is None else crop.padding, least=0)
    _require(len(padding) in (1, 2, 4) and crop.padding_mode in _PAD_MODES)
    left, top, right, bottom = (padding * 4)[:4]
    if is_v2:
        top, right = right, top
    fill = torchvision_internals.fill(crop) if is_v2 else crop.fill
    _require(crop.padding_mode == "constant" or fill in (0, None))
    pads = bool(crop.pad_if_needed), _PAD_MODES[crop.padding_mode], _colour(fill, channels)
    return _core.RandomCrop(step.kind.library, _size(crop.size), (left, top, right, bottom), *pads)


def _flip(step: Step, on_tensor: bool, channels: int) -> Any:
    probability = step.transform.p
    _require(type(probability) in (int, float) and 0 <= probability <= 1)
    return _core.RandomFlip(step.kind.name == "RandomVerticalFlip", probability)


# By class name. They take the step, whether its input is a tensor, and the number of channels.
BUILDERS: dict[str, Callable[[Step, bool, int], Any]] = {
    "RandomResizedCrop": _random_resized_crop,
    "RandomResizedCropAndInterpolation": _random_resized_crop,
    "Resize": _resize,
    "CenterCrop": lambda step, *_: _core.CenterCrop(_size(step.transform.size)),
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": _flip,
    "RandomVerticalFlip": _flip,
}


def always_pads(step: Step) -> bool:
    """Tells whether a step pads even by nothing, which makes an image that has no metadata."""
    is_v1_crop = step.kind.name == "RandomCrop" and step.kind.library is ImageLibrary.V1
    return is_v1_crop and step.transform.padding is not None


def fixed_size(step: Step) -> ImageSize | None:
    """Gives the size of a step's output, if it is the same for any input."""
    lengths = [] if step.kind.name.endswith("Flip") else _lengths(step.transform.size)
    return _size(lengths) if len(lengths) == 2 else None
