"""Hands the steps of a torchvision Compose before its first random one to the loader's cache.

Known steps on a JPEG are left to the extension, which keeps their pixels more cheaply.
"""

import pickle
from collections.abc import Callable
from typing import Any

from PIL import Image

from fastloader.contract.declined import Declined
from fastloader.readers.datasets.encoded_images import Undecoded
from fastloader.reuse.buffers import digest_buffer
from fastloader.shortcuts.images import checks
from fastloader.shortcuts.images.steps import Catalogue
from fastloader.shortcuts.keeping import beginnings
from fastloader.shortcuts.pillow import late


def run(
    catalogue: Catalogue, transforms: list[Any], value: Any, load: Callable[[Any], None]
) -> tuple[int, Any]:
    """Returns how many steps are done, and their result. `load` decodes an opened image."""
    if not (count := beginnings.fixed_count(transforms)):
        return 0, value
    known = len(catalogue.known_start(transforms[:count]))
    if type(value) is Undecoded:
        if known == count:
            return 0, value
        value = value.load()
    call = beginnings.Call(
        transforms, lambda start, end, it: checks.apply_all(transforms[start:end], it), value
    )
    if isinstance(value, Image.Image) and getattr(value, "tile", None):
        if not known:  # Such a step may have a use for an image that is only opened.
            return 0, value
        try:
            load(value)
        except Declined:
            return 0, value
    if isinstance(value, Image.Image) and late.is_late(value):
        if known == count or (file := late.file_of(value)) is None:
            return 0, value
        try:
            metadata = pickle.dumps((type(value).__name__, value.mode, value.info))
        except Exception:
            return 0, value
        known_as = repr((digest_buffer(file), digest_buffer(metadata))).encode()
        call = call._replace(file=known_as, least=known)
    return beginnings.run_fixed(call)
