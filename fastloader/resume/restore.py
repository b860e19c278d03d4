"""Turns a `state_dict` back into a pass: checks that it fits, and draws the rest of the order."""

import contextlib
import copy
import dataclasses
import itertools
import pickle
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastloader.compat import torch_internals
from fastloader.compat.frames import users_stack_level
from fastloader.randomness import shuffle
from fastloader.randomness.generators import capture_globals, restore_globals, sparing_generators
from fastloader.randomness.seeds import derive_seed, draw_seed, next_pass_seed
from fastloader.resume import checkpoint, order_state
from fastloader.resume.checkpoint import FORMAT, VERSIONS, State
from fastloader.resume.order_state import SAMPLER_STATE, OrderSources, OrderState, without
from fastloader.resume.progress import Backlog, Order, Progress, new_order
from fastloader.resume.streams import Saved, StreamPosition


class Misfit(Exception):
    """The state is not of this loader. The text says how."""


def warn_misfit(misfit: Exception) -> None:
    warnings.warn(
        f"The DataLoader's saved position cannot be used, so it starts a new epoch: {misfit}.",
        stacklevel=users_stack_level(),
    )


def load(
    loader: DataLoader,
    state: State,
    *,
    by_framework: bool = False,
    ends_pass: str | None = None,
) -> "Resume | None":
    """Applies what need not wait for `iter()`, and returns what must, if anything.

    Args:
        by_framework: The program did not ask for this load, and every rank gets this state. If
            the program has seeded a generator otherwise since, that stands. If not, the global
            ones that the sampler draws from are put back for good.
        ends_pass: Drop the rest of the saved pass, "now" or after an "empty" pass in its place.
    """
    if not isinstance(state, dict):
        raise TypeError(f"load_state_dict needs a dict, not {type(state).__name__}")
    try:
        if state.get("format") != FORMAT:
            raise Misfit("it was not saved by fastloader")
        if state.get("version") not in VERSIONS:
            raise Misfit(
                f"its version is {state.get('version')}, and this release reads {VERSIONS}"
            )
        if "unknown" in state:
            warn_misfit(Misfit(f"torch's iterator ran the pass, since {state['unknown']}"))
        with _reading():
            resume: Resume
            if "in_pass" in state and not (ends_pass and "next_pass" in state):
                resume = _RestOfPass(loader, state)
            else:
                resume = _NextPass(loader, state, is_empty=ends_pass == "empty")
            if by_framework:
                resume.defer_to_program(loader)
                restore_globals(resume.saved_globals)
            return resume if resume.apply_now(loader) else None
    except Misfit as misfit:
        warn_misfit(misfit)
        return None


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Misfit(f"it is damaged, or not of this sampler ({error!r})") from error


class Resume:
    """Holds a state that fits its loader. The constructors raise Misfit and change nothing."""

    order: Order  # begin() sets it.

    def __init__(self, loader: DataLoader, state: State) -> None:
        self.state = state
        self._saved = checkpoint.rich(state)
        self._is_own_rank = self._saved["rank"] == checkpoint.rank_and_world(loader)[0]
        self._check(loader)
        self.saved_globals: OrderState = self._saved.get("next_pass", {}).get("global", {})
        if not self._is_own_rank:
            unlike = OrderSources(loader).seeded_otherwise(self.saved_globals)
            self.saved_globals = without(self.saved_globals, unlike)

    def defer_to_program(self, loader: DataLoader) -> None:
        """Gives way to another seed of the program's, which asks for another run."""
        if self._is_reseeded:
            self.saved_globals = {}

    @property
    def _is_reseeded(self) -> bool:
        return bool(self._saved["seed"] != torch.initial_seed())

    def rehearsal(self, loader: DataLoader) -> "tuple[Resume, Progress, Progress] | None":
        """Gives a pass that reads what this one would skip, with its progress and the saved one."""
        return None

    def apply_now(self, loader: DataLoader) -> bool:
        """Returns whether anything is left for `iter()`."""
        raise NotImplementedError

    def still_fits(self, loader: DataLoader) -> bool:
        """Checks again at `iter()`, before that draws. num_workers may have been assigned since."""
        try:
            self._check(loader)
        except Misfit as misfit:
            warn_misfit(misfit)
            return False
        self._untouched = OrderSources(loader).capture(with_global=False)
        return True

    def begin(self, loader: DataLoader) -> Progress:
        """Call it once the iterator exists, and has drawn nothing from the generators."""
        self.order = self._make_order(loader)
        return self.order.progress

    def _make_order(self, loader: DataLoader) -> Order:
        raise NotImplementedError

    def _check(self, loader: DataLoader) -> None:
        for name, value in checkpoint.shape_of(loader).items():
            if (saved := self._saved["shape"].get(name)) != value:
                raise Misfit(f"its {name} is {saved}, and this loader's is {value}")

    def _for_this_rank(self, loader: DataLoader, sources: OrderState | None) -> Any:
        """Keeps another rank's generators only if they are the same as this rank's."""
        if self._is_own_rank or not sources:
            return sources
        unlike = OrderSources(loader).seeded_otherwise(sources)
        if unlike - {"generator"}:
            raise Misfit(f"it holds the generators of rank {self._saved['rank']}")
        if not order_state.is_only_counts(sources.get(SAMPLER_STATE)):
            raise Misfit(f"it holds the sampler state of rank {self._saved['rank']}")
        return without(sources, unlike)

    def _new_pass(self, loader: DataLoader, seed: int | None = None) -> Order:
        """Starts a pass with the draws of an ordinary `iter()`."""
        OrderSources(loader).restore(self._untouched)
        if seed is not None:
            return new_order(loader, Progress(seed, seed))
        order = new_order(loader, progress := Progress())
        progress.base_seed = progress.pass_seed = draw_seed(loader.generator)
        return new_order(loader, progress) if loader.num_workers else order


class _NextPass(Resume):
    def __init__(self, loader: DataLoader, state: State, is_empty: bool) -> None:
        super().__init__(loader, state)
        self._next = self._saved["next_pass"]
        self._sources = self._for_this_rank(loader, self._next["dice"])
        self._last_seed = None if (seed := self._next["last_seed"]) is None else int(seed)
        self._is_empty = is_empty

    def defer_to_program(self, loader: DataLoader) -> None:
        super().defer_to_program(loader)
        self._sources = without(self._sources, OrderSources(loader).reseeded(self._sources))
        if self._is_reseeded:
            self._last_seed = None

    def apply_now(self, loader: DataLoader) -> bool:
        # Now, so that a set_epoch() or manual_seed() between here and iter() has the last word.
        OrderSources(loader).restore(self._sources, was_cut_short="in_pass" in self._saved)
        stream, state = checkpoint.inline_stream(loader), self._next["dataset"]
        if stream is not None and state is not None and self._is_own_rank:
            order_state.load_for_new_pass(
                stream, lambda: stream.load_state_dict(order_state.frozen(state))
            )
        differing = without(self.saved_globals, order_state.unmoved_globals(self.saved_globals))
        self._globals_at_load = capture_globals(differing)
        return bool(differing) or self._is_empty or self._last_seed is not None

    def _make_order(self, loader: DataLoader) -> Order:
        last = self._last_seed
        if self._is_empty:
            OrderSources(loader).restore(self._untouched)
            progress = Progress(last or 0, last or 0, finished=True)
            return Order(loader, progress, OrderSources(loader), iter(()))
        seed = None if last is None else next_pass_seed(last)
        # Global generators are the user's. The saved ones stand in, for this pass's shuffle alone,
        # unless the user has set or used them since the load.
        left_alone = order_state.unmoved_globals(self._globals_at_load)
        if not left_alone:
            return self._new_pass(loader, seed)
        with sparing_generators():
            restore_globals({name: self.saved_globals[name] for name in left_alone})
            order = self._new_pass(loader, seed)
            order.draw_first()
        return order


class _RestOfPass(Resume):
    def __init__(self, loader: DataLoader, state: State) -> None:
        super().__init__(loader, state)
        self._at = at = self._saved["in_pass"]
        if type(at["received"]) is not int or at["received"] < 0:
            raise Misfit(f"it is damaged (its position is {at['received']!r})")
        self._now = self._for_this_rank(loader, at["now"])
        self._progress = Progress(
            base_seed=int(at["base_seed"]),
            pass_seed=int(at["pass_seed"]),
            is_resumed=True,
            received=at["received"],
            also_received=set(at["also_received"]),
            before_iter=self._for_this_rank(loader, at["before_iter"]),
            before_first=self._for_this_rank(loader, at["before_first"]),
            sampler_state=at["sampler"],
            next_worker=at.get("next_worker", at["received"]),
            streams=dict(_stream_positions(at)),
            marks={
                worker: tuple((int(number), int(one), int(other)) for number, one, other in marks)
                for worker, marks in at.get("marks", ())
            },
        )
        if not self._is_own_rank:
            if "batching" not in at:
                self._for_this_rank(loader, {SAMPLER_STATE: at["sampler"]})
            if self._is_reseeded:  # The ranks' augmentations differed.
                self._reseed_workers()

    def _reseed_workers(self) -> None:
        progress = self._progress
        progress.base_seed = derive_seed(int(self._at["base_seed"]), torch.initial_seed())
        progress.pass_seed = derive_seed(int(self._at["pass_seed"]), torch.initial_seed())

    def defer_to_program(self, loader: DataLoader) -> None:
        super().defer_to_program(loader)
        if "streams" in self._at and checkpoint.rank_and_world(loader)[1] > 1:
            # If this rank alone went on, it would run out first and the others would wait for it.
            raise Misfit("it is the position of one rank in a stream, and there are several")
        if self._is_reseeded and "streams" not in self._at:  # Those seeds decide a stream's order.
            self._reseed_workers()
        sources = OrderSources(loader)
        now = sources.capture(with_global=False)
        reseeded = sources.reseeded(self._saved.get("next_pass", {}).get("dice", {}))
        self._progress.set_aside = {name: now[name] for name in reseeded}

    def rehearsal(self, loader: DataLoader) -> "tuple[Resume, Progress, Progress] | None":
        # Without workers, it would move the very dataset that a new epoch would then need.
        if not self._progress.marks or checkpoint.inline_stream(loader) is not None:
            return None
        anchors = {
            worker: dataclasses.replace(at, batches=at.saved.batches, ended=False)
            for worker, at in self._progress.streams.items()
            if at.saved
        }
        twin = copy.copy(self)
        twin._progress = dataclasses.replace(
            self._progress,
            received=0,
            also_received=set(),
            streams=anchors,
            next_worker=0,
            marks={},
        )
        return twin, twin._progress, self._progress

    def _check(self, loader: DataLoader) -> None:
        super()._check(loader)
        at = self._saved["in_pass"]
        if "streams" in at and at["workers"] != loader.num_workers:
            raise Misfit(
                f"its streams are those of num_workers={at['workers']}, not {loader.num_workers}"
            )
        if not self._is_own_rank and ("streams" in at or "drawn" in at or at["also_received"]):
            raise Misfit(f"it is the position of rank {self._saved['rank']} in a stream of its own")

    def apply_now(self, loader: DataLoader) -> bool:
        if any(s.batches and not (s.saved or s.ended) for s in self._progress.streams.values()):
            warnings.warn(
                f"{type(loader.dataset).__name__} has no state_dict and load_state_dict, so "
                "the DataLoader resumes by reading and skipping the batches already received.",
                stacklevel=4,
            )
        return True

    def _make_order(self, loader: DataLoader) -> Order:
        sources = OrderSources(loader)
        try:
            with sparing_generators(), _reading():
                rest = self._after_backlog(loader, self._rest(loader, sources))
        except Misfit as misfit:
            warn_misfit(misfit)
            return self._new_pass(loader)
        return Order(loader, self._progress, sources, rest)

    def _after_backlog(self, loader: DataLoader, rest: Iterator[Any]) -> Iterator[Any]:
        if "drawn" not in self._at:
            return rest
        drawn = [*self._at["drawn"], *(first := list(itertools.islice(rest, 1)))]
        progress, sampler = self._progress, order_state.in_step_sampler(loader)
        progress.backlog = Backlog(sampler, progress.received, deque(drawn), is_complete=not first)
        return itertools.chain(drawn, rest)

    def _rest(self, loader: DataLoader, sources: OrderSources) -> Iterator[Any]:
        progress, source = self._progress, torch_internals.index_sampler(loader)
        if (sampler := order_state.self_resuming_sampler(loader)) is not None:
            sources.restore(self._now or progress.before_first or {})
            self._hand_position_to(sampler, loader)
            rest = _with_first_drawn(shuffle.iterate(source))
            progress.running = sampler._running
            return rest
        if progress.before_first is None:  # Nothing had been drawn from the sampler.
            sources.restore(progress.before_iter)
            iterator = shuffle.iterate(source)
            sources.restore(without(self._now, progress.before_iter.keys() & {SAMPLER_STATE}))
            return iterator
        if self._now is not None:  # All had been received.
            sources.restore(self._now)
            return iter(())
        sources.restore(progress.before_iter)
        if progress.sampler_state is not None:
            if not progress.before_iter:
                sources.restore(progress.before_first)
            order_state.in_step_sampler(loader).load_state_dict(
                order_state.frozen(progress.sampler_state)
            )
            return _with_first_drawn(shuffle.iterate(source))
        iterator = shuffle.iterate(source)
        sources.restore(progress.before_first)
        if progress.received and "streams" not in self._at:
            self._skip_received(iterator)
        return _with_first_drawn(iterator)

    def _hand_position_to(self, sampler: Any, loader: DataLoader) -> None:
        progress = self._progress
        try:
            sampler._resume_from(self._at["sampler"])
        except ValueError as error:
            raise Misfit(str(error).rstrip(".")) from error
        progress.origin, progress.sampler_state = progress.received, None
        if self._at["batching"] != [loader.batch_size, checkpoint.rank_and_world(loader)[1]]:
            progress.also_received.clear()  # They name batches that no longer exist.

    def _skip_received(self, iterator: Iterator[Any]) -> None:
        received = self._progress.received
        last = list(itertools.islice(iterator, received - 1, received))
        if not last or (self._is_own_rank and checkpoint.checksum(last[0]) != self._at["checksum"]):
            raise Misfit("the sampler does not repeat its order; seed it, or give it a state_dict")
        self._progress.last_indices = last[0]


def _stream_positions(at: State) -> Iterator[tuple[int, StreamPosition]]:
    replays = dict(at.get("replays", ()))
    for worker, batches, ended, state in at.get("streams", ()):
        saved = Saved(pickle.dumps(state) if state else None, batches - replays.get(worker, 0))
        if not 0 <= saved.batches <= batches:
            raise Misfit(f"it is damaged (its stream is at {batches}, from {saved.batches})")
        yield worker, StreamPosition(batches, ended, saved if state or worker in replays else None)


def _with_first_drawn(iterator: Iterator[Any]) -> Iterator[Any]:
    """Draws now, since a sampler shuffles at its first draw, which needs the restored state."""
    return itertools.chain(list(itertools.islice(iterator, 1)), iterator)
