"""Under `reuse_workers="always"`, guesses the next pass's seed and first tasks.

Workers load them while this pass ends. The next `iter()` then draws as it always does, and takes
over their work only if it has drawn the same. So a wrong guess costs time and never a batch.
"""

import copy
import dataclasses
import itertools
from collections import deque
from typing import Any

import torch
from torch.utils import data

from fastloader.compat import torch_internals
from fastloader.epoch.arguments import Loader, options_of
from fastloader.pool.base import Opening, Pool
from fastloader.pool.job import Job, PassPlan
from fastloader.randomness import drift, shuffle
from fastloader.randomness.seeds import draw_seed
from fastloader.stats.recorder import Recorder
from fastloader.survey.wrappers import unwrap

_REMEMBERED = 32
# After this many in a row, guesses are only compared, and not loaded until one is right again.
_WRONG_GUESSES = 3

# A copy of one of these, with a generator of its own, has no effect on anything of the user's.
_DRAWING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_KNOWN = (*_DRAWING, data.SequentialSampler, data.DistributedSampler, list, tuple, range)


class _Moment:
    """Holds all that decides a pass's seed and order."""

    def __init__(self, generators: list[torch.Generator], sampler: Any) -> None:
        self.states = [generator.get_state() for generator in generators]
        self.epoch: int = sampler.epoch if type(sampler) is data.DistributedSampler else 0


def _generators(loader: Loader[Any]) -> list[torch.Generator]:
    """Lists the generator of the workers' seed, and then the sampler's, if that has another."""
    sampler = shuffle.unbatched(torch_internals.index_sampler(loader))
    own = [loader.generator, *([sampler.generator] if type(sampler) in _DRAWING else [])]
    return list(dict.fromkeys(torch.default_generator if each is None else each for each in own))


def obstacle_to_guessing(loader: Loader[Any]) -> str:
    sampler = shuffle.unbatched(torch_internals.index_sampler(loader))
    if loader.persistent_workers:
        return "a wrong guess would change the state of persistent workers"
    if options_of(loader).worker_mode == "thread":
        return "worker threads would draw from the program's own generators"
    if loader._is_tuned:
        return 'num_workers="auto" has yet to choose the next pass\'s workers'
    if any(hasattr(type(nest.dataset), "set_epoch") for nest in unwrap(loader.dataset).all()):
        return "the dataset's set_epoch may reach running workers, so they must wait for it"
    if not (isinstance(loader.dataset, data.IterableDataset) or type(sampler) in _KNOWN):
        return f"the order of a {type(sampler).__name__} cannot be drawn without moving it"
    if any(generator.device.type != "cpu" for generator in _generators(loader)):
        return "the generator is not on the CPU"
    return ""


class LoadingAhead:
    """Is all that a pass knows of loading ahead. This base class does none."""

    is_on = False

    def open(self, pool: Pool, job: Job, opening: Opening) -> bool:
        """Begins the pass. Returns whether the workers had begun it already, on a right guess."""
        pool.open(job, opening)
        return False

    def note_last_task(self) -> None:
        """Hears that the sampler has run out, which is the same place in every pass's loop."""

    def begin_next(self, pool: Pool, job: Job) -> None:
        """May have the workers, which this pass has given back, begin the next one."""


def _is_same(guess: Opening, actual: Opening) -> bool:
    try:
        return bool(guess == actual)
    except (RuntimeError, ValueError):  # An index is an array.
        return False


class History:
    """Learns what happens between one loader's passes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.mark: _Moment | None = None  # When the latest pass had drawn its last task.
        self.guessed_seed: int | None = None
        self._gap: tuple[_Moment, _Moment] | None = None  # From a mark to the iter() after it.
        self._gaps: deque[tuple[Any, int]] = deque(maxlen=_REMEMBERED)
        self._wrong_in_a_row = 0

    def for_pass(self, loader: Loader[Any]) -> LoadingAhead:
        """Call it at `iter()`, before that draws anything."""
        if self.mark is not None:
            sampler = shuffle.unbatched(torch_internals.index_sampler(loader))
            self._gap, self.mark = (self.mark, _Moment(_generators(loader), sampler)), None
        self._recorder.lookahead_obstacle = obstacle = obstacle_to_guessing(loader)
        return _Guessing(self, loader, is_on=not obstacle)

    def note_outcome(self, was_right: bool) -> None:
        self._recorder.passes_loaded_ahead += was_right
        self._recorder.wrong_guesses += not was_right
        self._wrong_in_a_row = 0 if was_right else self._wrong_in_a_row + 1

    def note_seed(self, seed: int) -> None:
        if self._wrong_in_a_row >= _WRONG_GUESSES and self.guessed_seed == seed:
            self._wrong_in_a_row -= 1

    def expected_gap(self, generators: int) -> tuple[list[drift.Drift], int] | None:
        """Guesses how each generator and the sampler's epoch will have moved by `iter()`."""
        if self._gap is not None:
            (mark, then), self._gap = self._gap, None
            measured = list(map(drift.measure, mark.states, then.states))
            self._gaps.append((measured, then.epoch - mark.epoch))
        drifts, epochs = drift.next_of(list(self._gaps), ([drift.STILL] * generators, 1))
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


class _Guessing(LoadingAhead):
    def __init__(self, history: History, loader: Loader[Any], is_on: bool) -> None:
        self._history, self.is_on = history, is_on
        self._source = torch_internals.index_sampler(loader)
        self._generators, self._prefetch = _generators(loader), loader.prefetch_factor or 0
        self._mark: _Moment | None = None
        self._plan: PassPlan | None = None

    def open(self, pool: Pool, job: Job, opening: Opening) -> bool:
        self._plan = opening.plan
        self._history.note_seed(opening.plan.base_seed)
        if pool.guess is not None:
            pool.receiver.recycle()
            was_right = _is_same(pool.guess, opening) and pool.resume(job)
            self._history.note_outcome(was_right)
            if was_right:
                pool.guess = None
                return True
            pool.end()
            pool.prepare_next_pass()
        return super().open(pool, job, opening)

    def note_last_task(self) -> None:
        if self._mark is None:
            self._mark = self._history.mark = _Moment(
                self._generators, shuffle.unbatched(self._source)
            )

    def begin_next(self, pool: Pool, job: Job) -> None:
        was_on, self.is_on = self.is_on, False
        if was_on and self._plan and (opening := self._next_opening(self._plan)):
            try:
                pool.open(job, opening)
                pool.pause()
                pool.guess = opening
            except BaseException:
                pool.give_up_pass("the next pass could not be begun early")
                raise

    def _next_opening(self, last: PassPlan) -> Opening | None:
        self.note_last_task()
        mark, history = self._mark, self._history
        if mark is None or history.mark is not mark:  # A later pass has begun.
            return None
        if (gap := history.expected_gap(len(self._generators))) is None:
            return None
        copies = list(map(drift.apply, gap[0], mark.states))
        history.guessed_seed = seed = draw_seed(copies[0])
        if not history.is_worth_loading():
            return None
        source = self._copy_of_source(copies[-1], mark.epoch + gap[1])
        workers = last.num_workers
        try:
            first = itertools.islice(shuffle.iterate(source, copies[-1]), workers * self._prefetch)
            tasks = [(place % workers, place, indices) for place, indices in enumerate(first)]
        except Exception:  # It is for iter() to raise.
            return None
        plan = dataclasses.replace(
            last, base_seed=seed, pass_seed=seed, streams={}, watches_for_repetition=False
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
