"""Describes an image as a source of pixels and the moves that are still to be made on them."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

from PIL import Image

from fastloader import _core
from fastloader._core import Moves
from fastloader.compat import pillow_internals
from fastloader.shortcuts.keeping.current import current
from fastloader.shortcuts.pillow import traits


def left_to_pillow(cause: object) -> str:
    return f"Pillow decodes a file, since {cause}"


class Jpeg:
    """Holds a file whose decoding cannot fail, and decodes a part of it, or all, as needed."""

    held_bytes: ClassVar = [0]  # It counts what all that are alive hold.
    # Recipes with several views use each file several times. One decoding then serves them all.
    _was_last_reused: ClassVar = [False]

    def __init__(self, file: bytes, gave_way: Callable[[str], None]) -> None:
        """Raises UnusualImage for a file that Pillow must load itself."""
        self._gave_way = gave_way
        self.fixed_steps: Hashable = None  # It names a recipe's, if the next use begins with some.
        self.file, self._uses, self._size_bytes = file, 0, 0
        self.images: list[weakref.ref[Image.Image]] = []  # These have been late with it.
        # Threads change these two without a lock: its pixels if they are kept, and who reads those.
        self._kept: dict[str, Any] = {}
        self._readers: list[None] = []
        if (libjpeg := traits.libjpeg()) is None:
            raise _core.UnusualImage("this Pillow has no libjpeg-turbo that we can use")
        self._parts = _core.JpegFile(file, libjpeg, traits.most_pixels())
        self.mode, self.size = "L" if self._parts.is_grey else "RGB", self._parts.size
        self._hold(len(file))
        if self._parts.has_several_scans:  # Any of them may be faulty, so all are decoded now.
            try:
                self._keep_whole()
            except (OSError, ValueError):
                raise _core.UnusualImage("libjpeg finds fault with it") from None

    def __del__(self) -> None:
        self._hold(-self._size_bytes)

    def _hold(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        self.held_bytes[0] += size_bytes

    def _to_decode(self, fixed_steps: Hashable = None) -> _core.JpegFile:
        """Gives the file, which takes its pixels from the loader's cache if there is one."""
        if (keeper := current.keeper) is None:
            return self._parts
        keeper.reporter.used()
        return self._parts.on_shelf(keeper.shelf, keeper.own_group(fixed_steps))

    def _decode_whole(self) -> Any:
        if not self._parts.has_several_scans:
            try:
                self._to_decode().decode_into(
                    core := pillow_internals.new_core(self.mode, self.size)
                )
                return core
            except _core.UnusualImage as unusual:  # Pillow passes over libjpeg's warnings.
                self._gave_way(left_to_pillow(unusual))
        return Image.frombytes(self.mode, self.size, self.file, "jpeg", self.mode, "").im

    def _whole_bytes(self) -> int:
        return self.size[0] * self.size[1] * (1 if self.mode == "L" else 4)

    def _keep_whole(self) -> Any:
        if (whole := self._kept.get("whole")) is None:
            whole = self._kept["whole"] = self._decode_whole()
            self._hold(self._whole_bytes())
        return whole

    def _count_use(self) -> bool:
        """Returns whether it is likely to be the only one."""
        self._uses += 1
        expects_more, self._was_last_reused[0] = self._was_last_reused[0], self._uses > 1
        return not self._kept and self._uses == 1 and not expects_more

    def expect_more(self) -> None:
        self._uses += 1

    def _read_whole(self, read: Callable[[Any], Any]) -> Any:
        self._readers.append(None)
        try:
            return read(self._keep_whole())
        finally:
            self._readers.pop()

    def use(self, render: Callable[[Any], None]) -> None:
        fixed_steps, self.fixed_steps = self.fixed_steps, None
        if self._count_use() or (current.keeper and fixed_steps and not self._kept):
            with contextlib.suppress(_core.UnusualImage):
                return render(self._to_decode(fixed_steps))
        self._read_whole(render)

    def own_core(self, is_shared: bool = False) -> Any:
        """Gives all its pixels, in a core that the caller may change.

        Unless others are known to need them later, it keeps no copy.
        """
        if not self._count_use() and is_shared:
            return self._read_whole(lambda whole: whole.copy())
        if (whole := self._kept.pop("whole", None)) is None:
            return self._decode_whole()
        self._hold(-self._whole_bytes())
        return whole.copy() if self._readers else whole


class Picture(NamedTuple):
    # If it is an image's core, it must be rendered before the user's code can change that.
    source: Jpeg | Any
    mode: str
    moves: Moves

    @classmethod
    def of(cls, source: Jpeg | Any) -> "Picture":
        return cls(source, source.mode, Moves(*source.size))

    @property
    def size(self) -> tuple[int, int]:
        return self.moves.size

    @property
    def is_whole(self) -> bool:
        return type(self.source) is Jpeg and not self.moves and self.mode == self.source.mode

    def moved(self, moves: Moves) -> "Picture":
        return Picture(self.source, self.mode, moves)

    def render(self, into: Callable[[Moves, Any], None]) -> None:
        """Calls `into` with the moves and something that the extension can make them on."""
        if type(self.source) is Jpeg:
            self.source.use(lambda pixels: into(self.moves, pixels))
        else:
            into(self.moves, self.source)

    def new_core(self) -> Any:
        if self.is_whole:
            return self.source.own_core()
        core = pillow_internals.new_core(self.mode, self.size)
        self.render(lambda moves, pixels: _core.render_image(moves, pixels, core))
        return core
