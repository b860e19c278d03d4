"""Reaches behind Pillow's images, to the compiled object that holds the pixels: the core.

The shortcut for Pillow compares all of this with what the installed version does before it uses it.
"""

from typing import Any

import PIL
from PIL import Image, ImageFile, JpegImagePlugin

from fastloader.compat.checks import PatchWatch

JpegImageFile = JpegImagePlugin.JpegImageFile
# An image keeps its core under this name. Pillow 11 put a property in front of it.
CORE = "_im" if isinstance(getattr(Image.Image, "im", None), property) else "im"
MAKE_DECODER = "_getdecoder"
BLURS_BY_AXIS = tuple(map(int, PIL.__version__.split(".")[:2])) >= (10, 1)
# By owner, the functions that Pillow's operations call, and that ours do not.
_PASSED_OVER: dict[Any, tuple[str, ...]] = {
    Image.Image: ("load", "copy", "_crop", "_Image__transformer"),
    Image: (MAKE_DECODER, "_getencoder", "_decompression_bomb_check"),
    ImageFile.ImageFile: ("load",),
    JpegImageFile: ("load_prepare", "load_read", "load_end"),
}


def patched_helper(watch: PatchWatch) -> str | None:
    found = [watch.patched(owner, *names) for owner, names in _PASSED_OVER.items()]
    return next(filter(None, found), None)


def new_core(mode: str, size: tuple[int, int]) -> Any:
    return Image.core.new(mode, size)


def new_core_like(core: Any, size: tuple[int, int]) -> Any:
    """Gives an empty one of that size, with the same mode and palette."""
    if core.mode != "P":
        return new_core(core.mode, size)
    return core.crop((-size[0], -size[1], 0, 0))


def derived(image: Image.Image, core: Any) -> Image.Image:
    """Gives the result of an operation on `image`, with its metadata and palette."""
    return image._new(core)


def bytes_of(core: Any) -> bytes:
    return derived(Image.Image(), core).tobytes()


def is_as_opened(image: Any) -> bool:
    """Tells whether a JPEG is still to be decoded, and then whole and in its own mode."""
    whole = "jpeg", (0, 0, *image.size), 0, (image.mode, "")
    return image.tile == [whole] and not image.decoderconfig and "jpeg" not in Image.DECODERS


def finish_loading(image: Any) -> None:
    """Leaves an opened image as `load` does, except for its core."""
    image.map, image.tile, image.readonly = None, [], 0
    if image._exclusive_fp:
        image.fp.close()
    image.fp = None
