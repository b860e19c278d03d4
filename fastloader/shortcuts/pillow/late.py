"""Lets an image of Pillow's own class hold a Picture, until its pixels are first asked for.

A late image lacks the attribute for its core. `Settling` stands behind that attribute in the class,
so whoever asks for it, in any way, gets a real core, and the image is an ordinary one from then on.

A late image must cost no more than Pillow's would have. So it settles when a second image is made
from it, when many moves wait, when late images hold too much, and when the pass ends.
"""

import io
import weakref
from collections.abc import Callable
from typing import Any

from PIL import Image

from fastloader.compat import pillow_internals
from fastloader.compat.pillow_internals import CORE
from fastloader.shortcuts.pillow.pictures import Jpeg, Picture

_PICTURE, _IS_USED, _ACCESS = "_fastloader_picture", "_fastloader_is_used", "_fastloader_access"
_MOST_HELD_BYTES = 32 << 20
_MOST_METADATA_BYTES = 1 << 20
# Each image of a chain repeats the moves of those before it. A crop or a resize counts as two.
_MOST_MOVES = 6

# By id and oldest first, since images cannot be hashed.
_images: dict[int, weakref.ref[Image.Image]] = {}


def _live_access(image: Image.Image) -> "LateAccess | None":
    return (found := vars(image).get(_ACCESS)) and found()


def _new_core(image: Image.Image, picture: Picture) -> Any:
    """Takes the file's decoded pixels without a copy, unless another late image stands for them."""
    if not picture.is_whole:
        return picture.new_core()
    is_shared = False
    for other in [found() for found in picture.source.images]:
        if other is not None and other is not image and is_late(other):
            if vars(other).get(_PICTURE, picture).is_whole:
                is_shared = True
            else:
                picture.source.expect_more()
                _settle(other)
    return picture.source.own_core(is_shared)


def _settle(image: Image.Image) -> None:
    state = vars(image)
    if (picture := state.get(_PICTURE)) is not None:
        access, core = _live_access(image), state.get(CORE)
        if core is None:
            core = state.setdefault(CORE, _new_core(image, picture))  # A thread may be quicker.
        if access is not None:
            # Closing an image assigns something else, and an access outlives that.
            access.bind(core if hasattr(type(core), "pixel_access") else _new_core(image, picture))
        for name in (_PICTURE, _IS_USED, _ACCESS):
            state.pop(name, None)
        _images.pop(id(image), None)


class Settling:
    def __get__(self, image: Image.Image | None, kind: type) -> Any:
        if image is None:
            return self
        _settle(image)
        if CORE not in vars(image):
            raise AttributeError(CORE)
        return vars(image)[CORE]


def settle_oldest(down_to_bytes: int = -1) -> None:
    while Jpeg.held_bytes[0] > down_to_bytes and _images:
        for key in list(_images)[:16]:
            if (found := _images.pop(key, None)) and (image := found()) is not None:
                _settle(image)


def is_late(image: Image.Image) -> bool:
    state = vars(image)
    return _PICTURE in state and CORE not in state


def _make_late(image: Image.Image, picture: Picture) -> Image.Image:
    state, key = vars(image), id(image)
    state[_PICTURE] = picture
    del state[CORE]
    _images[key] = weakref.ref(image, lambda _, forget=_images.pop: forget(key, None))  # type: ignore[misc]
    picture.source.images.append(weakref.ref(image))
    if Jpeg.held_bytes[0] > _MOST_HELD_BYTES:
        settle_oldest(_MOST_HELD_BYTES)
    return image


def waiting_picture(image: Image.Image) -> Picture | None:
    """Gives the picture of a late image, the first time that it is asked for."""
    state = vars(image)
    if CORE in state or _IS_USED in state:
        return None
    state[_IS_USED] = True
    picture = state.get(_PICTURE)
    return picture if picture and len(picture.moves) < _MOST_MOVES else None


def file_of(image: Image.Image) -> bytes | None:
    """Gives the JPEG that a late image stands for, if none of its pixels has been moved."""
    picture = vars(image).get(_PICTURE) if is_late(image) else None
    return picture.source.file if picture and not picture.moves else None


def picture_of(image: Image.Image) -> Picture:
    """The image must have been loaded."""
    return waiting_picture(image) or Picture.of(image.im)


def derived(image: Image.Image, picture: Picture) -> Image.Image:
    """Gives the result of an operation on `image`, which is late if its source cannot change."""
    if type(picture.source) is not Jpeg:
        return pillow_internals.derived(image, picture.new_core())
    return _make_late(pillow_internals.derived(image, picture), picture)


def load(image: Any, gave_way: Callable[[str], None]) -> None:
    """Reads an opened JPEG's file, and makes the image late. It may raise UnusualImage."""
    # A JPEG may be only the start of a large file.
    most_bytes = 4 * image.width * image.height + _MOST_METADATA_BYTES
    image.fp.seek(0)
    blocks = [image.fp.read(_MOST_METADATA_BYTES)]
    if len(blocks[0]) == _MOST_METADATA_BYTES:
        blocks.append(image.fp.read(most_bytes))
    jpeg = Jpeg(b"".join(blocks), gave_way)
    if (jpeg.mode, jpeg.size) == (image.mode, image.size):
        pillow_internals.finish_loading(image)
        _make_late(image, Picture.of(jpeg))


def may_load(image: Any) -> bool:
    is_plain_jpeg = type(image) is pillow_internals.JpegImageFile and image.mode in ("RGB", "L")
    return (
        is_plain_jpeg and isinstance(image.fp, io.IOBase) and pillow_internals.is_as_opened(image)
    )


class _Access:
    """Holds the methods of a real one in slots, so that a loop over pixels runs no Python."""

    __slots__ = ("__getitem__", "__setitem__", "__weakref__", "_image", "_real")
    _image: Image.Image
    _real: Any

    def bind(self: Any, core: Any) -> None:
        self._real = real = core.pixel_access(0)
        for name in ("__getitem__", "__setitem__"):  # First, since another thread may be looking.
            vars(_Access)[name].__set__(self, getattr(real, name))
        self.__class__ = _Access

    def _settled(self) -> Any:
        _settle(self._image)
        if type(self) is LateAccess:  # Another thread settled the image as this was being made.
            self.bind(self._image.im)
        return self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._settled(), name)


class LateAccess(_Access):
    """Stands for what `load` returns. Nearly every caller drops that, and must not pay for it."""

    __slots__ = ()

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getitem__(self, place: Any) -> Any:
        return self._settled()[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        self._settled()[place] = colour


def access_to(image: Image.Image) -> LateAccess:
    if (access := _live_access(image)) is None:
        vars(image)[_ACCESS] = weakref.ref(access := LateAccess(image))
    return access
