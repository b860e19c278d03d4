"""Odd and damaged files give Pillow's result or Pillow's error, under its settings."""

import io
import os
import random
import re
import struct
import warnings

import cv2
import numpy as np
import pytest
from image_kit import Trial, encode, epochs_like_torch, jpegs, picture, training, write_folder
from loader_kit import same_as_torch
from PIL import Image, ImageFile
from torchvision import datasets, transforms

pytestmark = pytest.mark.imports("cv2", "torchvision")

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
IMAGE = picture(150, 110)
PLAIN = encode(IMAGE)


def with_segment(marker, body):
    return PLAIN[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body + PLAIN[2:]


def sampled(name):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}")
    return cv2.imencode(".jpg", np.asarray(IMAGE), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[
        1
    ].tobytes()


def first_scans(count):
    file = encode(IMAGE, progressive=True)
    return file[: [found.start() for found in re.finditer(b"\xff\xda", file)][count]] + b"\xff\xd9"


def without_huffman_tables():
    """As frames of motion JPEG are."""
    return PLAIN[: PLAIN.index(b"\xff\xc4")] + PLAIN[PLAIN.index(b"\xff\xda") :]


def ycck():
    file = bytearray(encode(IMAGE.convert("CMYK")))
    file[file.index(b"Adobe") + 11] = 2
    return bytes(file)


def claiming(width, height):
    at = PLAIN.index(b"\xff\xc0") + 5
    return PLAIN[:at] + struct.pack(">2H", height, width) + PLAIN[at + 4 :]


NATIVE = {
    "grey": encode(IMAGE.convert("L")),
    "progressive": encode(IMAGE, progressive=True),
    "progressive, with scans missing": first_scans(3),
    "restart markers": encode(IMAGE, restart_marker_rows=1),
    "coded as RGB": encode(IMAGE, keep_rgb=True, subsampling=0),
    "4:1:1": sampled("411"),
    "4:4:0": sampled("440"),
    "4:2:2": sampled("422"),
    "trailing bytes": PLAIN + b"\x00more\xff\xd8",
    "no Huffman tables": without_huffman_tables(),
    "one pixel": encode(picture(1, 1)),
    "three columns": encode(picture(3, 90)),
    "a thumbnail": with_segment(0xE1, b"Exif\0\0" + encode(picture(8, 8))),
    "a profile and a comment": encode(IMAGE, icc_profile=b"x" * 70_000, comment=b"hello"),
    "Photoshop's resources": with_segment(0xED, b"Photoshop 3.0\x008BIM\x04\x04\0\0\0\0\0\x01a\0"),
}
FOR_PILLOW = {
    "CMYK": encode(IMAGE.convert("CMYK")),
    "YCCK": ycck(),
    "PNG": encode(IMAGE.convert("RGBA"), "PNG"),
    "GIF": encode(IMAGE, "GIF"),
    "two pictures": encode(IMAGE, "MPO", save_all=True, append_images=[picture(20, 20)]),
    "bytes between segments": PLAIN[:20] + b"\0\0" + PLAIN[20:],
    "a marker in its scan": PLAIN[:-900] + b"\xff\xe5\0\2" + PLAIN[-900:],
    "fewer rows than it claims": claiming(150, 4000),
}
BROKEN = {
    "empty": b"",
    "text": b"<html>Not found</html>",
    "cut in its header": PLAIN[:100],
    "cut in its scan": PLAIN[:-900],
    "a bad table after its scan": PLAIN[:-900] + b"\xff\xc4\0\3x" + PLAIN[-900:],
    "a short profile": with_segment(0xE2, b"ICC_PROFILE\0"),
    "a short JFIF segment": with_segment(0xE0, b"JFIF\0"),
    "short resources": with_segment(0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
    "no rows": claiming(150, 0),
    "too many pixels": claiming(60_000, 60_000),
}


@pytest.fixture
def trial(monkeypatch):
    return Trial(monkeypatch)


@pytest.mark.parametrize("name", NATIVE)
def test_files_that_are_decoded_in_part(trial, name):
    for seed in range(60 * ROUNDS):
        assert not trial.compare(training(), NATIVE[name], seed)
        small = transforms.RandomCrop(1 + seed % 7, pad_if_needed=True)
        assert not trial.compare(small, NATIVE[name], seed)


@pytest.mark.parametrize("loads_truncated", [False, True])
@pytest.mark.parametrize("name", [*FOR_PILLOW, *BROKEN])
def test_files_that_are_left_to_pillow(trial, name, loads_truncated, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    for seed in range(5):
        (obstacle,) = trial.compare(training(), (FOR_PILLOW | BROKEN)[name], seed)
        assert obstacle.startswith("Pillow decodes a file, since ")


@pytest.mark.filterwarnings("ignore")
def test_damage_at_random(trial, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1 << 20)
    dice, natively, cases = random.Random(0), 0, 2500 * ROUNDS
    for seed in range(cases):
        file = bytearray(dice.choice([PLAIN, *NATIVE.values()]))
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(dice.choice([min(700, len(file)), len(file)]))
            replacement = dice.choice([dice.randbytes(1), b"\xff" + dice.randbytes(1), b"\0", b""])
            file[at : at + dice.choice([0, 1, 1, 1, 2, 40])] = replacement
        natively += not trial.compare(training(16), bytes(file), seed)
    assert 0.1 * cases < natively < 0.9 * cases


def test_odd_files_stay_on_the_native_lane(tmp_path):
    files = [*NATIVE.values(), *FOR_PILLOW.values()]
    stats = epochs_like_torch(datasets.ImageFolder(write_folder(tmp_path, files), training()))
    assert (stats.lane, stats.native_fallbacks) == ("native", {})
    assert stats.shortcuts["torchvision"].startswith("used in part: Pillow decodes a file, since ")


def batches_and_errors(loader):
    iterator, results = iter(loader), []
    for _ in range(len(loader)):
        try:
            results.append(next(iterator))
        except Exception as error:
            last = [line for line in str(error).splitlines() if type(error).__name__ in line]
            results.append((type(error).__name__, (last or [str(error)])[-1]))
    assert next(iterator, None) is None
    return results


@pytest.mark.parametrize("options", [{}, {"worker_init_fn": abs}, {"num_workers": 0}], ids=str)
def test_errors_are_torchs_and_so_are_the_batches_after_them(tmp_path, options):
    files = jpegs(70)
    files[2::7] = BROKEN.values()
    dataset = datasets.ImageFolder(write_folder(tmp_path, files), training())
    os.remove(dataset.samples[40][0])

    def program(make):
        results = batches_and_errors(make(dataset, 4, True, **{"num_workers": 2, **options}))
        assert 5 < sum(isinstance(result, tuple) for result in results) < 12
        return results

    assert (same_as_torch(program).stats().lane == "native") == (not options)


def test_an_image_smaller_than_its_crop_fails_after_the_same_draws(tmp_path):
    steps = [transforms.RandomHorizontalFlip(), transforms.RandomCrop(45), transforms.ToTensor()]
    dataset = datasets.ImageFolder(write_folder(tmp_path, jpegs(60)), transforms.Compose(steps))

    def program(make):
        results = batches_and_errors(make(dataset, 3, num_workers=2))
        assert 1 < sum(isinstance(result, tuple) for result in results) < 12
        return results

    assert same_as_torch(program).stats().lane == "native"


def test_pillows_settings_hold_on_the_native_lane(tmp_path, monkeypatch):
    files = [*jpegs(9), PLAIN[:-900], encode(picture(200, 200))]
    dataset = datasets.ImageFolder(write_folder(tmp_path, files), training())
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30_000)
    with pytest.warns(Image.DecompressionBombWarning):
        stats = epochs_like_torch(dataset)
    assert (stats.lane, stats.native_fallbacks) == ("native", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        same_as_torch(lambda make: batches_and_errors(make(dataset, 4, num_workers=2)))


def test_a_long_thin_image_is_not_enlarged_whole(trial):
    file = encode(Image.new("RGB", (1, 60_000)))
    assert Image.open(io.BytesIO(file)).size == (1, 60_000)
    recipe = transforms.Compose([transforms.Resize(8), transforms.CenterCrop(8)])
    assert not trial.compare(recipe, file)
