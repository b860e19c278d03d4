"""What it takes for Lightning's ordinary checkpoint to restore a loader exactly.

Lightning's fit loop saves and loads any loader that has a `state_dict`, but it:
- never reads past the length and may cut an epoch short, so the loader cannot tell an epoch's end;
- may hold batches that it has not trained on;
- does not load the state at all after a finished epoch;
- makes the first iterator of a resumed fit before it calls `set_epoch`;
- keeps no random state, though `shuffle=True` draws from the global generator.

Its counters settle all of these. It offers a loader no way to them, so the loop is found among the
callers. Lightning is never imported here.
"""

import sys
from collections import deque
from typing import Any

from torch.utils.data import DataLoader

from fastloader.callers import callers
from fastloader.epoch import checkpoint, resume
from fastloader.epoch.checkpoint import State
from fastloader.epoch.progress import Progress

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = tuple(f"{package}.loops." for package in _PACKAGES)
_MAX_CALLERS = 20
_MAX_UNUSED = 2  # One prefetched from an unsized loader, and one whose step has not ended.


def calling_loop() -> Any:
    """The fit loop, if it is handling its training data and not, say, running a user's hook."""
    if not any(package in sys.modules for package in _PACKAGES):
        return None
    for module, frame in callers(_MAX_CALLERS):
        if module.endswith(".trainer.call"):
            return None
        if module.startswith(_LOOPS) and not module.endswith(".fetchers"):
            is_training = module.endswith((".fit_loop", ".training_epoch_loop"))
            return frame.f_locals["self"].trainer.fit_loop if is_training else None
    return None


def replaced_iterators() -> list[Any]:
    """Those that Lightning will drop, perhaps half read, once it has the one now being made."""
    if any(package in sys.modules for package in _PACKAGES):
        for module, frame in callers(_MAX_CALLERS):
            if module.startswith(_LOOPS) and module.endswith(".fetchers"):
                combined = getattr(frame.f_locals.get("self"), "_combined_loader", None)
                old = getattr(getattr(combined, "_iterator", None), "iterators", ())
                return list(old) if frame.f_code.co_name == "__iter__" else []
    return []


def new_trail() -> "deque[Progress] | None":
    return deque(maxlen=_MAX_UNUSED) if calling_loop() else None


def save(fit_loop: Any, loader: DataLoader, progress: Progress | None) -> State:
    batches = fit_loop.epoch_loop.batch_progress.total
    unused = len(getattr(fit_loop._data_fetcher, "batches", ()))
    unused += batches.ready > batches.processed
    if unused and progress and progress.trail:
        progress = progress.trail[-min(unused, len(progress.trail))]
    return checkpoint.save(loader, progress, with_next_pass=True)


def _new_epoch(fit_loop: Any) -> int | None:
    """The epoch that the resumed loop will begin with its first iterator, if it will begin one."""
    epochs, batches = fit_loop.epoch_progress.current, fit_loop.epoch_loop.batch_progress
    if not fit_loop.restarting:
        return int(epochs.processed)
    total = batches.total
    if batches.is_last_batch and total.completed < total.processed == total.ready:
        return int(epochs.started)  # Saved by on_train_batch_end of the last batch.
    return None


def load(fit_loop: Any, loader: DataLoader, state: State) -> resume.Resume | None:
    batches = fit_loop.epoch_loop.batch_progress
    ends_pass = None
    if (epoch := _new_epoch(fit_loop)) is not None:
        ends_pass = "now"
    elif batches.is_last_batch and batches.total.processed == batches.total.ready:
        ends_pass = "empty"  # The loop will wind that epoch up, and then make another iterator.
    loaded = resume.load(loader, state, sets_globals=True, ends_pass=ends_pass)
    samplers: list[Any] = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    for sampler in samplers:
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    return loaded


def before_iter(loader: Any) -> None:
    """Load the state that the loop has read from its checkpoint and passed over."""
    fit_loop = calling_loop()
    states = getattr(fit_loop, "_combined_loader_states_to_load", None)
    if not states or fit_loop.restarting:
        return
    stateful = [each for each in fit_loop._combined_loader.flattened if hasattr(each, "state_dict")]
    if len(stateful) == len(states):
        for index, each in enumerate(stateful):
            if each is loader and states[index] is not None:
                loader.load_state_dict(states[index])
                states[index] = None
