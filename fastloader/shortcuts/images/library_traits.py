"""Finds out, by trying them, what differs between versions and builds of torch.

It draws from no global generator. Each finding holds for the life of the process.
"""

import functools
import sys

import numpy as np
import torch

from fastloader import _core
from fastloader._core import ImageSize, Rounding
from fastloader.shortcuts.pillow import traits


def _exp(power: float) -> float:
    return torch.tensor([power], dtype=torch.float32, device="cpu").exp().item()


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
    order = traits.pass_order()
    return None if order is None else _core.LibraryTraits(order, *_uniform_traits(), _exp)


@functools.cache
def resizes_tensors_as_torch(how: _core.Filter) -> bool:
    """It is False where torchvision goes by way of floats, as 0.19 does on AVX-512 for bilinear."""
    v2, found = sys.modules["torchvision.transforms.v2"], measured()
    assert found is not None
    for before, after in traits.RESIZES:
        image, resize = (
            traits.noise(*before),
            _core.Resize(ImageSize(*after), 0, 0, how, Rounding.TORCH),
        )
        recipe = _core.ImageRecipe([resize], 3, True, bytes(range(256)) * 3, found, None, 1 << 31)
        ours = torch.empty((3, *after[::-1]), dtype=torch.uint8)
        recipe.render(
            recipe.draw(ImageSize(*before), None, None).moves,
            image.im,
            ours.data_ptr(),
            ours.nbytes,
        )
        tensor, mode = v2.functional.pil_to_tensor(image), v2.InterpolationMode[how.name]
        if not torch.equal(ours, v2.functional.resize(tensor, after[::-1], mode, None, True)):
            return False
    return True
