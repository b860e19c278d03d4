"""Applies a torchvision transform to a field of image files."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_LIBRARIES = ("torchvision.transforms.", "timm.data.")


class Undecoded(NamedTuple):
    """Holds an image file, which a shortcut may decode only in part."""

    read: Callable[[], bytes]
    load: Callable[[], Any]


class _Shortcut(threading.local):
    apply: Callable[[Any, Any], Any] | None = None


_shortcut = _Shortcut()


@contextlib.contextmanager
def applying(apply: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Meanwhile this thread's transforms go through `apply(transform, image or Undecoded)`."""
    before, _shortcut.apply = _shortcut.apply, apply
    try:
        yield
    finally:
        _shortcut.apply = before


def is_image_transform(transform: Any) -> bool:
    return callable(transform) and any(
        str(kind.__module__).startswith(_LIBRARIES) for kind in type(transform).__mro__
    )


def starts_with_image(transform: Any) -> bool:
    """Is true if it cannot take bytes. The user's own first step may decode them."""
    while is_image_transform(transform) and (steps := getattr(transform, "transforms", None)):
        transform = steps[0]
    kind = type(transform)
    return str(kind.__module__).startswith(_LIBRARIES) and kind.__name__ != "Lambda"


def as_file(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8:
        return value.tobytes()
    found = f"an array of {value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else ""
    raise TypeError(f"it holds {found or type(value).__name__}, not the bytes of an image file")


def load_rgb(file: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(file)).convert("RGB")


class OnImage(NamedTuple):
    """Applies `transform` to the image in a field."""

    transform: Any
    field: Any

    def __call__(self, value: Any, name_sample: Callable[[], str]) -> Any:
        read, load = self._ways_to(value)

        def load_or_blame() -> Any:
            try:
                return load()
            except Exception as error:  # It stays Pillow's, which knows no name for the file.
                note = f"The image is in field {self.field!r} of {name_sample()}."
                vars(error).setdefault("__notes__", []).append(note)
                raise

        if _shortcut.apply is None:
            return self.transform(load_or_blame())
        image = Undecoded(read, load_or_blame) if read else load_or_blame()
        return _shortcut.apply(self.transform, image)

    def _ways_to(self, value: Any) -> tuple[Callable[[], bytes] | None, Callable[[], Any]]:
        from PIL import Image

        if isinstance(value, Image.Image):  # An MDS column gives this, still undecoded.
            opened = getattr(value, "fp", None)
            return getattr(opened, "getvalue", None), lambda: value.convert("RGB")
        try:
            file = as_file(value)
        except TypeError as error:
            raise TypeError(
                f"transform has an image transform for field {self.field!r}, but {error}."
            ) from None
        return lambda: file, lambda: load_rgb(file)
