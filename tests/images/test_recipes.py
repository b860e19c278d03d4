"""Seeded random recipes, sizes and files give the libraries' bits, and draw what they draw."""

import io
import math
import os
import random
import time
from functools import partial

import numpy as np
import pytest
import timm.data
import torch
from image_kit import MEAN, RESIZES_BY_FLOATS, STD, Trial, encode, outcome, picture, training
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from fastloader import _core
from fastloader.shortcuts.decision import Reporter
from fastloader.shortcuts.images import library_traits
from fastloader.shortcuts.images.pipeline import Pipeline
from fastloader.shortcuts.images.steps import _KNOWN

pytestmark = pytest.mark.imports("timm", "torchvision")

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
FILTERS = [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]
PILLOWS_FILTERS = [InterpolationMode[name] for name in ("LANCZOS", "BOX", "HAMMING")]


@pytest.fixture
def trial(monkeypatch):
    return Trial(monkeypatch)


def random_size(dice):
    return dice.choice([dice.randint(1, 70), (dice.randint(1, 70), dice.randint(1, 70))])


def random_step(dice, library, channels, filters):
    how, size, kind = dice.choice(filters), random_size(dice), dice.randrange(6)
    if kind == 0:
        scale = dice.choice([(0.08, 1.0), (0.5, 1), (0.9, 1.5), (0.001, 0.01)])
        return library.RandomResizedCrop(
            size, scale, dice.choice([(0.75, 4 / 3), (1, 1), (0.2, 6)]), how
        )
    if kind == 1:
        is_bounded = isinstance(size, int) and size > 9 and dice.random() < 0.4
        return library.Resize(size, how, size + dice.randint(1, 20) if is_bounded else None)
    if kind == 2:
        return library.CenterCrop(size)
    if kind == 3:
        mode = dice.choice(["constant", "constant", "edge", "reflect", "symmetric"])
        padding = dice.choice([None, 0, 4, (1, 5), [3], (1, 2, 3, 4)])
        fill = dice.choice([0, 117, (9, 200, 31)[:channels]]) if mode == "constant" else 0
        return library.RandomCrop(size, padding, dice.random() < 0.7, fill, mode)
    flip = library.RandomHorizontalFlip if kind == 4 else library.RandomVerticalFlip
    return flip(dice.choice([0.5, 0.3, 0, 1]))


def random_recipe(dice, style, channels):
    library = v1 if style == "v1" else v2
    filters = FILTERS if style == "v2 on tensors" else FILTERS * 2 + PILLOWS_FILTERS
    geometry = [random_step(dice, library, channels, filters) for _ in range(dice.randint(1, 4))]
    normalise = library.Normalize(MEAN[:channels], STD[:channels], dice.random() < 0.3)
    dtype = dice.choice(
        [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64]
    )
    if style == "v1":
        finishes = [[v1.ToTensor()], [v1.PILToTensor(), v1.ConvertImageDtype(dtype)]]
        steps = [*geometry, *dice.choice(finishes), normalise, v1.RandomHorizontalFlip()]
    else:
        first = dice.choice([v2.ToImage(), v2.PILToTensor()])
        steps = (
            [*geometry, first]
            if style == "v2"
            else [first, v2.ToDtype(torch.uint8, True), *geometry]
        )
        steps += [v2.ToDtype(dtype, dice.random() < 0.8), normalise, v2.ToPureTensor()]
    return library.Compose(
        steps[: dice.choice([len(steps), len(steps), dice.randint(1, len(steps))])]
    )


def random_source(dice):
    image = picture(dice.randint(1, 160), dice.randint(1, 160), dice.randrange(99))
    kind = dice.randrange(5)
    if kind < 2:
        return image.convert("L" if kind else "RGB"), 1 if kind else 3
    options = {"subsampling": dice.randrange(3), "quality": dice.choice([30, 75, 98])}
    options |= {"progressive": dice.random() < 0.2, "optimize": dice.random() < 0.2}
    options |= {"restart_marker_blocks": dice.choice([0, 0, 1, 7])}
    return encode(image.convert("L" if dice.random() < 0.15 else "RGB"), **options), 3


@pytest.mark.parametrize("style", ["v1", "v2", "v2 on tensors"])
def test_random_recipes(trial, style):
    is_by_floats = style == "v2 on tensors" and RESIZES_BY_FLOATS
    dice, wholly_fused, cases = random.Random(style), 0, 700 * ROUNDS
    for seed in range(cases):
        source, channels = random_source(dice)
        wholly_fused += not trial.compare(random_recipe(dice, style, channels), source, seed)
    assert wholly_fused > (0.4 if is_by_floats else 0.7) * cases


@pytest.mark.parametrize("how", FILTERS)
@pytest.mark.parametrize("on_tensors", [False, True])
def test_resizes_of_the_sizes_in_use(trial, how, on_tensors):
    """Simple ratios put weights on the very edge between two roundings."""
    if on_tensors and RESIZES_BY_FLOATS and how is InterpolationMode.BILINEAR:
        pytest.skip("such a resize is left to torchvision")
    dice, first = random.Random(0), [v2.PILToTensor()] * on_tensors
    lengths = [32, 64, 96, 128, 176, 224, 232, 256, 288, 299, 320, 384, 448, 512]
    row = np.random.default_rng(0).choice([0, 255], (12, 2100, 3)).astype(np.uint8)
    for _ in range(400 * ROUNDS):
        before, after = (
            dice.choice([dice.randint(1, 2100), dice.choice(lengths)]),
            dice.choice(lengths),
        )
        is_vertical = dice.random() < 0.5
        image = Image.fromarray(row[:, :before].swapaxes(0, 1) if is_vertical else row[:, :before])
        resize = v2.Resize((after, 12) if is_vertical else (12, after), how)
        assert not trial.compare(v2.Compose([*first, resize]), image)


def test_shapes_on_both_sides_of_pillows_order_of_passes(trial):
    for width, height in [(2, 199), (2, 200), (2, 201), (3, 700), (40, 59), (40, 60), (40, 61)]:
        for size in [(20, 20), (190, 7), (height + 1, 1), (height - 1, 90), (height - 1, 1)]:
            assert not trial.compare(v1.Resize(size), picture(width, height))


@pytest.mark.plain_kernels
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "random"])
def test_timms_recipes(trial, interpolation):
    plain = {"color_jitter": None, "vflip": 0.3, "interpolation": interpolation}
    recipes = [timm.data.create_transform(48, True, **plain)]
    recipes.append(timm.data.create_transform(48, True, use_prefetcher=True, **plain))
    if interpolation != "random":
        for mode in ("center", "squash"):
            recipes.append(
                timm.data.create_transform(48, interpolation=interpolation, crop_mode=mode)
            )
    for seed in range(60):
        file = encode(picture(30 + 3 * seed, 200 - 3 * seed, seed))
        assert not any(trial.compare(recipe, file, seed) for recipe in recipes)


@pytest.mark.parametrize(
    "unknown",
    [
        v1.RandAugment(),
        v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v1.Lambda(lambda image: image.rotate(random.random() * 90)),
        v1.Grayscale(3),
        v1.Resize(20, InterpolationMode.NEAREST),
        v1.RandomApply([v1.RandomCrop(9)]),
    ],
    ids=lambda step: type(step).__name__,
)
def test_the_steps_around_an_unknown_one_are_fused(trial, unknown):
    for seed in range(20):
        obstacles = trial.compare(training(32, unknown), encode(picture(90, 70, seed)), seed)
        assert obstacles == [f"{type(unknown).__name__} runs in Python"]


def test_a_slow_step_is_named_once(trial):
    recipe = training(32, lambda image: time.sleep(0.05) or image)
    assert trial.compare(recipe, picture(90, 70)) == ["<lambda> runs in Python"]


def test_the_users_own_step_sees_the_images_metadata(trial):
    (exif := Image.Exif())[0x0112] = 6
    file = encode(picture(60, 40), exif=exif)
    crops = [
        kind(30, padding) for kind in (v1.RandomCrop, v2.RandomCrop) for padding in (None, 0, 3)
    ]
    for first in (v1.Resize(20), v1.CenterCrop(50), *crops):
        recipe = v1.Compose([first, lambda image: sorted(image.info)])
        for source in (file, Image.open(io.BytesIO(file))):
            assert trial.compare(recipe, source) == ["<lambda> runs in Python"]


def test_padding_keeps_a_transparent_colour_where_the_library_does():
    picture(60, 40).save(file := io.BytesIO(), "PNG", transparency=(0, 0, 0))
    recipe = v1.Compose([v1.CenterCrop(70), lambda image: sorted(image.info)])
    applied_as_by_the_library(recipe, file.getvalue(), 0)


def applied_as_by_the_library(recipe, file, seed):
    pipeline = Pipeline(Reporter("torchvision", lambda _: None))
    ways = partial(pipeline.apply, recipe), recipe
    ours, theirs = (outcome(lambda: way(Image.open(io.BytesIO(file))), seed) for way in ways)  # noqa: B023
    assert ours == theirs
    return ours[0]


@pytest.mark.parametrize("library", [v1, v2])
def test_steps_that_change_nothing_may_give_the_very_image(trial, library):
    file, flip = encode(picture(60, 40)), library.RandomHorizontalFlip()
    for first in (library.Resize(40), library.RandomCrop((40, 60)), library.CenterCrop((40, 60))):
        recipe = v1.Compose([first, flip, lambda image: (image.format, type(image).__name__)])
        for seed in range(4):
            applied_as_by_the_library(recipe, file, seed)


def test_an_opened_image_that_is_damaged_fails_after_the_same_draws(trial):
    png = bytearray(encode(picture(60, 40), "PNG"))
    png[200:260] = bytes(60)  # Pillow raises for this at the first load alone.
    flip, crop = v1.RandomHorizontalFlip(), v1.RandomResizedCrop(8)
    for file in (encode(picture(60, 40))[:-400], bytes(png)):
        for steps in ([crop, flip], [flip, crop], [v1.Resize(40), flip, v2.RandomCrop(9)]):
            for seed in range(4):
                recipe = v1.Compose([*steps, v1.ToTensor()])
                assert applied_as_by_the_library(recipe, file, seed) is OSError


@pytest.mark.parametrize("mode", ["1", "P", "RGBA", "CMYK", "I", "F", "LA"])
def test_other_modes_are_left_to_the_library(trial, mode):
    recipe = v1.Compose([v1.RandomResizedCrop(9), v1.ToTensor()])
    assert trial.compare(recipe, picture(30, 20).convert(mode)) == [f"an image's mode is {mode}"]


@pytest.mark.plain_kernels
def test_a_crop_on_the_edge_of_a_rounding_is_decided_by_torchs_exp():
    asked, recipe = [], v1.RandomResizedCrop(8)
    log_ratio = torch.tensor(recipe.ratio).log().tolist()
    step = _core.RandomResizedCrop(
        _core.ImageLibrary.V1, _core.ImageSize(8, 8), recipe.scale, recipe.ratio, log_ratio,
        [_core.Filter.BILINEAR], _core.Rounding.PILLOW,
    )  # fmt: skip

    def exp(power):
        asked.append(power)
        return torch.tensor(power).exp().item()

    found = _core.LibraryTraits(_core.PassOrder.NEVER, *library_traits._uniform_traits(), exp)
    ours = _core.ImageRecipe([step], 1, False, bytes(256), found, None, 1 << 60)
    side = 4_000_000  # So large that the last bit of the ratio often shows.
    image, differ_from_libm = torch.empty(1).expand(1, side, side), 0
    for seed in range(3000):
        state = torch.manual_seed(seed).get_state().numpy()
        drawn = ours.draw(_core.ImageSize(side, side), state, None)
        top, left, height, width = recipe.get_params(image, recipe.scale, recipe.ratio)
        if seed % 100 == 0 or (asked and exp(asked[0]) != np.float32(math.exp(asked[0]))):
            differ_from_libm += seed % 100 > 0
            assert drawn.moves.needed() == [left, top, left + width, top + height]
        asked.clear()
        if differ_from_libm == 3:
            break
    assert seed > 0 and (differ_from_libm or seed == 2999)


@pytest.mark.parametrize(
    ("step", "settings", "is_fused"),
    [(v1.RandomInvert(0.5), ("p",), False), (v2.Identity(), (), True)],
    ids=["draws", "maps values"],
)
def test_a_step_that_is_only_named_is_fused_unless_it_draws(step, settings, is_fused, monkeypatch):
    """As docs/architecture.md says to add one."""
    library = _core.ImageLibrary.V2 if is_fused else _core.ImageLibrary.V1
    monkeypatch.setitem(_KNOWN[library], type(step).__name__, settings)
    recipe, trial = v1.Compose([v1.Resize(8), v1.ToTensor(), step]), Trial(monkeypatch)
    for seed in range(6):
        obstacles = trial.compare(recipe, picture(20, 12), seed)
        assert obstacles == ([] if is_fused else ["RandomInvert runs in Python"])
