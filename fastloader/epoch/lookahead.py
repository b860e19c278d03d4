"""Under `reuse_workers="always"`, guesses the next pass's seed and first tasks.

Workers load them while this pass ends. The next `iter()` then draws as it always does, and takes
over their work only if it has drawn the same. So a wrong guess costs time and never a batch.
"""

import copy
import dataclasses
import itertools
from collections import deque
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from fastloader.compat import torch_internals
from fastloader.epoch import drift, shuffle
from fastloader.epoch.lanes import is_tuned
from fastloader.pool.base import Opening
from fastloader.pool.job import PassPlan
from fastloader.stats.recorder import Recorder
from fastloader.wrappers import unwrap

if TYPE_CHECKING:
    from fastloader.loader import DataLoader

_REMEMBERED = 32
# After this many in a row, guesses are only compared, and not loaded until one is right again.
_WRONG_GUESSES = 3

# A copy of one of these, with a generator of its own, has no effect on anything of the user's.
_DRAWING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_KNOWN = (*_DRAWING, data.SequentialSampler, data.DistributedSampler, list, tuple, range)


class _Moment:
    """All that decides a pass's seed and order."""

    def __init__(self, generators: list[torch.Generator], sampler: Any) -> None:
        self.states = [generator.get_state() for generator in generators]
        self.epoch: int = sampler.epoch if type(sampler) is data.DistributedSampler else 0


def _generators(loader: "DataLoader") -> list[torch.Generator]:
    """That of the workers' seed, and then the sampler's, if that has another."""
    sampler = shuffle.unbatched(torch_internals.index_sampler(loader))
    own = [loader.generator, *([sampler.generator] if type(sampler) in _DRAWING else [])]
    return list(dict.fromkeys(torch.default_generator if each is None else each for each in own))


def obstacle_to_guessing(loader: "DataLoader") -> str:
    sampler = shuffle.unbatched(torch_internals.index_sampler(loader))
    if loader.persistent_workers:
        return "a wrong guess would change the state of persistent workers"
    if loader.worker_mode == "thread":
        return "worker threads would draw from the program's own generators"
    if is_tuned(loader):
        return 'num_workers="auto" has yet to choose the next pass\'s workers'
    if any(hasattr(type(nest.dataset), "set_epoch") for nest in unwrap(loader.dataset).all()):
        return "the dataset's set_epoch may reach running workers, so they must wait for it"
    if not (isinstance(loader.dataset, data.IterableDataset) or type(sampler) in _KNOWN):
        return f"the order of a {type(sampler).__name__} cannot be drawn without moving it"
    if any(generator.device.type != "cpu" for generator in _generators(loader)):
        return "the generator is not on the CPU"
    return ""


class Lookahead:
    """What one loader has learnt about what happens between its passes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.mark: _Moment | None = None  # When the latest pass had drawn its last task.
        self.guessed_seed: int | None = None
        self._gap: tuple[_Moment, _Moment] | None = None  # From a mark to the iter() after it.
        self._history: deque[tuple[Any, int]] = deque(maxlen=_REMEMBERED)
        self._wrong_in_a_row = 0

    def note_iter(self, loader: "DataLoader") -> None:
        """Before it draws anything."""
        if self.mark is not None:
            sampler = shuffle.unbatched(torch_internals.index_sampler(loader))
            self._gap, self.mark = (self.mark, _Moment(_generators(loader), sampler)), None

    def note_outcome(self, was_right: bool) -> None:
        self._recorder.passes_loaded_ahead += was_right
        self._recorder.wrong_guesses += not was_right
        self._wrong_in_a_row = 0 if was_right else self._wrong_in_a_row + 1

    def forecast(self, loader: "DataLoader", plan: PassPlan) -> "Forecast | None":
        if loader.reuse_workers != "always":
            return None
        if self._wrong_in_a_row >= _WRONG_GUESSES and self.guessed_seed == plan.base_seed:
            self._wrong_in_a_row -= 1
        self._recorder.lookahead_obstacle = obstacle = obstacle_to_guessing(loader)
        return None if obstacle else Forecast(self, loader, plan)

    def expected_gap(self, generators: int) -> tuple[list[drift.Drift], int] | None:
        """How each generator and the sampler's epoch will have moved from the mark by `iter()`."""
        if self._gap is not None:
            (mark, then), self._gap = self._gap, None
            measured = list(map(drift.measure, mark.states, then.states))
            self._history.append((measured, then.epoch - mark.epoch))
        drifts, epochs = drift.next_of(list(self._history), ([drift.STILL] * generators, 1))
        if None in drifts or len(drifts) != generators:
            self._recorder.lookahead_obstacle = (
                "the loop draws too much from torch's generator; give the loader generator="
            )
            return None
        return drifts, epochs

    def is_worth_loading(self) -> bool:
        if self._wrong_in_a_row >= _WRONG_GUESSES:
            self._recorder.lookahead_obstacle = (
                "the loop's draws between passes follow no pattern; give the loader generator="
            )
        return self._wrong_in_a_row < _WRONG_GUESSES


class Forecast:
    """One pass's means to guess the next."""

    def __init__(self, lookahead: Lookahead, loader: "DataLoader", plan: PassPlan) -> None:
        self._lookahead, self._plan = lookahead, plan
        self._source = torch_internals.index_sampler(loader)
        self._generators = _generators(loader)
        self._tasks = plan.num_workers * (loader.prefetch_factor or 0)
        self._mark: _Moment | None = None

    def mark(self) -> _Moment:
        """Call when the sampler runs out. That is the same place in every pass's loop."""
        if self._mark is None:
            self._mark = _Moment(self._generators, shuffle.unbatched(self._source))
            self._lookahead.mark = self._mark
        return self._mark

    def opening(self) -> Opening | None:
        mark, lookahead = self.mark(), self._lookahead
        if lookahead.mark is not mark:  # A later pass has begun.
            return None
        if (gap := lookahead.expected_gap(len(self._generators))) is None:
            return None
        copies = list(map(drift.apply, gap[0], mark.states))
        lookahead.guessed_seed = seed = shuffle.draw_seed(copies[0])
        if not lookahead.is_worth_loading():
            return None
        source = self._copy_of_source(copies[-1], mark.epoch + gap[1])
        workers = self._plan.num_workers
        try:
            first = itertools.islice(shuffle.iterate(source, copies[-1]), self._tasks)
            tasks = [(place % workers, place, indices) for place, indices in enumerate(first)]
        except Exception:  # It is for iter() to raise.
            return None
        plan = dataclasses.replace(
            self._plan, base_seed=seed, pass_seed=seed, streams={}, watches_for_repetition=False
        )
        return Opening(plan, tasks)

    def _copy_of_source(self, generator: torch.Generator, epoch: int) -> Any:
        sampler = shuffle.unbatched(self._source)
        if type(sampler) is data.DistributedSampler:
            sampler = copy.copy(sampler)
            sampler.epoch = epoch
        elif type(sampler) in _DRAWING:
            sampler = copy.copy(sampler)
            if type(sampler) is not data.RandomSampler or sampler.generator is not None:
                sampler.generator = generator
        if type(self._source) is not data.BatchSampler:
            return sampler
        return data.BatchSampler(sampler, self._source.batch_size, self._source.drop_last)
