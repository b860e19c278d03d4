"""Compares what we give, and what we draw, with the libraries."""

import functools
import inspect
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageOps, JpegImagePlugin

from fastloader._core import ImageLibrary
from fastloader.compat import torch_internals, torchvision_internals
from fastloader.compat.checks import PatchWatch
from fastloader.compat.first_calls import Listening
from fastloader.randomness.generators import Generators
from fastloader.shortcuts.images import library_traits
from fastloader.shortcuts.images.drawing import Drawer
from fastloader.shortcuts.images.fused import Fused
from fastloader.shortcuts.images.steps import MODULES, Catalogue
from fastloader.shortcuts.pillow import traits
from fastloader.shortcuts.pillow.pictures import Picture
from fastloader.shortcuts.pillow.replacements import as_written, content

CHECKED_SAMPLES = 2
_IN_BOTH = "resize", "resized_crop", "crop", "center_crop", "pad", "pil_to_tensor", "normalize"
# By module, the functions whose work a recipe does.
_FUNCTIONS = {
    "torchvision.transforms.functional": (
        *_IN_BOTH,
        "hflip",
        "vflip",
        "to_tensor",
        "convert_image_dtype",
    ),
    "torchvision.transforms.v2.functional": (
        *_IN_BOTH,
        "horizontal_flip",
        "vertical_flip",
        "to_image",
        "to_dtype",
    ),
    torchvision_internals.FOR_IMAGES: ("resize", "crop", "pad", "hflip", "vflip"),
    torchvision_internals.FOR_TENSORS: ("normalize", "convert_image_dtype", "hflip", "vflip"),
    ImageOps.__name__: ("expand",),
}
_DRAWING = {torch: ("rand", "randint"), random: ("uniform", "randint", "choice")}


def patch_obstacle(watch: PatchWatch) -> str | None:
    found = [watch.patched(Image.Image, "resize", "crop", "convert", "transpose")]
    loaded = ((sys.modules.get(module), names) for module, names in _FUNCTIONS.items())
    found += [watch.patched(module, *names) for module, names in loaded if module]
    for module, names in _DRAWING.items():
        watch.add(module, *names)
        for name in names:
            function = getattr(module, name)
            is_method = type(getattr(function, "__self__", None)) is random.Random
            if not (is_method or inspect.isbuiltin(function)):
                found.append(f"{module.__name__}.{name} has been replaced")
    return next(filter(None, found), None)


def decoding_obstacle(watch: PatchWatch) -> str | None:
    """Says why Pillow must decode every file, if it must."""
    opener = Image.OPEN.get("JPEG", [Image.open])[0]
    if not opener.__module__.startswith("PIL."):
        return "another JPEG plugin has been registered"
    jpeg = JpegImagePlugin.JpegImageFile
    return watch.patched(Image, "open") or watch.patched(jpeg, "__init__", "_open", "load")


def mode_obstacle() -> str | None:
    if torch.get_default_dtype() is not torch.float32:
        return "torch's default dtype is not float32"
    if torch_internals.active_modes() != (0, 0):
        return "a torch mode, such as a default device, is in force"
    return None


def apply_all(transforms: list[Any], value: Any) -> Any:
    for transform in transforms:
        value = transform(value)
    return value


def agree(
    ours: Callable[[Drawer], Any], theirs: Callable[[], Any], start: Generators
) -> tuple[Any, bool]:
    """Gives the library's result, and whether ours is equal. Both draw from copies of `start`."""
    our_generators = start.copy()
    their_generators = our_generators.copy()
    with as_written, Listening(False):  # It is none of the dataset's doing.
        our_outcome = content(ours(Drawer(our_generators))), our_generators.states()
        with their_generators.as_globals():
            result = theirs()
        return result, our_outcome == (content(result), their_generators.states())


def _agrees_on_fixed_cases(library: ImageLibrary) -> bool:
    if library_traits.measured() is None:
        return False
    module = sys.modules[MODULES[library]]
    if library is ImageLibrary.TIMM:
        recipe = [module.RandomResizedCropAndInterpolation(11, interpolation="random")]
    else:
        recipe = [module.RandomResizedCrop(11), module.RandomHorizontalFlip()]
        recipe += [module.RandomCrop((9, 15), (2, 1)), module.RandomVerticalFlip()]
        recipe += [module.Resize(14), module.CenterCrop((16, 10)), module.PILToTensor()]
    fused = Fused(Catalogue().known_start(recipe), "RGB")  # Fewer, if the user has patched one.
    image = traits.noise(45, 19)
    ours = functools.partial(fused.apply, Picture.of(image.im), lambda: image)
    theirs = functools.partial(apply_all, fused.as_written, image)
    # The generators' words run out along the way.
    starts = (Generators.seeded(seed, 616 + seed, 616 + seed) for seed in range(8))
    return all(agree(ours, theirs, start)[1] for start in starts)


FIXED_CASES = {each: functools.partial(_agrees_on_fixed_cases, each) for each in ImageLibrary}
