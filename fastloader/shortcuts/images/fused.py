"""Turns a run of known transforms into one recipe of the extension.

What the run does to values is not worked out but looked up: its steps are run on a ramp of 0 to
255, and the result is the recipe's table. So it is exact for any of their formulas.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastloader import _core
from fastloader._core import ImageLibrary, ImageSize
from fastloader.compat import pillow_internals
from fastloader.randomness.generators import Generators
from fastloader.shortcuts.images import as_written, geometry, library_traits
from fastloader.shortcuts.images.drawing import Drawer
from fastloader.shortcuts.images.steps import Step
from fastloader.shortcuts.pillow import replacements, traits
from fastloader.shortcuts.pillow.pictures import Jpeg, Picture
from fastloader.survey.holdings import types_in

CHANNELS = {"L": 1, "RGB": 3}
_RAMP = np.tile(np.arange(256, dtype=np.uint8), (2, 1))


def is_interleaved(tensor: torch.Tensor) -> bool:
    return len(tensor) > 1 and tensor.stride(0) == 1


def _is_untouched(ramp: torch.Tensor) -> bool:
    return ramp.dtype is torch.uint8 and bool((ramp.numpy() == _RAMP).all())


def _geometry(step: Step, ramp: Any, channels: int) -> Any:
    """Builds a step's move in C++, or gives None if it cannot be done before the table."""
    name, on_tensor = step.kind.name, isinstance(ramp, torch.Tensor)
    is_v2, is_flip = step.kind.library is ImageLibrary.V2, name.endswith("Flip")
    if on_tensor and is_flip and not (is_v2 or type(ramp) is torch.Tensor):
        return None  # The type of its result depends on the draw.
    if on_tensor and not is_flip and not (is_v2 and _is_untouched(ramp)):
        return None
    try:
        return geometry.BUILDERS[name](step, on_tensor, channels)
    except (AttributeError, TypeError, ValueError):
        return None


def _through(step: Step, ramp: Any, channels: int) -> Any:
    """Runs a step on the ramp, or gives None unless it only changes each value by itself."""
    before = (generators := Generators.seeded(0)).states()
    try:
        with replacements.as_written, generators.as_globals():
            result = as_written.copy_of(step)(ramp.clone() if torch.is_tensor(ramp) else ramp)
    except Exception:
        return None
    if generators.states() != before:  # A table would freeze one outcome of its draws.
        return None
    if result is ramp:
        return ramp
    is_tensor = (
        type(result) in (torch.Tensor, *types_in("torchvision.tv_tensors", "Image"))
        and result.itemsize <= 8
    )
    return result if is_tensor and result.shape == (channels, *_RAMP.shape) else None


class Fused:
    """Fuses the longest start of `steps` that can be fused, for images of one mode."""

    def __init__(self, steps: list[Step], mode: str) -> None:
        self.mode, self.channels = mode, CHANNELS[mode]
        ramp: Any = Image.fromarray(_RAMP).convert(mode)
        self._geometry: list[Any] = []
        self._fixed_size: ImageSize | None = None
        self.count = self._sized_by = 0
        for step in steps:
            if step.kind.name not in geometry.BUILDERS:
                if (changed := _through(step, ramp, self.channels)) is None:
                    break
                ramp = changed
            elif (built := _geometry(step, ramp, self.channels)) is not None:
                self._geometry.append(built)
                if size := geometry.fixed_size(step):
                    self._fixed_size, self._sized_by = size, len(self._geometry)
            else:
                break
            self.count += 1
        taken = steps[: self.count]
        self.as_written = [as_written.copy_of(step) for step in taken]
        fixed = itertools.takewhile(lambda step: not step.kind.name.startswith("Random"), taken)
        moving = [step.signature for step in fixed if step.kind.name in geometry.BUILDERS]
        self.fixed_steps = ascii(moving) if moving else None  # A cache's group goes by this.
        self._always_pads = any(map(geometry.always_pads, taken))
        self._uses_python = any(step.kind.library is ImageLibrary.TIMM for step in taken)
        self.dtype = ramp.dtype if isinstance(ramp, torch.Tensor) else None
        self._type = type(ramp)
        if self.dtype is None:
            self._table = _RAMP[0].tobytes() * self.channels
        else:
            self._table = ramp[:, 0].contiguous().view(torch.uint8).numpy().tobytes()
        # A flip alone costs Pillow less than drawing for it costs us.
        only_flips = all(isinstance(each, _core.RandomFlip) for each in self._geometry)
        self.is_worthwhile = self.dtype is not None or not only_flips
        self.checks_passed = {"file": 0, "image": 0}
        self.lay_out(self.dtype is not None and is_interleaved(ramp))

    def output_size(self, stored: ImageSize | None) -> ImageSize | None:
        """Returns None if the size depends on that of the input, and that is not known."""
        if (size := self._fixed_size or stored) is None:
            return None
        # What follows is no crop, so its size depends on no draw.
        rest = self._geometry[self._sized_by :]
        return ImageSize(*self.recipe(True, rest).draw(size, None, None).moves.size)

    def recipe(self, is_planar: bool, steps: list[Any] | None = None) -> _core.ImageRecipe:
        found = library_traits.measured()
        assert found is not None
        finish = self.channels, is_planar, self._table
        steps = self._geometry if steps is None else steps
        return _core.ImageRecipe(steps, *finish, found, traits.libjpeg(), traits.most_pixels())

    def lay_out(self, interleaves: bool) -> None:
        """Sets the order of a result's memory, which shows in a batch stacked without workers."""
        self._layout = interleaves, self.recipe(not interleaves)  # Other threads see both change.

    # These two raise UnusualImage, and have then drawn nothing.

    def would_show(self, image: Image.Image, drawer: Drawer) -> bool:
        """Tells whether the library's result may differ from ours in more than its pixels.

        If no pixel moves it may be the very image, unloaded. And some paddings keep transparency.
        """
        if self.dtype is not None:
            return False
        if "transparency" in image.info:
            return True
        may_keep_size = not (size := self._fixed_size) or (size.width, size.height) == image.size
        return may_keep_size and not self._peek(image.size, drawer.generators).moves

    def apply(self, picture: Picture, metadata: Callable[[], Image.Image], drawer: Drawer) -> Any:
        """If the result is an image, it has the metadata of the one that is given for that."""
        interleaves, recipe = self._layout
        moves = _core.Moves(*picture.size)
        if self._geometry:
            moves = drawer.draw(functools.partial(self._peek, picture.size)).moves
        if type(picture.source) is Jpeg and not picture.moves:
            picture.source.fixed_steps = self.fixed_steps
        picture = picture.moved(picture.moves.then(moves))
        if self.dtype is None:
            like = Image.Image() if moves.pads or self._always_pads else metadata()
            return pillow_internals.derived(like, picture.new_core())
        width, height = moves.size
        strides = (1, 3 * width, 3) if interleaves else (height * width, width, 1)
        result = torch.empty_strided((self.channels, height, width), strides, dtype=self.dtype)
        picture.render(lambda how, what: recipe.render(how, what, result.data_ptr(), result.nbytes))
        return result if self._type is torch.Tensor else result.as_subclass(self._type)

    def _peek(self, size: tuple[int, int], generators: Generators) -> _core.Drawn:
        torch_state = generators.torchs.get_state().numpy() if self._geometry else None
        python_state = generators.pythons.getstate()[1] if self._uses_python else None
        return self._layout[1].draw(ImageSize(*size), torch_state, python_state)
