"""The shortcut for Pillow does not repeat work or hold pixels where Pillow would not."""

import io
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image, ImageFilter
from pillow_kit import encode, patched_pillow, picture, same_as_pillow

from fastloader import _core
from fastloader.shortcuts.decision import Reporter
from fastloader.shortcuts.pillow import replacements, shortcut, traits
from fastloader.shortcuts.pillow.pictures import Jpeg

pytestmark = pytest.mark.skipif(traits.libjpeg() is None, reason="Pillow has no libjpeg-turbo")

SIZE = 200, 150


def as_in_a_worker():
    return shortcut._Patching(None).patches(Reporter("Pillow", lambda _: None))


def test_the_levels_of_a_pyramid_are_not_each_made_from_the_top(monkeypatch):
    file, moves_made, render = encode(picture(*SIZE)), [], _core.render_image

    def program():
        levels = [Image.open(io.BytesIO(file))]
        for _ in range(12):
            levels.append(levels[-1].resize((levels[-1].width - 5, levels[-1].height - 5)))
        return levels

    assert same_as_pillow(program) == (True, [])
    monkeypatch.setattr(
        _core, "render_image", lambda *it: (moves_made.append(len(it[0])), render(*it))
    )
    same_as_pillow(program)
    assert sum(moves_made) <= 1.5 * 2 * 12


@pytest.mark.parametrize("is_progressive", [False, True])
def test_an_image_that_tiles_are_cut_from_is_in_memory_once(is_progressive, monkeypatch):
    file, decoded = encode(picture(*SIZE), progressive=is_progressive), []

    def tiles():
        image = Image.open(io.BytesIO(file))
        return image, [image.crop((left, 0, left + 50, 50)) for left in (0, 50, 100)]

    def spy(self, decode=Jpeg._decode_whole):
        decoded.append(decode(self))
        return decoded[-1]

    assert same_as_pillow(tiles) == (True, [])
    monkeypatch.setattr(Jpeg, "_decode_whole", spy)
    with patched_pillow():
        for _ in range(2):
            decoded.clear()
            image, cut = tiles()
            cut[0].load()
            assert len(decoded) == 1 and image.im is decoded[0]


def test_the_check_of_a_first_call_makes_no_whole_copy(monkeypatch):
    image = Image.new("RGB", (2000, 1500))
    monkeypatch.setattr(replacements, "_checks_passed", checks := Counter())
    with as_in_a_worker():
        image.convert("L")  # The fixed cases run now.
        tracemalloc.start()
        try:
            image.convert("L")
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert checks["convert"] == 2 and peak_bytes < image.width * image.height / 2


def test_a_call_that_pillow_makes_in_microseconds_is_not_looked_at(monkeypatch):
    large, digit = picture(*SIZE), picture(28, 28).convert("L")
    monkeypatch.setattr(replacements.Replacements, "may_run", lambda *_: pytest.fail("It looks."))
    with as_in_a_worker():
        large.crop((0, 0, 8, 8)), large.copy(), large.convert("RGB")
        large.resize((8, 8), Image.NEAREST), digit.resize(size=(32, 32))
        digit.rotate(10), digit.filter(ImageFilter.SMOOTH)


def test_getpixel_on_a_jpeg_makes_no_more_calls_than_in_pillow():
    def calls():
        image, events = Image.open(io.BytesIO(encode(picture(*SIZE)))), Counter()
        image.getpixel((0, 0))
        sys.setprofile(lambda frame, event, _: events.update([event]))
        image.getpixel((0, 0))
        sys.setprofile(None)
        return events["call"]

    with as_in_a_worker():
        ours = calls()
    assert ours <= calls()


def peak_resident_bytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_large_image_is_not_copied_to_be_resized(mode):
    image = picture(*SIZE).convert(mode).resize((4000, 3000), Image.NEAREST)
    with patched_pillow():
        picture(*SIZE).resize((9, 9))
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
        before = peak_resident_bytes()
        ours = image.resize((300, 301), Image.BILINEAR)
        assert peak_resident_bytes() - before < 24 << 20
    assert ours == image.resize((300, 301), Image.BILINEAR)
