"""Applies a transform to one image: the known runs in C++, and the other steps as they are."""

import io
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from PIL import Image

from fastloader import _core
from fastloader.contract.declined import Declined
from fastloader.readers.datasets.encoded_images import Undecoded
from fastloader.shortcuts.decision import PythonStep, Reporter, name_of, passes_fixed_cases
from fastloader.shortcuts.images import checks
from fastloader.shortcuts.images.drawing import Drawer
from fastloader.shortcuts.images.fused import CHANNELS, Fused, is_interleaved
from fastloader.shortcuts.images.steps import Catalogue, Step, may_read_metadata
from fastloader.shortcuts.keeping.current import current
from fastloader.shortcuts.pillow import late, traits
from fastloader.shortcuts.pillow.pictures import Jpeg, Picture, left_to_pillow
from fastloader.stats.clocks import clock_without_gc

# Fusing and checking a run costs as much as several images.
_MOST_RECIPES = 64
_fused: dict[Hashable, Fused] = {}  # They outlast a pass, with the checks that they have passed.


def signature_of(steps: list[Step], mode: str) -> Hashable:
    return tuple(step.signature for step in steps), mode, traits.most_pixels()


def is_pillows(value: Any) -> bool:
    return isinstance(value, Image.Image) and type(value).__module__.startswith("PIL.")


def _form(value: Any) -> Hashable:
    """Gives an image's type and size, or None for what is no image."""
    if isinstance(value, torch.Tensor):
        return None if value.is_nested else (value.dtype, value.shape)
    return (value.mode, value.size) if is_pillows(value) else None


class Pipeline:
    """Applies the transforms of one pass."""

    def __init__(self, reporter: Reporter) -> None:
        self.catalogue, self._reporter = Catalogue(), reporter
        self._drawer, self._recipes_left = Drawer(), _MOST_RECIPES
        self._trusted: set[_core.ImageLibrary] = set()
        self._patches: tuple[str | None, str | None] | None = None

    def obstacle(self, steps: list[Step], decodes: bool) -> str | None:
        # Not asked before the first image, so that a worker_init_fn has run.
        watch = self.catalogue.watch
        patches = self._patches or (checks.patch_obstacle(watch), checks.decoding_obstacle(watch))
        self._patches = patches
        if found := patches[0] or (decodes and patches[1]) or checks.mode_obstacle():
            return found
        for library in {step.kind.library for step in steps} - self._trusted:
            if not passes_fixed_cases(checks.FIXED_CASES[library], self._reporter):
                return "it failed its self-check"
            self._trusted.add(library)
        return None

    def fuse(self, steps: list[Step], mode: str) -> Fused | None:
        signature = signature_of(steps, mode)
        if (fused := _fused.get(signature)) is None:
            if not self._recipes_left:
                return None
            self._recipes_left -= 1
            if len(_fused) >= 4 * _MOST_RECIPES:
                _fused.clear()
            fused = _fused[signature] = Fused(steps, mode)
        return fused

    def apply(self, transform: Any, value: Any) -> Any:
        return self.apply_each([transform], value)

    def apply_each(self, given: Iterable[Any], value: Any) -> Any:
        if self.catalogue.watch.has_changed():
            self.catalogue, self._patches = Catalogue(), None
        transforms = self.catalogue.flatten_each(
            given, type(value) is Undecoded or is_pillows(value)
        )
        has_seen_image, first_obstacle = False, None
        may_be_kept = current.keeper is not None
        while transforms or type(value) is Undecoded:
            is_file = type(value) is Undecoded
            if may_be_kept:
                from fastloader.shortcuts.images import fixed_steps  # Few programs need it.

                count, value = fixed_steps.run(self.catalogue, transforms, value, _load)
                may_be_kept = type(value) is Undecoded  # It may turn out to be no JPEG.
                if not may_be_kept:
                    transforms, has_seen_image = transforms[count:], has_seen_image or count > 0
                    continue
            try:
                if is_file or is_pillows(value):
                    has_seen_image = True
                    value, count = self._start(transforms, value)
                    transforms, may_be_kept = transforms[count:], False
                    continue
                if has_seen_image:
                    first_obstacle = first_obstacle or runs_in_python(transforms[0])
            except Declined as obstacle:
                first_obstacle = first_obstacle or str(obstacle)
            if first_obstacle:  # Now, since what follows may raise.
                self._reporter.gave_way(first_obstacle)
            if is_file:
                value = value.load()
            else:
                value, transforms = self._in_python(transforms[0], value), transforms[1:]
        if not has_seen_image:
            self._reporter.gave_way("a Compose is not given a PIL image")
        return value

    def _in_python(self, transform: Any, value: Any) -> Any:
        form, started = _form(value), clock_without_gc()
        result = transform(value)
        took_s = clock_without_gc() - started
        is_foreign = self.catalogue.kind_of_class(type(transform)) is None
        is_optional = is_foreign and form is not None and form == _form(result)
        self._reporter.spent(PythonStep(name_of(transform), is_optional), took_s)
        return result

    def _start(self, transforms: list[Any], value: Any) -> tuple[Any, int]:
        """Applies the first transforms in C++. Returns the result, and how many those were."""
        is_file = type(value) is Undecoded
        mode = "RGB" if is_file else value.mode
        if self._reporter.is_off or not transforms:
            raise Declined
        if not (steps := self.catalogue.known_start(transforms)):
            raise Declined(runs_in_python(transforms[0]))
        if mode not in CHANNELS:
            raise Declined(f"an image's mode is {mode}")
        if obstacle := self.obstacle(steps, is_file):
            raise Declined(obstacle)
        if (fused := self.fuse(steps, mode)) is None:
            raise Declined("the transform's settings keep changing")
        if not fused.is_worthwhile:
            raise Declined(runs_in_python(transforms[min(fused.count, len(transforms) - 1)]))
        try:
            if is_file:
                keeps_info = fused.dtype is None and may_read_metadata(transforms[fused.count :])
                jpeg = Jpeg(file := _read(value), self._reporter.gave_way)
                picture = Picture.of(jpeg)._replace(mode=mode)
                metadata = partial(Image.open, io.BytesIO(file)) if keeps_info else Image.Image
                ours = partial(fused.apply, picture, metadata)
                self._check(fused, "file", ours, value.load)
                result = ours(self._drawer)
            elif fused.would_show(value, self._drawer):
                result = checks.apply_all(transforms[: fused.count], value)
            else:
                _load(value)
                ours = partial(fused.apply, late.picture_of(value), lambda: value)
                self._check(fused, "image", ours, lambda: value)
                result = ours(self._drawer)
        except _core.UnusualImage as unusual:
            raise Declined(left_to_pillow(unusual) if is_file else str(unusual)) from None
        self._reporter.used()
        return result, fused.count

    def _check(
        self, fused: Fused, route: str, ours: Callable[[Drawer], Any], load: Callable[[], Any]
    ) -> None:
        """Compares a recipe's first images with the library's."""
        if fused.checks_passed[route] >= checks.CHECKED_SAMPLES:
            return

        def theirs() -> Any:
            try:
                return checks.apply_all(fused.as_written, load())
            except Exception:
                raise Declined from None  # It raises again, after the draws that are due.

        result, is_same = checks.agree(ours, theirs, self._drawer.generators)
        if not is_same:
            self._reporter.differed("on your images")
            raise Declined
        fused.checks_passed[route] += 1
        if fused.dtype is not None:
            fused.lay_out(is_interleaved(result))


def _load(image: Image.Image) -> None:
    """Decodes an image that has only been opened, or leaves it to fail where the library loads it.

    Steps before that place draw their numbers. Pillow itself may not raise a second time.
    """
    form = image.mode, image.size
    try:
        if not late.is_late(image):
            image.load()
    except Exception as error:
        vars(image)["load"] = partial(_fail_once, image, error)
        raise Declined("an image cannot be decoded") from None
    if form != (image.mode, image.size):
        raise Declined("an image changes its mode or size when it is decoded")


def _fail_once(image: Image.Image, error: Exception, *_: Any) -> None:
    del vars(image)["load"]
    raise error


def _read(file: Undecoded) -> bytes:
    try:
        return file.read()
    except (OSError, TypeError, ValueError):
        raise Declined from None  # It is for the library to raise.


def runs_in_python(transform: Any) -> str:
    return f"{name_of(transform)} runs in Python"
