"""The counters of Lightning's fit loop. It offers a loader no way to them, so the loop is found
among the callers, and read in one go. A loop that cannot be read counts as none."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastloader.compat.checks import give_way
from fastloader.compat.frames import callers

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = tuple(f"{package}.loops." for package in PACKAGES)
_MAX_CALLERS = 24
_CONSEQUENCE = "a resumed fit may repeat or skip batches, or shuffle otherwise"

# Where its wrappers keep a sampler. One that is missed shows when its order is checked on resuming.
WRAPPED_SAMPLER = "_sampler"

# How the loop has resumed in past releases. `.ci/versions` runs both sides of each.
_RESUMES_MID_EPOCH_FROM = (2, 5, 0)
_ITERATES_ONCE_FROM = (2, 5, 3)


@dataclass(frozen=True)
class Fit:
    """The loop, as it is while it calls the loader."""

    is_restarting: bool  # False when it resumes after a finished epoch.
    epochs_started: int
    epochs_processed: int
    batches_ready: int  # Over all epochs, as are the next two.
    batches_processed: int
    batches_completed: int
    is_last_batch: bool
    batches_prefetched: int
    release: tuple[int, ...]
    _loop: Any
    _states_to_load: list[Any]
    loaders: list[Any]

    @property
    def is_in_batch_end(self) -> bool:
        """Tells whether `on_train_batch_end` is running, or was when the checkpoint was saved."""
        return self.batches_completed < self.batches_processed == self.batches_ready

    @property
    def will_replace_first_iterator(self) -> bool:
        is_later_epoch = self.epochs_processed > 0 and not self.is_restarting
        return is_later_epoch and self.release < _ITERATES_ONCE_FROM

    @property
    def counts_saved_batch(self) -> bool:
        """Whether the batch in whose `on_train_batch_end` a checkpoint was saved counts as done."""
        return self.release >= _RESUMES_MID_EPOCH_FROM

    def due_validation_loaders(self) -> list[Any]:
        """Those that the loop is about to iterate."""
        try:
            epochs = self._loop.epoch_loop
            is_due = self.is_in_batch_end and epochs._should_check_val_fx(self._loop._data_fetcher)
            return _members_of(epochs.val_loop._combined_loader) if is_due else []
        except Exception as error:
            give_way("Lightning", error, _CONSEQUENCE)
            return []

    def take_unloaded_states(self, is_wanted: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
        """Loaders, each with what the loop has read for it from its checkpoint and passed over."""
        states, taken = self._states_to_load, []
        stateful = [each for each in self.loaders if hasattr(each, "state_dict")]
        if not self.is_restarting and len(stateful) == len(states):
            for place, loader in enumerate(stateful):
                if is_wanted(loader) and states[place] is not None:
                    taken.append((loader, states[place]))
                    states[place] = None
        return taken


def _members_of(combined: Any) -> list[Any]:
    return [] if combined is None else list(combined.flattened)


def calling_fit() -> Fit | None:
    """The fit loop, if it is handling its training data and not, say, running a user's hook."""
    handles_states = False
    for module, frame in callers(_MAX_CALLERS, counts_ours=False):
        if module.endswith(".trainer.call"):
            break
        if module.endswith(".utilities.combined_loader"):
            handles_states |= "state_dict" in frame.f_code.co_name
        if module.startswith(_LOOPS) and module.endswith((".fit_loop", ".training_epoch_loop")):
            try:
                return _read(frame.f_locals["self"].trainer.fit_loop, module.partition(".")[0])
            except Exception as error:
                give_way("Lightning", error, _CONSEQUENCE)
                return None
        if module.startswith(_LOOPS) and not module.endswith(".fetchers"):
            break
    if handles_states and any(module.startswith(_LOOPS) for module, _ in callers(_MAX_CALLERS)):
        warn_of_inexact_resume("its fit loop is not among the callers")
    return None


def _read(loop: Any, package: str) -> Fit:
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    return Fit(
        bool(loop.restarting),
        int(epochs.started),
        int(epochs.processed),
        int(batches.total.ready),
        int(batches.total.processed),
        int(batches.total.completed),
        bool(batches.is_last_batch),
        len(getattr(loop._data_fetcher, "batches", ())),
        tuple(map(int, re.findall(r"\d+", sys.modules[package].__version__)[:3])),
        loop,
        loop._combined_loader_states_to_load,
        _members_of(loop._combined_loader),
    )


def warn_of_inexact_resume(cause: str) -> None:
    give_way("Lightning", cause, _CONSEQUENCE)


def replaced_iterators() -> list[Any]:
    """Those that Lightning will drop, perhaps half read, once it has the one now being made.

    One that is missed keeps its workers a moment longer, so a second set is started.
    """
    for module, frame in callers(_MAX_CALLERS, counts_ours=False):
        if module.startswith(_LOOPS) and module.endswith(".fetchers"):
            combined = getattr(frame.f_locals.get("self"), "_combined_loader", None)
            old = getattr(getattr(combined, "_iterator", None), "iterators", ())
            return list(old) if frame.f_code.co_name == "__iter__" else []
    return []
