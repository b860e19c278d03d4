"""Has Lightning's ordinary checkpoint restore a loader exactly.

Lightning's fit loop saves and loads any loader that has a `state_dict`, but it:
- never reads past the length and may cut an epoch short, so the loader cannot tell an epoch's end;
- may hold batches that it has not trained on;
- does not load the state at all after a finished epoch;
- makes the first iterator of a resumed fit before `set_epoch` and the epoch's hooks, and may
  replace it unread;
- keeps no random state, though `shuffle=True` draws from the global generator;
- skips a validation that was due, whose loaders would have drawn from that generator too.

Its counters settle all of these.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from fastloader.compat import torch_internals
from fastloader.compat.lightning_internals import (
    Fit,
    calling_fit,
    replaced_iterators,
    warn_of_inexact_resume,
)
from fastloader.epoch.arguments import Loader
from fastloader.epoch.pooled import PooledIterator
from fastloader.epoch.session import Session
from fastloader.randomness.seeds import draw_seed
from fastloader.resume import order_state
from fastloader.resume.bookmark import Bookmark
from fastloader.resume.checkpoint import State

_MAX_VALIDATION_SEEDS = 64
MAX_UNUSED = 2  # One prefetched from an unsized loader, and one whose step has not ended.

# After a load, this makes the first pass's iterator, given the usual way to.
_first_passes: weakref.WeakKeyDictionary[Bookmark, Callable[..., Any]] = weakref.WeakKeyDictionary()


def save(fit: Fit, loader: DataLoader, bookmark: Bookmark) -> State:
    unused = fit.batches_prefetched + (fit.batches_ready > fit.batches_processed)
    state = bookmark.save(loader, unused=unused, with_next_pass=True)
    due = fit.due_validation_loaders() if bookmark.resume is None else ()
    if seeds := sum(map(_seeds_drawn_by_a_pass, due)):
        state["validation_seeds"] = seeds
    return state


def _seeds_drawn_by_a_pass(loader: Any) -> int:
    """Counts the seeds that a pass draws from torch's global generator."""
    if not isinstance(loader, DataLoader):
        return 0
    has_workers = getattr(loader, torch_internals.PERSISTENT_ITERATOR, None) is not None
    shuffles = [it for it in order_state.sampler_chain(loader) if isinstance(it, RandomSampler)]
    for_workers = loader.generator is None and not has_workers
    return for_workers + sum(sampler.generator is None for sampler in shuffles)


def _redo_validations_draws(at_checkpoint: torch.Tensor, seeds: int) -> None:
    """Draws in the place of the iterators that the loop has made and not read, if nothing else
    has drawn from the generator since."""
    twin, now = torch.Generator().set_state(at_checkpoint), torch.get_rng_state()
    for _ in range(_MAX_VALIDATION_SEEDS):
        if torch.equal(twin.get_state(), now):
            torch.set_rng_state(at_checkpoint)
            for _ in range(seeds):
                draw_seed(None)
            return
        draw_seed(twin)


def _new_epoch(fit: Fit) -> int | None:
    """Gives the epoch that the resumed loop will begin with its first iterator, if any."""
    if not fit.is_restarting:
        return fit.epochs_processed
    if fit.is_last_batch and fit.is_in_batch_end and fit.counts_saved_batch:
        return fit.epochs_started
    return None


def load(fit: Fit, loader: DataLoader, bookmark: Bookmark, state: State) -> None:
    ends_pass = None
    if (epoch := _new_epoch(fit)) is not None:
        ends_pass = "empty" if fit.will_replace_first_iterator else "now"
    elif fit.is_last_batch and fit.batches_processed == fit.batches_ready:
        ends_pass = "empty"  # The loop will wind that epoch up, and then make another iterator.
    if fit.is_restarting and not fit.counts_saved_batch:
        warn_of_inexact_resume(
            "before 2.5 it repeats a step or a validation, unless an epoch had ended"
        )
    bookmark.load(loader, state, by_framework=True, ends_pass=ends_pass)
    if len(fit.loaders) == 1:  # Several must draw in the order of their iter() calls.
        _arrange_first_pass(fit, bookmark, state, begins_epoch=ends_pass == "now")
    samplers: list[Any] = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    for sampler in samplers:
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _arrange_first_pass(fit: Fit, bookmark: Bookmark, state: State, begins_epoch: bool) -> None:
    prepare = None
    draws_globally = "torch" in state.get("next_pass", {}).get("global", ())
    if fit.is_restarting and fit.is_in_batch_end and draws_globally:
        seeds = state.get("validation_seeds", 0)
        prepare = partial(_redo_validations_draws, torch.get_rng_state(), seeds)
    if prepare or begins_epoch:
        _first_passes[bookmark] = partial(LateIterator, prepare, starts_now=not begins_epoch)


def _is_loaded_by_us(loader: Any) -> bool:
    return isinstance(loader, Loader) and not loader._has_own_checkpoints


def start_pass(loader: Loader[Any], session: Session, start: Callable[[], Any]) -> Any:
    bookmark = session.bookmark
    persistent = getattr(loader, torch_internals.PERSISTENT_ITERATOR, None)
    for old in replaced_iterators():
        old = old.started if isinstance(old, LateIterator) else old
        if isinstance(old, PooledIterator) and old is not persistent:
            old.abandon(session, "Lightning has replaced this iterator.")
    if fit := calling_fit():
        # All are loaded at the first iter(), since each puts the global generators back.
        for each, state in fit.take_unloaded_states(_is_loaded_by_us):
            each.load_state_dict(state)
        if fit.is_restarting and bookmark.progress and bookmark.progress.is_resumed:
            warn_of_inexact_resume("it has dropped the resumed pass unread")
    make = _first_passes.pop(bookmark, None)
    return make(start) if make else start()


class LateIterator(Iterator[Any]):
    """Does at its first `next()` what must follow all that came first in the unbroken run."""

    def __init__(
        self, prepare: Callable[[], None] | None, start: Callable[[], Any], starts_now: bool
    ) -> None:
        self._prepare, self._start = prepare, start
        self.started: Iterator[Any] | None = start() if starts_now else None

    def __next__(self) -> Any:
        prepare, self._prepare = self._prepare, None
        if prepare:
            prepare()
        if self.started is None:
            self.started = self._start()
        return next(self.started)

    def __getattr__(self, name: str) -> Any:
        if name not in torch_internals.PRIVATE_NAMES:
            raise AttributeError(name)
        if self.started is None:
            self.started = self._start()
        return getattr(self.started, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "started": None}  # Lightning drops torch's from a pickle too.
