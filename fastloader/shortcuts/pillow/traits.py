"""Finds out, by trying them, what differs between versions and builds of Pillow.

It draws from no global generator. Each finding holds for the life of the process.
"""

import functools
import io
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from fastloader import _core, system
from fastloader._core import Filter, Moves, PassOrder
from fastloader.compat import pillow_internals
from fastloader.compat.checks import PatchWatch, librarys_own

Size = tuple[int, int]

# Widths and heights, from and to. They lie on both sides of each PassOrder's rule.
RESIZES = [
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
COMMON_FILTERS = Filter.BILINEAR, Filter.BICUBIC


@functools.cache
def _noise(width: int, height: int) -> bytes:
    return np.random.default_rng(0).bytes(width * height * 3)


def noise(width: int, height: int) -> Image.Image:
    return Image.frombytes("RGB", (width, height), _noise(width, height))


def most_pixels() -> int:
    limit = Image.MAX_IMAGE_PIXELS
    return 1 << 31 if limit is None else int(min(limit, 1 << 31))


def patched_probe(watch: PatchWatch) -> str | None:
    """Names a patch of the user's that would make the findings below wrong."""
    return watch.patched(Image.Image, "resize", "crop", "convert", "tobytes")


def _own(name: str) -> Callable[..., Any]:
    """Gives a method of images as Pillow wrote it, since ours lean on what is found here."""
    return librarys_own(getattr(Image.Image, name))


@functools.cache
def _is_layout_known() -> bool:
    return _core.find_pillows_layout(noise(7, 5).im, _core.ImageSize(7, 5))


def _gives(moves: Moves, source: Any, wanted: Image.Image) -> bool:
    _core.render_image(moves, source, core := pillow_internals.new_core("RGB", moves.size))
    return _own("tobytes")(pillow_internals.derived(wanted, core)) == _own("tobytes")(wanted)


def _resizes_in(order: PassOrder) -> bool:
    for (before, after), how in itertools.product(RESIZES, COMMON_FILTERS):
        image, moves = noise(*before), Moves(*before).resized(*after, how, order, (0, 0, *before))
        if not _gives(moves, image.im, _own("resize")(image, after, Image.Resampling[how.name])):
            return False
    return True


@functools.cache
def pass_order() -> PassOrder | None:
    """Is None if Pillow holds its pixels, or resizes them, in an unknown way."""
    return next(filter(_resizes_in, PassOrder), None) if _is_layout_known() else None


@functools.cache
def fuses_floats() -> bool:
    """Tells whether Pillow's compiler has joined multiplications with sums, as it may on Arm.

    They then round once, where our kernels round twice.
    """
    dark = Image.frombytes("L", (256, 1), bytes(range(256)))
    light = Image.frombytes("L", (256, 1), bytes(range(255, -1, -1)))
    start, end = np.arange(256, dtype="f4"), np.arange(255, -1, -1, dtype="f4")
    # Each makes many products that are nearly whole numbers.
    for share in np.array([0.2, 0.6, 1 / 3, 2 / 3, 6 / 7], "f4"):
        blended = librarys_own(Image.blend)(dark, light, float(share))
        if _own("tobytes")(blended) != (start + share * (end - start)).astype("u1").tobytes():
            return True
    return False


@functools.cache
def libjpeg() -> _core.Libjpeg | None:
    """Finds Pillow's own libjpeg, or else the wheel's, if that gives Pillow's pixels."""
    places = getattr(Image.core, "__file__", ""), *system.JPEG_LIBRARIES
    found = next(filter(None, (_core.Libjpeg.find(os.fsencode(place)) for place in places)), None)
    if found is None or not _is_layout_known():
        return None
    size, box = (106, 70), (33, 17, 73, 53)
    cases: list[tuple[str, dict[str, Any]]] = [("RGB", {"subsampling": n}) for n in (0, 1, 2)]
    for mode, options in [*cases, ("RGB", {"progressive": True}), ("L", {})]:
        _own("convert")(noise(*size), mode).save(saved := io.BytesIO(), "JPEG", **options)
        whole = Image.frombytes(mode, size, saved.getvalue(), "jpeg", mode, "")
        file = _core.JpegFile(saved.getvalue(), found, 1 << 31)
        wanted = _own("crop")(_own("convert")(whole, "RGB"), box)
        if not _gives(Moves(*size).cropped(*box), file, wanted):
            return None
    return found
