"""What Keras is about to ask for, read from its frames."""

import sys
from collections.abc import Sequence
from typing import Any

from fastloader.compat.checks import Unexpected, give_way
from fastloader.compat.frames import callers

_EPOCHS = "keras.src.trainers.epoch_iterator"
_MAX_CALLERS = 6


def is_making_spare_iterator() -> bool:
    """Keras ends each epoch by making an iterator, which it replaces unread in the next.

    A wrong answer only has the workers begin earlier or later.
    """
    for module, frame in callers(_MAX_CALLERS, counts_ours=False):
        if module == _EPOCHS and frame.f_code.co_name == "_enumerate_iterator":
            names = frame.f_locals
            return "step" in names and getattr(names.get("self"), "steps_per_epoch", 0) is None
    return False


def foresee(index: int) -> Sequence[int] | None:
    """For a PyDataset's `__getitem__`: the indices that Keras will ask for, from this one on.

    None if it is not in such a loop. The caller checks each index as it comes.
    """
    for module, frame in callers(2):
        name = frame.f_code.co_name
        if not module.startswith("keras.") or "generator" not in name:
            continue
        names = frame.f_locals
        step = getattr(names.get("self"), "_num_data_shards", 1)
        if name == "_infinite_generator":
            return range(index, sys.maxsize, step)
        if isinstance(order := names.get("indices"), list | range) and index in order:
            return order[order.index(index) :: step]
        note_unknown_order()
    return None


def note_unknown_order() -> None:
    cause = Unexpected("the order in which it reads a PyDataset cannot be told")
    give_way("Keras", cause, "batches are loaded one by one, without workers")


def workers_of(dataset: Any) -> int:
    """Keras lets a subclass skip `super().__init__()`, and then its property warns."""
    return int(getattr(dataset, "_workers", 1))
