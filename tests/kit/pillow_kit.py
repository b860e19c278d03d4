"""Images, files and a trial for the tests of the shortcut for Pillow. It needs no torchvision."""

import contextlib
import io

import numpy as np
import pytest
from PIL import Image

from fastloader.shortcuts.decision import Reporter
from fastloader.shortcuts.pillow import replacements, shortcut


def picture(width, height, seed=0):
    """Smooth areas, hard edges and noise, with values that reach both ends."""
    generator = np.random.default_rng(seed)
    coarse = generator.integers(0, 256, (height // 9 + 1, width // 9 + 1, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))
    rough = generator.choice([0, 255, 128], (height, width, 3)).astype(np.uint8)
    return Image.fromarray(np.where(smooth[..., :1] > 170, rough, smooth))


def encode(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def jpegs(count, seed=0):
    generator = np.random.default_rng(seed)
    return [
        encode(picture(*generator.integers(40, 130, 2), seed + i), subsampling=i % 3)
        for i in range(count)
    ]


@contextlib.contextmanager
def patched_pillow():
    """As in a worker, but for any size, and with no check on first calls to hide behind."""
    notes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replacements, "CHECKED_CALLS", 0)
        patch.setattr(shortcut, "CALLS", [call._replace(least_pixels=0) for call in shortcut.CALLS])
        patch.setattr(shortcut, "LEAST_LATE_PIXELS", 0)
        with shortcut._Patching(None).patches(Reporter("Pillow", notes.append)):
            yield notes


def shown(result):
    """All that a result can show, with the unused byte of each RGB pixel."""
    if isinstance(result, list | tuple):
        return [shown(each) for each in result]
    if not isinstance(result, Image.Image):
        return result
    pixels = result.tobytes("raw", "RGBX" if result.mode == "RGB" else result.mode)
    state = {name: value for name, value in vars(result).items() if name not in ("im", "_im")}
    state["palette"] = result.palette and (result.palette.mode, result.palette.tobytes())
    state["_exif"] = None
    return type(result), pixels, result.getpalette(), state


def outcome_of(program):
    try:
        return shown(program())
    except Exception as error:
        return type(error), str(error)


def same_as_pillow(program, label=None):
    """Returns whether the shortcut was used, and what stood in its way."""
    theirs = outcome_of(program)
    with patched_pillow() as notes:
        ours = outcome_of(program)
    is_same = ours == theirs
    assert is_same, (label, notes, str(ours)[:200], str(theirs)[:200])
    obstacles = [note.obstacle for note in notes if note.obstacle]
    return len(obstacles) < len(notes), obstacles
