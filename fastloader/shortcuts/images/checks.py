"""Compares what we give, and what we draw, with the libraries."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from PIL import Image

from fastloader._core import ImageLibrary
from fastloader.compat import torch_internals
from fastloader.generator_states import seed_globals, skip_words, sparing_globals
from fastloader.shortcuts.base import patched_method
from fastloader.shortcuts.images import habits
from fastloader.shortcuts.images.fused import Fused
from fastloader.shortcuts.images.steps import MODULES, Catalogue

CHECKED_SAMPLES = 2
_FUNCTIONALS = ("resize", "resized_crop", "crop", "center_crop", "pad", "hflip", "vflip")


def patch_obstacle() -> str | None:
    functional = torchvision.transforms.functional
    return patched_method(Image.Image, "resize", "crop", "convert", "transpose") or patched_method(
        functional, *_FUNCTIONALS, "to_tensor", "pil_to_tensor", "normalize"
    )


def decoding_obstacle() -> str | None:
    """Why Pillow must decode every file."""
    opener = Image.OPEN.get("JPEG", [Image.open])[0]
    if not opener.__module__.startswith("PIL."):
        return "another JPEG plugin has been registered"
    return patched_method(Image, "open")


def mode_obstacle() -> str | None:
    if torch.get_default_dtype() is not torch.float32:
        return "torch's default dtype is not float32"
    if torch_internals.active_modes() != (0, 0):
        return "a torch mode, such as a default device, is in force"
    return None


def generator_states() -> object:
    return torch.default_generator.get_state().numpy().tobytes(), random.getstate()


def content(result: Any) -> object:
    if isinstance(result, torch.Tensor):
        stored = result.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(result), result.dtype, result.shape, stored
    return (result.mode, result.size, result.tobytes()) if isinstance(result, Image.Image) else None


def apply_all(transforms: list[Any], value: Any) -> Any:
    for transform in transforms:
        value = transform(value)
    return value


def both_ways(ours: Callable[[], Any], theirs: Callable[[], Any]) -> tuple[Any, bool]:
    """The library's result, which alone moves the generators, and whether ours is the same."""
    with sparing_globals():
        our_outcome = content(ours()), generator_states()
    result = theirs()
    return result, our_outcome == (content(result), generator_states())


def _agrees_on_fixed_cases(library: ImageLibrary) -> bool:
    if habits.habits() is None:
        return False
    module = sys.modules[MODULES[library]]
    if library is ImageLibrary.TIMM:
        recipe = [module.RandomResizedCropAndInterpolation(11, interpolation="random")]
    else:
        recipe = [module.RandomResizedCrop(11), module.RandomHorizontalFlip()]
        recipe += [module.RandomCrop((9, 15), (2, 1)), module.RandomVerticalFlip()]
        recipe += [module.Resize(14), module.CenterCrop((16, 10)), module.PILToTensor()]
    fused = Fused(Catalogue().known_start(recipe), "RGB")  # Fewer, if the user has patched one.
    image = habits.noise(45, 19)
    ours = functools.partial(fused.on_image, image)
    theirs = functools.partial(apply_all, recipe[: fused.count], image)
    with sparing_globals():
        seed_globals(0)
        skip_words(600, 600)  # So that the generators' words run out along the way.
        return all(both_ways(ours, theirs)[1] for _ in range(8))


FIXED_CASES = {each: functools.partial(_agrees_on_fixed_cases, each) for each in ImageLibrary}
