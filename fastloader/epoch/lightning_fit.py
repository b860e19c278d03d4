"""What it takes for Lightning's ordinary checkpoint to restore a loader exactly.

Lightning's fit loop saves and loads any loader that has a `state_dict`, but it:
- never reads past the length and may cut an epoch short, so the loader cannot tell an epoch's end;
- may hold batches that it has not trained on;
- does not load the state at all after a finished epoch;
- makes the first iterator of a resumed fit before it calls `set_epoch`, and may replace it unread;
- keeps no random state, though `shuffle=True` draws from the global generator;
- skips a validation that was due, whose loaders would have drawn from that generator too.

Its counters settle all of these.
"""

from collections import deque
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from fastloader.compat import torch_internals
from fastloader.compat.lightning_internals import Fit, calling_fit
from fastloader.epoch import chance, checkpoint, resume
from fastloader.epoch.checkpoint import State
from fastloader.epoch.progress import Progress

_MAX_UNUSED = 2  # One prefetched from an unsized loader, and one whose step has not ended.


def new_trail() -> "deque[Progress] | None":
    return deque(maxlen=_MAX_UNUSED) if calling_fit() else None


def save(fit: Fit, loader: DataLoader, progress: Progress | None) -> State:
    unused = fit.batches_prefetched + (fit.batches_ready > fit.batches_processed)
    if unused and progress and progress.trail:
        progress = progress.trail[-min(unused, len(progress.trail))]
    state = checkpoint.save(loader, progress, with_next_pass=True)
    if draws := sum(map(_seeds_drawn_by_a_pass, fit.due_validation_loaders())):
        state["validation_draws"] = draws
    return state


def _seeds_drawn_by_a_pass(loader: Any) -> int:
    """From torch's global generator."""
    if not isinstance(loader, DataLoader):
        return 0
    has_workers = getattr(loader, torch_internals.PERSISTENT_ITERATOR, None) is not None
    shuffles = [it for it in chance.sampler_chain(loader) if isinstance(it, RandomSampler)]
    return (loader.generator is None and not has_workers) + sum(
        sampler.generator is None for sampler in shuffles
    )


def _new_epoch(fit: Fit) -> int | None:
    """The epoch that the resumed loop will begin with its first iterator, if it will begin one."""
    if not fit.is_restarting:
        return fit.epochs_processed
    if fit.is_last_batch and fit.is_in_batch_end and fit.skips_due_validation:
        return fit.epochs_started
    return None


def load(fit: Fit, loader: DataLoader, state: State) -> resume.Resume | None:
    ends_pass = None
    if (epoch := _new_epoch(fit)) is not None:
        ends_pass = "empty" if fit.will_replace_first_iterator else "now"
    elif fit.is_last_batch and fit.batches_processed == fit.batches_ready:
        ends_pass = "empty"  # The loop will wind that epoch up, and then make another iterator.
    skipped = state.get("validation_draws", 0) if fit.skips_due_validation else 0
    loaded = resume.load(loader, state, sets_globals=True, ends_pass=ends_pass, skips_seeds=skipped)
    samplers: list[Any] = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    for sampler in samplers:
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    return loaded


def before_iter(loader: Any) -> None:
    if (fit := calling_fit()) and (state := fit.take_unloaded_state(loader)) is not None:
        loader.load_state_dict(state)
