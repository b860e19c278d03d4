"""Has our way to make torchvision's calls that turn an image into a normalised tensor.

These serve code that calls the functions itself, as transforms of an image with its mask do.
"""

import functools
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastloader import _core
from fastloader.compat import torchvision_internals
from fastloader.contract.declined import Declined
from fastloader.shortcuts.images import library_traits
from fastloader.shortcuts.pillow import calls, late
from fastloader.shortcuts.pillow.replacements import Call
from fastloader.transport.stacking import is_plain


def _is_planar(tensor: Any, dtype: torch.dtype) -> bool:
    """Raises Declined unless it is an image whose memory has one of the two usual orders."""
    if not (is_plain(tensor) and tensor.dtype is dtype and tensor.ndim == 3):
        raise Declined
    channels, height, width = tensor.shape
    orders = (height * width, width, 1), (1, width * channels, channels)
    if min(height, width) < 2 or not 0 < channels <= 4 or tensor.stride() not in orders:
        raise Declined
    return tensor.stride() == orders[0]


def _floats_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.float32)


def _for_each_channel(values: Any, channels: int) -> list[float]:
    if type(values) is torch.Tensor and is_plain(values) and values.dtype is torch.float32:
        values = values.tolist()
    is_list = type(values) in (list, tuple) and len(values) in (1, channels)
    if not is_list or not all(type(each) in (int, float) and abs(each) < 1e6 for each in values):
        raise Declined("its mean or deviation is unusual")
    return [*map(float, values)] * (channels // len(values))


def _normalize(tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
    is_planar = _is_planar(tensor, torch.float32)
    means, deviations = (_for_each_channel(each, len(tensor)) for each in (mean, std))
    if inplace is not False or min(map(abs, deviations)) < 1e-30:
        raise Declined
    result, pixels = _floats_like(tensor), tensor.numel() // len(tensor)
    _core.normalise(tensor.data_ptr(), pixels, means, deviations, is_planar, result.data_ptr())
    return result


def _convert_image_dtype(image: Any, dtype: Any = torch.float32) -> Any:
    _is_planar(image, torch.uint8)
    if dtype is not torch.float32:
        raise Declined
    _core.bytes_to_floats(
        image.data_ptr(), image.numel(), (result := _floats_like(image)).data_ptr()
    )
    return result


@functools.cache
def _to_floats() -> _core.ImageRecipe:
    table, found = np.arange(256, dtype="f4") / np.float32(255), library_traits.measured()
    assert found is not None
    return _core.ImageRecipe([], 3, True, table.tobytes() * 3, found, None, 1 << 31)


def _to_tensor(pic: Any) -> Any:
    if not isinstance(pic, Image.Image) or pic.mode != "RGB" or min(pic.size) < 2:
        raise Declined
    calls.load(pic, ("RGB",))
    recipe, result = _to_floats(), torch.empty(3, pic.height, pic.width)
    late.picture_of(pic).render(
        lambda how, what: recipe.render(how, what, result.data_ptr(), result.nbytes)
    )
    return result


def _tensors(rgb: Image.Image) -> list[torch.Tensor]:
    interleaved = torch.from_numpy(np.array(rgb)).permute(2, 0, 1)
    return [interleaved, interleaved.contiguous()]


def _normalisations(rgb: Image.Image) -> list[tuple[Any, ...]]:
    return [(each / 255, (0.4, 0.5, 0.6), [0.3]) for each in _tensors(rgb)]


@functools.cache
def rows() -> list[Call]:
    public = sys.modules.get("torchvision.transforms.functional")
    inner = sys.modules.get(torchvision_internals.FOR_TENSORS)
    found = [
        Call(public, "to_tensor", _to_tensor, lambda rgb: [(rgb,)]),
        Call(inner, "convert_image_dtype", _convert_image_dtype, lambda rgb: zip(_tensors(rgb))),
        Call(inner, "normalize", _normalize, _normalisations),
    ]
    return [call for call in found if hasattr(call.owner, call.name)]
