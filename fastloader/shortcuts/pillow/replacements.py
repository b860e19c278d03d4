"""Puts our way to make a library's call in its place, wherever it has agreed with the library's."""

import contextlib
import functools
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from PIL import Image

from fastloader import _core
from fastloader.compat import pillow_internals
from fastloader.compat.checks import PatchWatch, librarys_own, patched_method
from fastloader.compat.first_calls import Listening
from fastloader.contract.declined import Declined
from fastloader.shortcuts.decision import Reporter, passes_fixed_cases, replacing
from fastloader.shortcuts.pillow import traits

CHECKED_CALLS = 2
_PIECE_PIXELS = 1 << 16
_checks_passed: Counter[str] = Counter()  # They outlast a pass.


def area(image: Any, *_: Any, **__: Any) -> int:
    width, height = image.size
    return width * height


class Call(NamedTuple):
    owner: Any
    name: str
    # It takes the call's arguments. For any that it does not cover it raises Declined, having
    # changed nothing, and the library then gives its own result or error.
    fast: Callable[..., Any]
    # From an RGB image of 23 by 19 pixels, it makes arguments on which both ways must agree.
    cases: Callable[[Image.Image], Iterable[tuple[Any, ...]]] = lambda rgb: ()
    # With fewer pixels to work on, Pillow is done before we have looked at the arguments.
    least_pixels: int = 0
    # It takes the call's arguments and counts those pixels. It may raise for unusual ones.
    pixels: Callable[..., int] = area


class _AsWritten(threading.local):
    """While this is entered, the libraries run as they were written on this thread."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


as_written = _AsWritten()


def content(result: Any) -> object:
    if isinstance(result, torch.Tensor):
        stored = result.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(result), result.dtype, result.shape, stored
    if isinstance(result, Image.Image):
        return result.mode, result.size, result.getpalette(), result.tobytes()
    return result


def _pieces(result: Any) -> Iterator[Any]:
    if isinstance(result, torch.Tensor):
        yield result.shape, result.stride()
        yield from map(content, result)
    elif isinstance(result, Image.Image):
        yield result.mode, result.size, result.getpalette(), result.info
        rows = _PIECE_PIXELS // result.width + 1
        for top in range(0, result.height, rows):
            strip = result.im.crop((0, top, result.width, min(top + rows, result.height)))
            yield (pillow_internals.derived(result, strip).tobytes(),)
    else:
        yield (result,)


def _summary(result: Any) -> list[Any]:
    """Stands for a result in a comparison. A check must not hold a large image several times."""
    return [
        [hashlib.sha256(part).digest() if type(part) is bytes else part for part in piece]
        for piece in _pieces(result)
    ]


@functools.cache
def _fixed_cases(call: Call) -> Callable[[], bool]:
    def agrees() -> bool:
        theirs = librarys_own(getattr(call.owner, call.name))
        for arguments in call.cases(traits.noise(23, 19)):
            with contextlib.suppress(Declined):  # It may not be for this build of Pillow.
                if _summary(call.fast(*arguments)) != _summary(theirs(*arguments)):
                    return False
        return True

    return agrees


def _knows_pillow() -> bool:
    return traits.pass_order() is not None


class Replacements:
    """Replaces calls for one pass of one shortcut."""

    def __init__(
        self, reporter: Reporter, obstacle: Callable[[], str | None] = lambda: None
    ) -> None:
        self.reporter, self._own_obstacle = reporter, obstacle
        self._watch: PatchWatch | None = None
        self._obstacle: str | None = None
        self._has_ended = False
        self._calls: list[Call] = []
        self._trusted: set[Callable[[], bool]] = set()

    @contextlib.contextmanager
    def of(self, calls: Iterable[Call]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for call in calls:
                self._calls.append(call)
                if not patched_method(call.owner, call.name):
                    stack.enter_context(replacing(call.owner, {call.name: self._replacement(call)}))
            # The user's code may keep a reference to one.
            stack.callback(setattr, self, "_has_ended", True)
            yield

    def may_run(self, agrees: Callable[[], bool]) -> bool:
        if self._has_ended or self.reporter.is_off or as_written.depth:
            return False
        # Not asked before the first image, so that a worker_init_fn has run.
        if self._watch is None or self._watch.has_changed():
            # The checks call these too, and would take a patch for another version of the library.
            watch = PatchWatch()
            found = [pillow_internals.patched_helper(watch), traits.patched_probe(watch)]
            found += [watch.patched(call.owner, call.name) for call in self._calls]
            self._obstacle, self._watch = next(filter(None, found), None), watch
        if obstacle := self._obstacle or self._own_obstacle():
            self.reporter.gave_way(obstacle)
            return False
        if agrees not in self._trusted:
            with as_written:
                if not all(passes_fixed_cases(it, self.reporter) for it in (_knows_pillow, agrees)):
                    return False
            self._trusted.add(agrees)
        return True

    def _replacement(self, call: Call) -> Callable[..., Any]:
        theirs, reporter = getattr(call.owner, call.name), self.reporter
        name, fast, agrees = call.name, call.fast, _fixed_cases(call)
        least_pixels, pixels = call.least_pixels, call.pixels

        @functools.wraps(theirs)
        def replacement(*arguments: Any, **named: Any) -> Any:
            try:
                is_small = least_pixels and pixels(*arguments, **named) < least_pixels
            except Exception:
                is_small = False
            if not is_small and self.may_run(agrees):
                try:
                    result = fast(*arguments, **named)
                except (Declined, _core.UnusualImage) as why:
                    reporter.gave_way(str(why) and f"{name} runs as written, since {why}")
                except TypeError as error:
                    if error.__traceback__ and error.__traceback__.tb_next:
                        raise
                    reporter.gave_way(f"{name} runs as written, since it is given other arguments")
                else:
                    if _checks_passed[name] >= CHECKED_CALLS:
                        reporter.used()
                        return result
                    with as_written, Listening(False):  # It is none of the dataset's doing.
                        result = _summary(result)  # Ours is freed before theirs is made.
                        return self._checked(name, result, theirs(*arguments, **named))
            return theirs(*arguments, **named)

        vars(replacement)["__prepare_scriptable__"] = lambda: theirs  # TorchScript asks for this.
        return replacement

    def _checked(self, name: str, our_summary: list[Any], theirs: Any) -> Any:
        if our_summary == _summary(theirs):
            _checks_passed[name] += 1
            self.reporter.used()
        else:
            self.reporter.differed("on your images")
        return theirs
