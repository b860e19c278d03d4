"""Keeps the pixels that Pillow's decoders give, where the shortcut for Pillow does not decode.

Pillow's own code still reads the file, so the image ends up with all its metadata. A decoder that
is given the same bytes as before answers as it did then, and sets the pixels at the end.
"""

import contextlib
import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from fastloader.compat import pillow_internals
from fastloader.compat.checks import patched_method
from fastloader.compat.pillow_internals import MAKE_DECODER
from fastloader.reuse.buffers import digest_buffer
from fastloader.shortcuts.decision import replacing
from fastloader.shortcuts.keeping.current import current
from fastloader.shortcuts.keeping.keeper import MISSING, Keeper, Place
from fastloader.shortcuts.pillow.replacements import as_written

_KEPT = ("zip", "jpeg")  # The first is PNG's. Most others read the file themselves.


class _Replaying:
    def __init__(self, real: Any, keeper: Keeper, name: str, make_decoder: Any) -> None:
        self._real, self._keeper, self._name, self._make_decoder = real, keeper, name, make_decoder
        self._core: Any = None  # It is None if the image is not to be kept.
        self._kept: Any = MISSING
        self._unfed: list[bytes] = []
        self._answers: list[tuple[object, tuple[int, int]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def setimage(self, core: Any, extents: Any = None) -> None:
        self._real.setimage(core, *[extents] if extents else [])
        if not extents or tuple(extents) == (0, 0, *core.size):
            self._core = core

    def decode(self, data: Any) -> tuple[int, int]:
        if self._core is None or type(data) is not bytes:
            self._catch_up()
            return self._real.decode(data)
        digest = digest_buffer(data)
        if not (self._answers or self._unfed):
            name = ascii((self._name, self._core.mode, self._core.size, digest)).encode()
            self._place = Place(self._keeper.own_group(), name)
            self._kept, _ = self._keeper.find(self._place)
        if self._kept is MISSING:
            self._answers.append((digest, answer := self._real.decode(data)))
            if answer[0] < 0 <= answer[1]:
                self._store()
            return answer
        answers, pixels = self._kept
        expected, answer = answers[len(self._unfed)]
        if digest != expected:  # It is another file with the same beginning.
            self._core = None
            return self.decode(data)
        self._unfed.append(data)
        if answer[0] < 0:
            raw = self._make_decoder(self._core.mode, "raw", self._core.mode)
            raw.setimage(self._core, (0, 0, *self._core.size))
            raw.decode(pixels)
            self._unfed, self._core = [], None
        return answer

    def cleanup(self) -> None:
        self._catch_up()  # The file may have been cut short.
        self._real.cleanup()

    def _catch_up(self) -> None:
        unfed, self._unfed, self._core = self._unfed, [], None
        for data in unfed:
            self._real.decode(data)

    def _store(self) -> None:
        pixels = pillow_internals.bytes_of(self._core)
        entry = self._answers, np.frombuffer(pixels, np.uint8)
        self._keeper.pack_and_put(self._place, entry, perf_counter(), "an image")


@contextlib.contextmanager
def patched() -> Iterator[None]:
    theirs: Any = getattr(Image, MAKE_DECODER, None)
    if theirs is None or patched_method(Image, MAKE_DECODER):
        yield
        return

    @functools.wraps(theirs)
    def make_decoder(mode: Any, decoder_name: Any, *rest: Any, **named: Any) -> Any:
        real, keeper = theirs(mode, decoder_name, *rest, **named), current.keeper
        is_kept = decoder_name in _KEPT and decoder_name not in Image.DECODERS
        if keeper is None or as_written.depth or not is_kept:
            return real
        return _Replaying(real, keeper, ascii((mode, decoder_name, rest, named)), theirs)

    with replacing(Image, {MAKE_DECODER: make_decoder}):
        yield
