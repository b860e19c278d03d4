"""Patches Pillow in the worker processes of any program that has imported it."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

from PIL import Image, ImageFile

from fastloader import _core
from fastloader.compat import pillow_internals
from fastloader.compat.checks import PatchWatch, librarys_own, patched_method
from fastloader.compat.pillow_internals import CORE, JpegImageFile
from fastloader.pool.job import Job
from fastloader.shortcuts.decision import Decision, Patching, Reporter, Where, replacing
from fastloader.shortcuts.pillow import late, traits
from fastloader.shortcuts.pillow.calls import CALLS
from fastloader.shortcuts.pillow.pictures import left_to_pillow
from fastloader.shortcuts.pillow.replacements import Replacements, area
from fastloader.survey.holdings import Survey

LEAST_LATE_PIXELS = 128 * 128  # Any part of a smaller JPEG takes nearly as long as the whole.


def _loads_alike() -> bool:
    traits.noise(23, 19).save(file := io.BytesIO(), "JPEG")
    ours, theirs = (JpegImageFile(io.BytesIO(file.getvalue())) for _ in range(2))
    librarys_own(JpegImageFile.load)(theirs)
    if traits.libjpeg() is None:
        return True  # Then no file is ever late.
    late.load(ours, lambda _: None)
    states = (
        {**vars(image), CORE: pixels} for image in (ours, theirs) if (pixels := image.tobytes())
    )
    return next(states) == next(states)


def _loading_late(replacements: Replacements) -> Callable[[Any], Any]:
    inherited, files, plain = JpegImageFile.load, ImageFile.ImageFile, Image.Image
    is_stock = not patched_method(files, "load")

    @functools.wraps(inherited)
    def load(image: Any) -> Any:
        # getpixel loads for each pixel. Of a decoded file, the inherited method does only this.
        is_decoded = image.tile == [] and image.__dict__.get(CORE) is not None
        if is_decoded and is_stock and files.load is inherited and type(image) is JpegImageFile:
            return plain.load(image)
        is_worthwhile = image.tile and area(image) >= LEAST_LATE_PIXELS
        if is_worthwhile and late.may_load(image) and replacements.may_run(_loads_alike):
            try:
                late.load(image, replacements.reporter.gave_way)
            except _core.UnusualImage as unusual:
                replacements.reporter.gave_way(left_to_pillow(unusual))
        if late.is_late(image) and not image.palette:  # A load is what installs a new palette.
            return late.access_to(image)
        # The inherited method is looked up now, since a worker_init_fn may have patched it.
        return super(JpegImageFile, image).load()

    return load


class _Patching(Patching):
    @contextlib.contextmanager
    def patches(self, reporter: Reporter) -> Iterator[None]:
        replacements = Replacements(reporter)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replacing(Image.Image, {CORE: late.Settling()}))
            stack.callback(late.settle_oldest)
            if "load" not in vars(JpegImageFile):
                stack.enter_context(replacing(JpegImageFile, {"load": _loading_late(replacements)}))
            stack.enter_context(replacements.of(CALLS))
            yield


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    if where.lane != "process":
        return None
    rows = [patched_method(call.owner, call.name) for call in CALLS], "load" in vars(JpegImageFile)
    return _Patching((rows, pillow_internals.patched_helper(PatchWatch())))
