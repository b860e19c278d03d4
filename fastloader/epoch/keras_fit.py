"""Keras ends each epoch by making an iterator, which it replaces unread at the next one's start."""

import sys

from fastloader.callers import callers

_EPOCHS = "keras.src.trainers.epoch_iterator"
_MAX_CALLERS = 10


def is_making_spare_iterator() -> bool:
    if _EPOCHS not in sys.modules:
        return False
    for module, frame in callers(_MAX_CALLERS):
        if module == _EPOCHS and frame.f_code.co_name == "_enumerate_iterator":
            names = frame.f_locals
            return "step" in names and getattr(names.get("self"), "steps_per_epoch", 0) is None
    return False
