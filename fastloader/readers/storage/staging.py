"""Sets up the files in which csrc/storage/staging.h keeps blocks."""

import contextlib
import errno
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from fastloader import _core, system
from fastloader.contract.pickles import storable

# The name holds the version of the format.
_FOLDER_NAME = "fastloader-staging-1"
_MIN_DISK_BYTES = 64 << 10
_MIN_INDEX_BYTES = 8 << 10
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@storable
class Staging:
    """`core` is None where nothing can be staged."""

    def __init__(self, directory: Path, disk_bytes: int | None) -> None:
        self._arguments = directory, disk_bytes
        self._folder = directory.absolute() / _FOLDER_NAME
        self._has_warned = False
        self.core: _core.Staging | None = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            limit_bytes = self._half_of_free_bytes() if disk_bytes is None else disk_bytes
            if limit_bytes >= _MIN_DISK_BYTES:
                self.core = self._open(limit_bytes)
        except OSError as error:
            if error.errno not in (*_NO_ROOM, errno.ELOOP):
                message = f"Cannot stage files in Cache(directory={str(directory)!r})"
                raise OSError(error.errno, f"{message}: {error.strerror}") from None
            self._warn(error.errno)

    def __reduce__(self) -> tuple[Any, ...]:
        return Staging, self._arguments

    def is_in_place(self) -> bool:
        return (self._folder / "blocks").exists()

    def warn_if_failing(self) -> None:
        if self.core is not None and self.core.last_error:
            self._warn(self.core.last_error)

    def _warn(self, error_number: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            is_link = error_number == errno.ELOOP
            cause = "a link stands in place of a file" if is_link else os.strerror(error_number)
            warnings.warn(
                f"Cannot stage more in {str(self._folder)!r}: {cause}. "
                "Reading goes on from the source.",
                stacklevel=1,
            )

    def _half_of_free_bytes(self) -> int:
        blocks = self._folder / "blocks"
        staged_bytes = blocks.stat().st_size if blocks.exists() else 0
        return (shutil.disk_usage(self._folder).free + staged_bytes) // 2

    def _open(self, limit_bytes: int) -> _core.Staging:
        with contextlib.ExitStack() as files:

            def open_own(name: str) -> int:
                """Whoever left a link in the folder must not have its target spoilt."""
                number = system.open_unless_link(str(self._folder / name))
                files.callback(os.close, number)
                return number

            index, blocks = open_own("index"), open_own("blocks")
            # Four slots for each full block. As a power of two it is the same for two jobs that
            # start at once with nearly the same limit. A new size loses what is staged, so one
            # that is about right stays.
            wanted_bytes = max(_MIN_INDEX_BYTES, 1 << (limit_bytes // 256).bit_length())
            index_bytes = os.fstat(index).st_size
            if not max(_MIN_INDEX_BYTES, wanted_bytes // 4) <= index_bytes <= wanted_bytes * 4:
                index_bytes = wanted_bytes
                system.resize_file(index, index_bytes)
            # The file system rounds each file up to a page, and the folder takes one.
            ring_bytes = (limit_bytes - index_bytes - 8192) // 4096 * 4096
            if os.fstat(blocks).st_size > ring_bytes:
                system.resize_file(blocks, ring_bytes)
            handles = system.handle_of(index), system.handle_of(blocks)
            return _core.Staging(os.fsencode(self._folder), handles[0], handles[1], ring_bytes)
