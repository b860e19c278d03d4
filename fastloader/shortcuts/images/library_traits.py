"""Finds out, by trying them, what differs between versions and builds of Pillow and torch.

It draws from no global generator. Each finding holds for the life of the process.
"""

import functools
import io
import itertools
import os
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastloader import _core, system
from fastloader._core import Bitmap, Filter, ImageSize, Packing, PassOrder, Rounding

# Widths and heights, from and to. They lie on both sides of each PassOrder's rule.
_RESIZES = [
    ((31, 23), (12, 17)),
    ((20, 37), (15, 11)),
    ((20, 21), (15, 11)),
    ((20, 22), (15, 11)),
    ((9, 14), (23, 13)),
    ((9, 14), (23, 19)),
    ((3, 301), (5, 299)),
    ((3, 300), (2, 298)),
    ((3, 301), (2, 299)),
]
_NO_LIMIT = 1 << 40


def noise(width: int, height: int) -> Image.Image:
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def _exp(power: float) -> float:
    return torch.tensor([power], dtype=torch.float32, device="cpu").exp().item()


def _render(steps: list[Any], source: Image.Image | bytes, order: PassOrder, libjpeg: Any) -> Any:
    traits = _core.LibraryTraits(order, False, False, _exp)
    recipe = _core.ImageRecipe(steps, 4, False, b"", traits, libjpeg, _NO_LIMIT)
    header = recipe.read_header(source) if isinstance(source, bytes) else None
    size = header.size if header else ImageSize(*source.size)  # type: ignore[union-attr]
    drawn = recipe.draw(size, None, None)
    output = np.empty((*drawn.size[::-1], 4), np.uint8)
    into = output.ctypes.data, output.nbytes
    if isinstance(source, bytes) and header:
        recipe.render_file(drawn, source, header, *into)
    else:
        recipe.render_pixels(drawn, np.asarray(source), Bitmap(size, Packing.RGB), *into)
    return output[..., :3]


def _resizes_as(library_resize: Any, rounding: Rounding, order: PassOrder) -> bool:
    for (before, after), how in itertools.product(_RESIZES, Filter):
        image, resize = noise(*before), _core.Resize(ImageSize(*after), 0, 0, how, rounding)
        wanted = library_resize(image, after, how.name)
        if not np.array_equal(_render([resize], image, order, None), wanted):
            return False
    return True


def _pillows_resize(image: Image.Image, size: tuple[int, int], how: str) -> Any:
    return image.resize(size, Image.Resampling[how])


def _uniform_traits() -> tuple[bool, bool]:
    def draws(low: float, high: float) -> np.ndarray:
        generator = torch.Generator().manual_seed(0)
        each = (torch.empty(1).uniform_(low, high, generator=generator) for _ in range(32))
        return np.array([value.item() for value in each], np.float32)

    low = np.float32(0.08)
    is_fused = not np.array_equal(draws(0.08, 1), draws(0, 1) * (np.float32(1) - low) + low)
    return is_fused, bool((draws(1, 1 + 2**-23) == 1).all())


@functools.cache
def measured() -> _core.LibraryTraits | None:
    """Measures the libraries' traits, or gives None if Pillow resizes in an unknown way."""
    orders = (order for order in PassOrder if _resizes_as(_pillows_resize, Rounding.PILLOW, order))
    order = next(orders, None)
    return None if order is None else _core.LibraryTraits(order, *_uniform_traits(), _exp)


@functools.cache
def resizes_tensors_as_torch() -> bool:
    """It is False on processors where torchvision goes by way of floats."""
    v2 = sys.modules["torchvision.transforms.v2"]

    def resize(image: Image.Image, size: tuple[int, int], how: str) -> Any:
        tensor = v2.functional.pil_to_tensor(image)
        resized = v2.functional.resize(tensor, size[::-1], v2.InterpolationMode[how], None, True)
        return resized.permute(1, 2, 0)

    return _resizes_as(resize, Rounding.TORCH, PassOrder.NEVER)


@functools.cache
def libjpeg() -> _core.Libjpeg | None:
    """Finds Pillow's own libjpeg, or else the wheel's, if that gives Pillow's pixels."""
    places = getattr(Image.core, "__file__", ""), *system.JPEG_LIBRARIES
    found = next(filter(None, (_core.Libjpeg.find(os.fsencode(place)) for place in places)), None)
    cases: list[tuple[str, dict[str, Any]]] = [("RGB", {"subsampling": n}) for n in (0, 1, 2)]
    for mode, options in [*cases, ("RGB", {"progressive": True}), ("L", {})] if found else []:
        noise(106, 70).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        wanted = np.asarray(Image.open(file).convert("RGB"))[17:53, 33:73]
        crop = _core.CenterCrop(ImageSize(40, 36))
        if not np.array_equal(_render([crop], file.getvalue(), PassOrder.NEVER, found), wanted):
            return None
    return found
