"""A JPEG is decoded late and in part, and nothing but time shows it."""

import copy
import gc
import io
import os
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from loader_kit import Calls, same_as_torch
from PIL import Image, ImageChops, ImageDraw, ImageFile, ImageFilter, ImageOps
from pillow_kit import encode, patched_pillow, picture, same_as_pillow, shown

from fastloader.shortcuts import decision
from fastloader.shortcuts.pillow import late, traits
from fastloader.shortcuts.pillow.pictures import Jpeg

pytestmark = pytest.mark.skipif(traits.libjpeg() is None, reason="Pillow has no libjpeg-turbo")

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
FILE = encode(picture(200, 150), quality=90)
BOX = 30, 20, 130, 100


def opened(file=FILE):
    return Image.open(io.BytesIO(file))


def view(image):
    return image.crop(BOX).resize((90, 80), Image.LANCZOS)


@pytest.fixture
def decodings(monkeypatch):
    """Lists "whole" or "part" for each time that a late image's file is decoded."""
    with patched_pillow():
        opened().load()  # The self-check decodes a file too.
    seen, whole, use = [], Jpeg._decode_whole, Jpeg.use
    monkeypatch.setattr(Jpeg, "_was_last_reused", [False])
    monkeypatch.setattr(Jpeg, "_decode_whole", lambda self: seen.append("whole") or whole(self))

    def spy(self, render):
        use(self, lambda it: (it is self._parts and seen.append("part"), render(it)))

    monkeypatch.setattr(Jpeg, "use", spy)
    return seen


def in_a_with_block(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def as_hugging_face_does(path):
    (image := Image.open(path)).load()
    image.getexif()
    return ImageOps.exif_transpose(image).convert("RGB")


def closed_after_loading(path):
    with Image.open(path) as image:
        image.load()
    return image


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "load", [Image.open, in_a_with_block, as_hugging_face_does, closed_after_loading]
)
def test_only_a_part_is_decoded_and_the_file_may_be_gone_by_then(load, mode, tmp_path, decodings):
    def program():
        (path := tmp_path / "a.jpg").write_bytes(encode(picture(200, 150).convert(mode)))
        image = ImageOps.mirror(view(load(path)))
        assert not decodings
        path.write_bytes(b"another")
        return image

    assert same_as_pillow(program) == (True, [])
    assert decodings == ["part"]


def test_a_file_with_many_views_is_decoded_once_from_the_second_file_on(decodings):
    def program():
        return [[shown(view(image)) for _ in range(5)] for image in (opened(), opened())]

    assert same_as_pillow(program) == (True, [])
    assert decodings == ["part", "whole", "whole"]


def drawn_on(image):
    ImageDraw.Draw(image).line((0, 0, 50, 50), "red")
    return image


def pasted(image):
    (canvas := Image.new("RGB", (99, 99))).paste(image, (3, 3))
    return canvas


def by_pixel(image):
    pixels = image.load()
    pixels[1, 1] = pixels[0, 0]
    pixels[2, 2] = (1, 2, 3)
    return pixels[1, 1], image


def by_pixel_after_closing(image):
    first, second = image.load(), image.load()
    image.close()
    first[1, 1] = 7
    return second[1, 1], second[2, 2]


def by_pixel_after_shrinking(image):
    pixels = image.load()
    image.thumbnail((20, 20))
    return pixels[3, 3], pixels[50, 50]


ESCAPES = [
    lambda it: (type(it), it.mode, it.size, it.readonly, it.format, repr(it).partition(" at ")[0]),
    lambda it: (type(it.im), it.im.size),
    lambda it: pickle.loads(pickle.dumps(it)).tobytes(),
    lambda it: copy.deepcopy(it).tobytes(),
    copy.copy,
    lambda it: np.array(it).tobytes(),
    lambda it: encode(it, "PNG"),
    lambda it: ImageChops.difference(it, it.rotate(9)),
    lambda it: it == it.copy(),
    lambda it: it.getpixel((3, 4)),
    lambda it: (it.putalpha(7), it),
    lambda it: it.split(),
    lambda it: (it.putpalette(bytes(range(256)) * 3), it.copy(), it.crop((0, 0, 9, 9))),
    by_pixel_after_closing,
    by_pixel_after_shrinking,
    drawn_on,
    pasted,
    by_pixel,
]


@pytest.mark.parametrize("file", [FILE, encode(picture(200, 150).convert("L"))], ids=["RGB", "L"])
@pytest.mark.parametrize("number", range(len(ESCAPES)))
def test_other_code_gets_an_ordinary_image(number, file):
    def loaded():
        (image := opened(file)).load()
        return image

    for make in (loaded, lambda: view(opened(file))):
        with patched_pillow():
            assert late.is_late(make())
        same_as_pillow(lambda: ESCAPES[number](make()))  # noqa: B023


def test_images_and_methods_that_outlive_the_pass_are_ordinary():
    before = dict(vars(Image.Image)), dict(vars(type(opened()))), Image.blend
    with patched_pillow():
        kept, resize = view(opened()), Image.Image.resize
        assert late.is_late(kept)
    assert before == (dict(vars(Image.Image)), dict(vars(type(opened()))), Image.blend)
    assert shown(kept) == shown(view(opened()))
    assert shown(resize(opened(), (9, 9))) == shown(opened().resize((9, 9)))


def test_a_dataset_that_keeps_small_images_does_not_keep_their_files(monkeypatch):
    monkeypatch.setattr(late, "_MOST_HELD_BYTES", 20 * len(FILE))
    gc.collect()
    with patched_pillow():
        kept = [view(opened()) for _ in range(60)]
        assert 0 < Jpeg.held_bytes[0] <= 20 * len(FILE)
        assert late.is_late(kept[-1]) and not late.is_late(kept[0])
        del kept
        assert Jpeg.held_bytes == [0] and not late._images


def test_threads_share_a_late_image():
    wanted, together = shown(view(opened())), threading.Barrier(3)

    def use(image):
        together.wait(30)
        return shown(view(image))

    with patched_pillow(), ThreadPoolExecutor(3) as pool:
        for _ in range(40):
            assert list(pool.map(use, [opened().convert("RGB")] * 3)) == [wanted] * 3


def test_no_more_is_read_than_the_image_can_need():
    with patched_pillow():
        image = Image.open(file := io.BytesIO(FILE + bytes(8 << 20)))
        assert late.is_late(view(image)) and file.tell() < 3 << 20


@pytest.mark.parametrize("loads_truncated", [False, True])
def test_a_damaged_file_fails_where_it_would_or_gives_pillows_pixels(loads_truncated, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1 << 18)
    image, dice, ways = picture(70, 50), random.Random(loads_truncated), set()
    options = [{}, {"optimize": True}, {"restart_marker_blocks": 2}, {"progressive": True}]
    sound = [encode(image, quality=dice.randint(5, 100), **each) for each in options * 3]

    def program(file):
        stage = "open"
        try:
            image = opened(file)
            stage = "convert"
            image = image.convert("RGB")
            stage = "later"
            return shown(image.crop((0, 0, 40, 20)) if len(file) % 2 else image)
        except Exception as error:
            return stage, type(error)

    for case in range(600 * ROUNDS):
        file = bytearray(dice.choice(sound))
        at = dice.randrange(dice.choice([min(650, len(file)), len(file)]))
        replacement = dice.choice([dice.randbytes(1), b"\xff" + dice.randbytes(1), b"\0", b""])
        file[at : at + dice.choice([0, 1, 1, 1, 2, 40])] = replacement
        is_used, obstacles = same_as_pillow(lambda: program(bytes(file)), case)  # noqa: B023
        ways.add((is_used, bool(obstacles)))
    assert {(True, False), (True, True)} <= ways


def test_every_quality_and_sampling_gives_pillows_pixels():
    dice = random.Random(0)
    for case in range(150 * ROUNDS):
        image = picture(dice.randint(1, 150), dice.randint(1, 90), case)
        options = {"quality": dice.choice([1, 100, dice.randint(1, 100)])}
        options |= {"subsampling": dice.randrange(3), "optimize": dice.random() < 0.5}
        options |= {"restart_marker_blocks": dice.choice([0, 0, 1, 5])}
        file = encode(image.convert(dice.choice(["RGB", "RGB", "L"])), **options)
        box = dice.randrange(image.width), dice.randrange(image.height), *image.size
        assert same_as_pillow(lambda: [opened(file).copy(), opened(file).crop(box)]) == (True, [])  # noqa: B023


def as_array(index):
    return np.array(view(opened().convert("RGB")).rotate(index, Image.BILINEAR))


def test_workers_of_a_program_that_uses_only_pillow():
    def program(make):
        loader = make(Calls(as_array, 8), 2, num_workers=2)
        return [list(loader) for _ in range(3)]

    with same_as_torch(program) as loader:
        assert loader.stats().shortcuts["Pillow"].startswith("used")
        assert loader.stats().worker_starts == 1


@pytest.mark.posix
def test_a_pillow_that_has_changed_switches_it_off_with_one_warning(monkeypatch):
    exec("def resize(self, size, *_): return self.crop((0, 0, *size))", vars(Image), made := {})
    monkeypatch.setattr(Image.Image, "resize", made["resize"])
    monkeypatch.setattr(decision, "_verdicts", {})
    try:
        with pytest.warns(UserWarning, match="shortcut for Pillow is switched off") as caught:
            loader = same_as_torch(lambda make: list(make(Calls(as_array, 8), 2, num_workers=2)))
    finally:
        decision.switched_off.clear()
    assert len([each for each in caught if "switched off" in str(each.message)]) == 1
    assert loader.stats().shortcuts["Pillow"].startswith("not used: its result differed")


@pytest.mark.parametrize("is_late", [False, True], ids=["before ours", "over ours"])
@pytest.mark.parametrize("name", ["resize", "crop", "filter"])
def test_a_patch_of_the_users_is_not_taken_for_a_changed_pillow(name, is_late, monkeypatch):
    def patch(patcher):
        method = getattr(Image.Image, name)
        patcher.setattr(Image.Image, name, lambda *given: method(*given).rotate(180))

    monkeypatch.setattr(decision, "_verdicts", {})
    for measure in (traits.pass_order, traits.libjpeg):
        measure.cache_clear()
    if not is_late:
        patch(monkeypatch)
    with patched_pillow() as notes, pytest.MonkeyPatch.context() as over_ours:
        if is_late:
            patch(over_ours)
        view(opened()).filter(ImageFilter.SMOOTH)
    assert [(it.obstacle, it.is_wrong) for it in notes] == [
        (f"Image.{name} has been replaced", False)
    ]
