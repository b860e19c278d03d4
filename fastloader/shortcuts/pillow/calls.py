"""Has our way to make each of Pillow's calls, and a row for each."""

import itertools
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from PIL import Image, ImageFilter

from fastloader import _core
from fastloader._core import Filter
from fastloader.compat import pillow_internals
from fastloader.compat.checks import patched_method
from fastloader.compat.pillow_internals import CORE, derived, new_core, new_core_like
from fastloader.contract.declined import Declined
from fastloader.shortcuts.pillow import late, traits
from fastloader.shortcuts.pillow.pictures import Picture
from fastloader.shortcuts.pillow.replacements import Call, area

_NEAREST, _BILINEAR, _BICUBIC = (Image.Resampling[n] for n in ("NEAREST", "BILINEAR", "BICUBIC"))
FILTERS = {
    Image.Resampling[how.name]: how for how in Filter if how.name in Image.Resampling.__members__
}
_TAPS = {_NEAREST: 1, _BILINEAR: 2, _BICUBIC: 4}
_FLIPS = {Image.Transpose.FLIP_LEFT_RIGHT: False, Image.Transpose.FLIP_TOP_BOTTOM: True}
_CONVERSIONS = {
    ("RGB", "L"): _core.rgb_to_grey,
    ("L", "RGB"): _core.grey_to_rgb,
    ("RGB", "HSV"): _core.rgb_to_hsv,
    ("HSV", "RGB"): _core.hsv_to_rgb,
}
# Pillow interpolates RGBA by way of RGBa, in a call that comes here again.
_INTERPOLATED = "L", "RGB", "RGBa"
_MASKS = *_INTERPOLATED, "RGBA", "1", "P", "I", "F"
_NUMBERS = int, float, np.integer, np.floating
_LONGEST = 1 << 24  # Pillow passes lengths as floats.


def _numbers(values: Any, count: int, kinds: Any = _NUMBERS) -> tuple[Any, ...]:
    """Gives Python's own numbers, since NumPy's narrow ones would overflow in our arithmetic."""
    if isinstance(values, tuple | list) and len(values) == count:
        plain = [it.item() if isinstance(it, np.generic) else it for it in values]
        if all(isinstance(it, kinds) for it in values) and all(abs(it) < 1e30 for it in plain):
            return tuple(plain)
    raise Declined("an argument is unusual")


def _size(values: Any) -> tuple[int, int]:
    width, height = map(int, _numbers(values, 2, (int, np.integer)))
    if not (0 < width < _LONGEST and 0 < height < _LONGEST) or width * height >= 1 << 29:
        raise Declined("a size is unusual")
    return width, height


def _look_up(table: Any, key: Any) -> Any:
    if not isinstance(key, int) or key not in table:
        raise Declined("an argument is unusual")
    return table[key]


def load(image: Any, modes: Iterable[str]) -> None:
    if not isinstance(image, Image.Image) or not type(image).__module__.startswith("PIL."):
        raise Declined("an image's class is not Pillow's")
    if (mode := image.mode) not in modes:
        raise Declined("" if mode == "RGBA" else f"an image's mode is {mode}")
    size = image.size
    if 0 in size:
        raise Declined
    if not late.is_late(image):
        image.load()
    if (image.mode, image.size) != (mode, size):
        raise Declined("an image changes its mode or size when it is decoded")


def _core_of(image: Any, modes: Iterable[str]) -> Any:
    load(image, modes)
    return image.im


def _waiting(image: Any) -> Picture:
    """Gives the picture of a late image. On any other, a plain copy is as quick in Pillow."""
    if type(image) is pillow_internals.JpegImageFile and image.tile:
        image.load()
    if (picture := late.waiting_picture(image)) is None:
        raise Declined
    return picture


def _require_plain_floats() -> None:
    if traits.fuses_floats():
        raise Declined("this build of Pillow rounds its floats in another way")


def _copy(image: Any) -> Any:
    return late.derived(image, _waiting(image))


def _crop(image: Any, box: Any = None) -> Any:
    if type(box) not in (tuple, list) or len(box) != 4:
        raise Declined
    left, top, right, bottom = box = _numbers(box, 4)
    if not (0 <= left < right <= image.width and 0 <= top < bottom <= image.height):
        raise Declined
    picture = _waiting(image)
    if (right - left) * (bottom - top) > traits.most_pixels():
        raise Declined  # Pillow warns of it.
    return late.derived(image, picture.moved(picture.moves.cropped(*map(int, map(round, box)))))


def _transpose(image: Any, method: Any) -> Any:
    if not isinstance(method, int) or method not in _FLIPS:
        raise Declined
    picture = _waiting(image)
    return late.derived(image, picture.moved(picture.moves.flipped(_FLIPS[method])))  # type: ignore[index]


def _resize(
    image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Any:
    if not isinstance(image, Image.Image):
        raise Declined
    if reducing_gap is not None:
        raise Declined("it is given a reducing_gap")
    size, resample = _size(size), _BICUBIC if resample is None else resample
    how = _look_up({**FILTERS, _NEAREST: None}, resample)
    left, top, right, bottom = box = (0, 0, *image.size) if box is None else _numbers(box, 4)
    if not (0 <= left < right <= image.width and 0 <= top < bottom <= image.height):
        raise Declined("its box is not within the image")
    # Pillow subtracts in float32, and only crops if that gives the size.
    spans = np.subtract(box[2:], box[:2], dtype="f4").tolist() if left or top else box[2:]
    if np.float32(spans[0]) == size[0] and np.float32(spans[1]) == size[1]:
        raise Declined
    if how is None or image.mode in ("1", "P"):
        if image.height > 100 * image.width:  # Some versions take two steps, which round apart.
            raise Declined("an image is very tall")
        across, down, left, top = np.array([*spans, left, top], "f4").tolist()
        return _transformed(image, size, (across / size[0], 0, left, 0, down / size[1], top), 1, 0)
    load(image, _INTERPOLATED)
    picture = late.picture_of(image)
    order = cast(_core.PassOrder, traits.pass_order())
    moves = picture.moves.resized(size[0], size[1], how, order, [*map(float, box)])
    return late.derived(image, picture.moved(moves))


def _transformed(image: Any, size: tuple[int, int], matrix: Any, taps: int, fill: int) -> Any:
    core = _core_of(image, _MASKS if taps == 1 else _INTERPOLATED)
    _core.transform_affine(core, matrix, taps, fill, result := new_core_like(core, size))
    return derived(image, result)


def _transform(
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = _NEAREST,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Any:
    if not isinstance(method, int) or method != Image.Transform.AFFINE:
        raise Declined("it is not affine")
    # Pillow copies `info` before it decodes a file or a frame, which may add to that.
    kind = getattr(image, "format", None)
    is_decoded = kind in ("PNG", "TIFF") and not getattr(image, "tile", None)
    if not (is_decoded or kind in (None, "JPEG", "MPO")):
        raise Declined(f"it is given a {kind} file that may still have to be decoded")
    matrix, taps = [*map(float, _numbers(data, 6))], _look_up(_TAPS, resample)
    if image.mode not in _MASKS:
        raise Declined(f"an image's mode is {image.mode}")
    if image.mode == "P" and not (image.palette and isinstance(fillcolor, int | None)):
        raise Declined("its palette or its fill is unusual")
    _require_plain_floats()
    size, taps = _size(size), 1 if image.mode in ("1", "P") else taps
    pixel = (
        0 if fillcolor is None else _core.first_pixel(Image.new(image.mode, (1, 1), fillcolor).im)
    )
    return _transformed(image, size, matrix, taps, pixel)


def _convert(image: Any, mode: Any = None) -> Any:
    if type(mode) is not str or "transparency" in image.info:
        raise Declined
    if mode == image.mode:
        return _copy(image)
    if (kernel := _CONVERSIONS.get((image.mode, mode))) is None:
        raise Declined
    if "HSV" in (image.mode, mode):
        _require_plain_floats()
    load(image, ("L", "RGB", "HSV"))
    if "transparency" in image.info:  # A PNG may name it after its pixels.
        raise Declined
    # libjpeg gives a grey file's pixels as RGB.
    if image.mode == "L" and (picture := late.waiting_picture(image)) and not picture.moves:
        return late.derived(image, picture._replace(mode=mode))
    kernel(image.im, result := new_core(mode, image.size))
    return derived(image, result)


def _blend(im1: Any, im2: Any, alpha: Any) -> Any:
    (share,) = _numbers([alpha], 1)
    _require_plain_floats()
    first, second = _core_of(im1, ("L", "RGB")), _core_of(im2, (im1.mode,))
    if first.size != second.size or share in (0, 1) or not abs(share) < 1e6:
        raise Declined
    _core.blend(first, second, float(share), result := new_core(im1.mode, im1.size))
    return derived(im1, result)


def _filter(image: Any, filter: Any) -> Any:
    kind = filter if isinstance(filter, type) else type(filter)
    is_stock = kind.__module__ == ImageFilter.__name__ and not patched_method(kind, "filter")
    if not is_stock or (kind is not filter and "filter" in vars(filter)):
        raise Declined("its filter is not Pillow's")
    _require_plain_floats()
    kernel: Any
    arguments: list[Any]
    if type(filter) is ImageFilter.GaussianBlur:
        radius = filter.radius
        is_pair = type(radius) is tuple and pillow_internals.BLURS_BY_AXIS
        radii = _numbers(radius if is_pair else [radius] * 2, 2, (int, float))
        kernel, arguments = _core.gaussian_blur, [*radii]
    elif issubclass(kind, ImageFilter.BuiltinFilter) and hasattr(filter, "filterargs"):
        shape, divisor, offset, weights = filter.filterargs
        if shape != (3, 3):
            raise Declined("its kernel is not 3 by 3")
        *weights, divisor, offset = _numbers(
            [*_numbers(weights, 9), divisor, offset], 11, (int, float)
        )
        kernel, arguments = _core.convolve, [weights, divisor, offset]
    else:
        raise Declined(f"its filter is {kind.__name__}")
    kernel(_core_of(image, ("L", "RGB")), *arguments, result := new_core(image.mode, image.size))
    return derived(image, result)


def _point(image: Any, lut: Any) -> Any:
    if type(lut) is not list:
        raise Declined("its table is not a list")
    try:
        table = bytes(lut)
    except (TypeError, ValueError):
        if not set(map(type, lut)) <= {int, float} or not all(abs(each) < 1e9 for each in lut):
            raise Declined("its table is unusual") from None
        table = np.rint(lut).clip(0, 255).astype("u1").tobytes()
    _core.look_up(_core_of(image, ("L", "RGB")), table, result := new_core(image.mode, image.size))
    return derived(image, result)


def _histogram(image: Any, mask: Any = None) -> Any:
    if mask is not None:
        raise Declined("it is given a mask")
    return _core.histogram(_core_of(image, ("L", "RGB")))


def _tobytes(image: Any, *encoding: Any) -> Any:
    if encoding or image.mode not in (modes := ("L", "P", "RGB", "RGBA")):
        raise Declined
    return _core.packed(_core_of(image, modes))


def _waiting_pixels(image: Any, box: Any = None, method: Any = None) -> int:
    is_waiting = getattr(image, "tile", None) or CORE not in image.__dict__
    return area(image) if is_waiting else 0


def _converted_pixels(image: Any, mode: Any = None) -> int:
    return _waiting_pixels(image) if mode == image.mode else area(image)


def _resized_pixels(image: Any, size: Any, resample: Any = None, *_: Any, **__: Any) -> int:
    outputs = int(size[0]) * int(size[1])
    return outputs // 4 if resample == _NEAREST else outputs + area(image)


def _transformed_pixels(
    image: Any, size: Any, method: Any, data: Any = None, resample: Any = 0, *_: Any, **__: Any
) -> int:
    return int(size[0]) * int(size[1]) * (1 if resample == _NEAREST else 5)


def _filtered_pixels(image: Any, filter: Any) -> int:
    return area(image) * (2 if image.mode == "L" else 6)


_TURN, _SHEAR = (0.9, 0.4, -2.3, -0.4, 0.9, 5.1), (1, 0.3, -2, 0, 1, 0)
_SIZE, _BOX, _SMALL = (17, 29), (1, 2.5, 22, 19), 64 * 64 + 1
_KERNEL = ImageFilter.Kernel((3, 3), [*range(9)], 31, 2)


def _resizes(rgb: Image.Image) -> list[tuple[Any, ...]]:
    return [(rgb, _SIZE, how, _BOX) for how in (None, _NEAREST, *FILTERS)]


def _transforms(rgb: Image.Image) -> list[tuple[Any, ...]]:
    ways = itertools.product((_TURN, _SHEAR), _TAPS)
    return [(rgb, _SIZE, Image.Transform.AFFINE, *way, 1, (9, 8, 7)) for way in ways]


def _conversions(rgb: Image.Image) -> list[tuple[Any, ...]]:
    return [(rgb.convert(before), after) for before, after in _CONVERSIONS]


def _filters(rgb: Image.Image) -> list[tuple[Any, ...]]:
    return [(rgb, each) for each in (*map(ImageFilter.GaussianBlur, (0.7, 3)), _KERNEL)]


def _in_both_modes(rgb: Image.Image) -> list[tuple[Any, ...]]:
    return [(rgb,), (rgb.convert("L"),)]


CALLS = [
    Call(Image.Image, "copy", _copy, least_pixels=_SMALL, pixels=_waiting_pixels),
    Call(Image.Image, "crop", _crop, least_pixels=_SMALL, pixels=_waiting_pixels),
    Call(Image.Image, "transpose", _transpose, least_pixels=_SMALL, pixels=_waiting_pixels),
    Call(Image.Image, "resize", _resize, _resizes, _SMALL, _resized_pixels),
    Call(Image.Image, "transform", _transform, _transforms, _SMALL, _transformed_pixels),
    Call(Image.Image, "convert", _convert, _conversions, _SMALL, _converted_pixels),
    Call(Image, "blend", _blend, lambda it: [(it, it.rotate(180), n) for n in (0.3, 1.7)], _SMALL),
    Call(Image.Image, "filter", _filter, _filters, _SMALL, _filtered_pixels),
    Call(Image.Image, "point", _point, lambda it: [(it, [n * 7 % 251 for n in range(768)])]),
    Call(Image.Image, "histogram", _histogram, _in_both_modes, _SMALL),
    Call(Image.Image, "tobytes", _tobytes, _in_both_modes, _SMALL),
]
