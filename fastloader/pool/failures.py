"""An exception from the user's code: a note of the sample, and its way out of a worker.

The note is in `__notes__`, which tracebacks show from Python 3.11 on. The message stays torch's.
"""

import contextlib
import reprlib
import sys
from typing import Any, NoReturn

from fastloader.compat import torch_internals

_OPENING = "The DataLoader was "

short = reprlib.Repr()
short.maxlist = short.maxtuple = 64
short.maxstring = short.maxother = 200


def note_indices(
    error: Exception, doing: str, indices: Any, is_batch: bool, place: int | None = None
) -> None:
    """`place` is that of the sample in its batch, if one sample is to blame."""
    with contextlib.suppress(Exception):  # An index can be anything, and so can an exception.
        if place is not None:
            indices, is_batch = list(indices)[place], False
        what = "the samples at indices" if is_batch else "the sample at index"
        plain = indices.tolist() if hasattr(indices, "tolist") else indices
        _add_note(error, f"{_OPENING}{doing} {what} {short.repr(plain)}.")


def note_stream(error: Exception, number: int, counts_from_start: bool) -> None:
    since = "" if counts_from_start else ", counted from the checkpoint"
    with contextlib.suppress(Exception):
        _add_note(error, f"{_OPENING}loading the sample at index {number} of the stream{since}.")


def _add_note(error: BaseException, note: str) -> None:
    _take_note(error)  # A dataset may raise one object again and again.
    vars(error).setdefault("__notes__", []).append(note)


def _take_note(error: BaseException) -> str | None:
    notes = vars(error).get("__notes__")
    for note in notes if type(notes) is list else ():
        if isinstance(note, str) and note.startswith(_OPENING):
            notes.remove(note)  # type: ignore[union-attr]
            return note
    return None


class Failure:
    """The exception that is being handled, to be raised on the consumer's thread as torch would."""

    def __init__(self, where: str) -> None:
        kind, error, traceback = sys.exc_info()
        assert error is not None
        self._note = _take_note(error)
        self.wrapper = torch_internals.ExceptionWrapper((kind, error, traceback), where=where)

    def reraise(self) -> NoReturn:
        try:
            self.wrapper.reraise()
        except BaseException as error:
            if self._note:
                _add_note(error, self._note)
            raise
        raise AssertionError("torch's wrapper raised nothing")
