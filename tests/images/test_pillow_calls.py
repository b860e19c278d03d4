"""Each kernel gives Pillow's bits, on seeded random modes, sizes and arguments."""

import io
import math
import os
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from pillow_kit import encode, patched_pillow, picture, same_as_pillow

from fastloader import _core
from fastloader.shortcuts.pillow import traits

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
MODES = ["RGB"] * 6 + ["L"] * 3 + ["RGBA", "P", "1", "I", "F", "LA", "CMYK", "I;16"]
needs_plain_floats = pytest.mark.skipif(traits.fuses_floats(), reason="Pillow fuses floats here")


@pytest.fixture(params=["widest", "portable"])
def build(request):
    _core.run_kernels_portably(request.param == "portable")
    yield request.param
    _core.run_kernels_portably(False)


def length(dice):
    return dice.choice([dice.randint(1, 6), dice.randint(1, 90), dice.randint(1, 90)])


def random_source(dice):
    """Gives a function that makes the same image anew: in memory, or from a file."""
    image = picture(length(dice), length(dice), dice.randrange(99))
    mode, kind = dice.choice(MODES), dice.randrange(3)
    if kind == 0 and mode in ("RGB", "L"):
        options = {"subsampling": dice.randrange(3), "progressive": dice.random() < 0.1}
        file = encode(image.convert(mode), **options)
        return lambda: Image.open(io.BytesIO(file))
    if mode == "RGBA":
        image.putalpha(image.getchannel(1).rotate(180))
    image = image.convert("I").convert(mode) if mode == "I;16" else image.convert(mode)
    image.info["note"] = "kept"
    return image.copy


def random_box(dice, size, is_whole_pixels=False):
    place = dice.randint if is_whole_pixels or dice.random() < 0.5 else dice.uniform
    (left, right), (top, bottom) = (sorted((place(0, each), place(0, each))) for each in size)
    return left, top, right, bottom


def resize(dice, image):
    size = [dice.choice([length(dice), length(dice), each]) for each in image.size]
    box = random_box(dice, image.size) if dice.random() < 0.3 else None
    if box and dice.random() < 0.2:
        size = int(box[2] - box[0]), int(box[3] - box[1])
    return image.resize(tuple(size), dice.choice([None, *Image.Resampling]), box)


def crop(dice, image):
    left, top, right, bottom = random_box(dice, image.size)
    return image.crop((left - (dice.random() < 0.1), top, right + (dice.random() < 0.1), bottom))


def affine(dice, image):
    angle, amount = dice.uniform(0, 7), dice.choice([dice.uniform(-1, 1), 0.5, 0.25, -0.3])
    shift = dice.choice([dice.uniform(-30, 30), dice.randint(-9, 9), 0.5])
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = dice.choice(
        [
            (1, amount, 0, 0, 1, 0),
            (1, 0, 0, amount, 1, shift),
            (1, 0, shift, 0, 1, 0),
            (1, 0, 0, 0, 1, shift),
            (amount * 3, 0, shift, 0, 0.7, 2),
            (cos, sin, shift, -sin, cos, 9),
            [dice.uniform(-2, 2) * dice.choice([1, 1, 1, 10, 3000]) for _ in range(6)],
        ]
    )
    fill = dice.choice([None, 0, 128, (124, 116, 104) if image.mode == "RGB" else 3, "white"])
    how = dice.choice([Image.NEAREST, Image.BILINEAR, Image.BICUBIC])
    if dice.random() < 0.25:
        return image.rotate(dice.uniform(-180, 180), how, dice.random() < 0.3, fillcolor=fill)
    size = dice.choice([image.size, (length(dice), length(dice))])
    return image.transform(size, Image.AFFINE, matrix, resample=how, fillcolor=fill)


def enhance(dice, image):
    kinds = ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness
    factor = dice.choice([dice.uniform(0, 2), dice.uniform(0, 1), dice.uniform(-9, 9), 0.1, 1, 0])
    return dice.choice([*kinds, ImageEnhance.Sharpness])(image).enhance(factor)


def shift_hue(dice, image):
    hue, *others = image.convert("HSV").split()
    shifted = Image.fromarray(np.array(hue) + np.uint8(dice.randrange(256)))
    return Image.merge("HSV", (shifted, *others)).convert("RGB")


def blur(dice, image):
    radius = dice.choice([dice.uniform(0.1, 2), dice.uniform(0, 18), dice.randint(0, 5), 1e-4])
    return image.filter(ImageFilter.GaussianBlur((radius, 1.5) if dice.random() < 0.1 else radius))


def convolve(dice, image):
    weights = [dice.uniform(-1, 2) for _ in range(9)]
    own = ImageFilter.Kernel((3, 3), weights, dice.choice([None, 3]), dice.choice([0, 7.3]))
    return image.filter(dice.choice([own, ImageFilter.SHARPEN, ImageFilter.EMBOSS()]))


def point(dice, image):
    ways = [
        ImageOps.equalize,
        ImageOps.autocontrast,
        ImageOps.invert,
        lambda it: ImageOps.posterize(it, dice.randint(1, 8)),
        lambda it: ImageOps.solarize(it, dice.randrange(257)),
        lambda it: it.point([dice.randrange(256) for _ in range(256 * len(it.getbands()))]),
    ]
    return dice.choice(ways)(image)


def flip(dice, image):
    return image.transpose(dice.choice([0, 0, 1, 1, 2, 3]))


def convert(dice, image):
    return image.convert(dice.choice(["RGB", "RGB", "L", "L", "HSV", "RGBA"]))


def read(dice, image):
    return image.tobytes(), image.histogram(), np.asarray(image).tobytes(), image


WITH_FLOATS = [affine, enhance, shift_hue, blur, convolve]
STEPS = [resize, crop, point, flip, convert, read, *WITH_FLOATS]


@pytest.mark.parametrize("step", [each for each in STEPS if each not in (crop, flip)])
def test_each_call(step, build):
    dice, wholly_ours, cases = random.Random(f"{step.__name__} {build}"), 0, 250 * ROUNDS
    for case in range(cases):
        make = random_source(dice)
        is_used, obstacles = same_as_pillow(lambda: step(random.Random(case), make()), case)  # noqa: B023
        wholly_ours += is_used and not obstacles
    assert wholly_ours > cases / 4 or (step in WITH_FLOATS and traits.fuses_floats())


def test_programs_that_make_images_from_one_another_and_change_them():
    """Whatever is done to an image later must not reach those that were made from it before."""

    def program(seed):
        dice = random.Random(seed)
        file = encode(
            picture(length(dice) + 9, length(dice) + 9, seed).convert(dice.choice(MODES[:9]))
        )
        images = [Image.open(io.BytesIO(file))]
        for _ in range(dice.randint(1, 9)):
            image, kind = dice.choice([images[-1], images[-1], dice.choice(images)]), dice.random()
            try:
                if kind < 0.75:
                    images.append(
                        dice.choice([resize, resize, crop, crop, flip, convert])(dice, image)
                    )
                elif kind < 0.8:
                    images.append(image.copy())
                elif kind < 0.85:
                    image.paste("red", (0, 0, 5, 5))
                elif kind < 0.9:
                    image.load()[0, 0] = 7
                elif kind < 0.95:
                    image.thumbnail((8, 8))
                else:
                    image.close()
                    images[images.index(image)] = Image.new("L", (3, 3))
            except (ValueError, ZeroDivisionError, IndexError):
                pass
        return dice.sample(images, len(images))

    used = sum(same_as_pillow(lambda: program(seed), seed)[0] for seed in range(500 * ROUNDS))  # noqa: B023
    assert used > 400 * ROUNDS


@needs_plain_floats
@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("RGB", "HSV"), ("HSV", "RGB"), ("RGB", "L")])
def test_every_colour(before, after, build):
    colours = np.arange(1 << 24, dtype="<u4").view("u1").reshape(-1, 4)[:, :3].tobytes()
    image = Image.frombytes(before, (4096, 4096), colours)  # Its rows lie in several blocks.
    assert same_as_pillow(lambda: image.convert(after)) == (True, [])


@needs_plain_floats
def test_every_pair_of_values_is_blended(build):
    ramp = Image.linear_gradient("L")
    other, dice = ramp.transpose(Image.TRANSPOSE), random.Random(0)
    for share in [0.1, 0.2, 1 / 3, 1.9, *(dice.uniform(-1, 3) for _ in range(40 * ROUNDS))]:
        assert same_as_pillow(lambda: Image.blend(ramp, other, share)) == (True, [])  # noqa: B023


def test_an_image_whose_rows_lie_in_several_blocks():
    image = picture(70, 50).resize((2300, 2000), Image.NEAREST)
    for how in (Image.LANCZOS, Image.NEAREST):
        assert same_as_pillow(lambda: image.resize((2200, 2100), how)) == (True, [])  # noqa: B023


def test_shapes_on_both_sides_of_pillows_order_of_passes():
    for before, after in traits.RESIZES:
        for box in (None, (0.5, 1, before[0], before[1] - 2)):
            image = picture(*before)
            assert same_as_pillow(lambda: image.resize(after, Image.LANCZOS, box)) == (True, [])  # noqa: B023


ODD_CALLS = [
    lambda it: it.resize((0, 5)),
    lambda it: it.resize((5.0, 5)),
    lambda it: it.resize([np.int64(5), 7], resample=np.int64(2)),
    lambda it: it.resize(np.array([5, 7])),
    lambda it: it.resize((5, 7), 99),
    lambda it: it.resize((5, 7), box=(0, 0, 99, 9)),
    lambda it: it.resize((5, 7), box=(3, 3, 3.2, 3.1)),
    lambda it: it.resize((5, 7), box=(math.nan, 0, 9, 9)),
    lambda it: it.resize((5, 7), reducing_gap=2.0),
    lambda it: it.resize(size=(5, 7), unknown=1),
    lambda it: it.resize(),
    lambda it: it.crop(),
    lambda it: it.crop((9, 0, 3, 5)),
    lambda it: it.crop((3.2, 0, 3.4, 5)),
    lambda it: it.crop((0.5, 1.5, 8.5, np.float32(9.5))),
    lambda it: it.crop((0, 0, "9", 9)),
    lambda it: it.crop(box=np.array([1, 2, 8, 9])),
    lambda it: it.transpose(77),
    lambda it: it.convert("no mode"),
    lambda it: it.convert("L", (1, 0, 0, 0)),
    lambda it: it.convert(mode="L"),
    lambda it: it.transform((9, 9), Image.AFFINE, (1, 0, math.inf, 0, 1, 0), Image.BILINEAR),
    lambda it: it.transform((9, 9), Image.AFFINE, (1, 0, 10**400, 0, 1, 0)),
    lambda it: it.transform((9, 9), Image.AFFINE, (1, 0, 0)),
    lambda it: it.transform((9, 9), Image.AFFINE, (1, 0, 0, 0, 1, 0), Image.LANCZOS),
    lambda it: it.transform((9, 9), Image.AFFINE, (1, 0, 3, 0, 1, 0), fillcolor="no colour"),
    lambda it: it.transform((9, 9), Image.AFFINE, (1, 0, 3, 0, 1, 0), fillcolor=(1, 2)),
    lambda it: it.transform((9, 9), Image.EXTENT, (0, 0, 5, 5)),
    lambda it: it.filter(ImageFilter.GaussianBlur),
    lambda it: it.filter(ImageFilter.GaussianBlur(-1.5)),
    lambda it: it.filter(ImageFilter.GaussianBlur("2")),
    lambda it: it.filter(ImageFilter.Kernel((3, 3), [1] * 9, 0)),
    lambda it: it.filter(ImageFilter.Kernel((3, 3), [10**400] * 9, 1)),
    lambda it: it.filter(ImageFilter.Kernel),
    lambda it: it.filter(ImageFilter.MedianFilter(3)),
    lambda it: it.filter(3),
    lambda it: it.point([300] * 768),
    lambda it: it.point([0.5, 1.5, -3, 254.6] * 192),
    lambda it: it.point([math.nan] * 768),
    lambda it: it.point([]),
    lambda it: it.point([1] * 256),
    lambda it: it.point(lambda value: value // 2),
    lambda it: it.histogram(it.convert("1")),
    lambda it: it.tobytes("raw", "BGR"),
    lambda it: Image.blend(it, it.convert("L"), 0.5),
    lambda it: Image.blend(it, it.resize((3, 3)), 0.5),
    lambda it: Image.blend(it, it, 0.3),
    lambda it: Image.blend(it, None, 0.5),
    lambda it: Image.blend(im1=it, im2=it.rotate(9), alpha=np.float32(0.3)),
    lambda it: Image.Image.resize(None, (3, 3)),
    lambda it: it.crop((0, 0, 0, 0)).resize((4, 4)),
    lambda it: it.crop((0, 0, 0, 0)).tobytes(),
    lambda it: (it.close(), it.resize((4, 4))),
    lambda it: (it.load(), it.close(), it.crop((0, 0, 4, 4))),
    lambda it: (it.verify(), it.convert("RGB")),
    lambda it: (it.draft("L", (8, 8)), it.resize((5, 5))),
    lambda it: ImageOps.fit(it, (11, 7), Image.LANCZOS),
]


@pytest.mark.parametrize("number", range(len(ODD_CALLS)))
def test_odd_arguments_give_pillows_result_or_error(number):
    file = encode(picture(40, 30))
    for make in (lambda: Image.open(io.BytesIO(file)), lambda: picture(40, 30)):
        same_as_pillow(lambda: ODD_CALLS[number](make()))  # noqa: B023


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [np.uint8, np.int16, np.float16])
def test_narrow_numbers_do_not_overflow(kind):
    file, box = encode(picture(250, 250)), tuple(map(kind, (1, 2, 240, 230)))
    assert same_as_pillow(lambda: Image.open(io.BytesIO(file)).crop(box)) == (True, [])


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_metadata_that_appears_when_a_file_is_decoded(kind):
    file, text = encode(picture(40, 30), kind), b"tEXtnote\0late"
    if kind == "PNG":  # Its text comes after its pixels.
        chunk = struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text))
        file = file[:-12] + chunk + file[-12:]
    same_as_pillow(lambda: Image.open(io.BytesIO(file)).rotate(9))
    same_as_pillow(lambda: Image.open(io.BytesIO(file)).resize((20, 20)))


def test_what_gives_way_says_why():
    image = picture(40, 30)
    with patched_pillow() as notes:
        image.resize((9, 9), reducing_gap=2)
        image.convert("CMYK").resize((9, 9))
        image.convert("L", (1, 0, 0, 0))
    assert [note.obstacle for note in notes] == [
        "resize runs as written, since it is given a reducing_gap",
        "resize runs as written, since an image's mode is CMYK",
        "convert runs as written, since it is given other arguments",
    ]
