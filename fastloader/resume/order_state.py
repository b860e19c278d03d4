"""Captures everything that can decide a sampler's order as plain data, and puts it back."""

import contextlib
import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from fastloader.compat import torch_internals
from fastloader.compat.lightning_internals import WRAPPED_SAMPLER
from fastloader.randomness.generators import (
    GENERATOR_TYPES,
    GLOBAL_GENERATORS,
    capture_globals,
    get_state,
    restore_globals,
    set_state,
    sparing_generators,
)
from fastloader.resume.streams import is_stateful

OrderState = dict[str, Any]

SAMPLER_STATE = "sampler"

_WRAPPED = ("batch_sampler", "sampler", WRAPPED_SAMPLER)
_COUNTERS = ("epoch", "_epoch", "_unsteered_passes")
_MAX_DEPTH = 8
_NOTHING = object()


def _members(holder: Any) -> dict[str, Any]:
    return getattr(holder, "__dict__", {})


def sampler_chain(loader: DataLoader) -> list[Any]:
    """Lists the loader's batch sampler and the samplers inside it, outermost first."""
    chain: list[Any] = []
    sampler = torch_internals.index_sampler(loader)
    while sampler is not None and sampler is not loader.dataset and len(chain) < _MAX_DEPTH:
        chain.append(sampler)
        members = _members(sampler)
        sampler = next((members[name] for name in _WRAPPED if name in members), None)
        if sampler is None and members.get("dataset") is not loader.dataset:
            # A DistributedSampler shards another sampler by dressing it as a dataset.
            sampler = _members(members.get("dataset")).get(WRAPPED_SAMPLER)
    return chain


def self_resuming_sampler(loader: DataLoader) -> Any:
    """Finds a sampler that turns a count of samples into its position, like ChunkShuffleSampler."""
    is_direct = loader.batch_size is not None or loader.batch_sampler is None
    return loader.sampler if is_direct and hasattr(loader.sampler, "_resume_state") else None


def pass_counting_sampler(loader: DataLoader) -> Any:
    """Finds a sampler that moves on by itself with each pass, like ChunkShuffleSampler."""
    return next((s for s in sampler_chain(loader) if hasattr(type(s), "_count_pass")), None)


def _stateful_sampler(chain: list[Any]) -> Any:
    return next((s for s in chain if is_stateful(s) and not hasattr(s, "_resume_state")), None)


def in_step_sampler(loader: DataLoader) -> Any:
    """Finds the stateful sampler, if its state after a batch is the position after that batch.

    Inside any wrapper but BatchSampler it may have been read ahead, even to its end.
    """
    chain = sampler_chain(loader)
    return _stateful_sampler(chain[: 2 if type(chain[0]) is BatchSampler else 1]) if chain else None


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # Some samplers refuse in a way of their own, and iter() never asks.
        return None


def frozen(state: Any) -> Any:
    """Makes a deep copy, quickly also of long lists of numbers."""
    if type(state) is dict:
        return {key: frozen(value) for key, value in state.items()}
    if type(state) is list and state and type(state[0]) in (int, float, str):
        return list(state)
    return copy.deepcopy(state)


def is_only_counts(state: Any) -> bool:
    """Tells whether a state means the same on every rank, as indices or a generator would not."""
    if isinstance(state, dict):
        return all(map(is_only_counts, state.values()))
    return isinstance(state, int | float | str | None)


def state_of(holder: Any) -> Any:
    """Copies its `state_dict`, or gives None. torch never asks, so an error must stop nothing."""
    try:
        return None if holder is None else frozen(holder.state_dict())
    except Exception:
        return None


def load_for_new_pass(holder: Any, load: Callable[[], None], was_cut_short: bool = False) -> None:
    """Calls `load`, and sees that the next iterator of `holder` starts a pass.

    Between passes, some say "at the start of the next" and some "at the end of the last". Those
    would give an empty pass, so it is taken here.
    """
    load()
    with sparing_generators():
        if was_cut_short and (length := length_of(holder)) is not None:
            is_at_start = sum(1 for _ in holder) == length
        else:
            is_at_start = next(iter(holder), _NOTHING) is not _NOTHING
    if is_at_start:
        load()


def unmoved_globals(order_state: OrderState) -> set[str]:
    """Names the global generators that are now as `order_state` has them."""
    now = capture_globals(order_state)
    return {name for name, state in now.items() if _is_same(state, order_state[name])}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # It holds arrays or tensors.
        return False


def without(order_state: OrderState, names: Collection[str]) -> OrderState:
    return {name: state for name, state in order_state.items() if name not in names}


class OrderSources:
    """Holds the generators, epoch numbers and sampler state behind one loader's order."""

    def __init__(self, loader: DataLoader) -> None:
        chain = sampler_chain(loader)
        self._stateful = _stateful_sampler(chain)
        self._own: dict[str, Any] = {}
        self._counters: dict[str, tuple[Any, str]] = {}
        for depth, sampler in enumerate(chain):
            for name, member in _members(sampler).items():
                if isinstance(member, GENERATOR_TYPES) and member not in self._own.values():
                    self._own[f"{depth}.{name}"] = member
                elif name in _COUNTERS and type(member) is int:
                    self._counters[f"{depth}.{name}"] = sampler, name
        if loader.generator is not None and loader.generator not in self._own.values():
            self._own["generator"] = loader.generator  # It only seeds the workers.
        # torch's samplers draw from torch's global generator or from none. Others may from any.
        draws = any(_members(sampler).get("generator", False) is None for sampler in chain)
        self.known_globals = {"torch"} if draws else set()
        is_known = all(type(s).__module__.startswith(("torch.", "fastloader.")) for s in chain)
        self._possible_globals = self.known_globals if is_known else set(GLOBAL_GENERATORS)

    def capture(self, with_global: bool = True) -> OrderState:
        order_state = capture_globals(self._possible_globals if with_global else ())
        for name, (sampler, counter) in self._counters.items():
            order_state[name] = getattr(sampler, counter)
        for name, generator in self._own.items():
            with contextlib.suppress(NotImplementedError):  # random.SystemRandom has no state.
                order_state[name] = get_state(generator)
        if (state := state_of(self._stateful)) is not None:
            order_state[SAMPLER_STATE] = state
        return order_state

    def in_play(self, before: OrderState) -> OrderState:
        """Gives `before` without the global generators that nothing has drawn from since."""
        return without(before, unmoved_globals(before))

    def seeded_otherwise(self, order_state: OrderState) -> set[str]:
        """Names another rank's generators that are not known to be seeded as this rank's."""
        return {
            name
            for name, generator in {**self._own, **GLOBAL_GENERATORS}.items()
            if name in order_state and not _is_seeded_alike(generator, order_state[name])
        }

    def reseeded(self, order_state: OrderState) -> set[str]:
        """Names the loader's own generators that are known to have another seed now."""
        own = {name for name, each in self._own.items() if isinstance(each, torch.Generator)}
        return self.seeded_otherwise(order_state) & own

    def restore(self, order_state: OrderState, was_cut_short: bool = False) -> None:
        def load() -> None:
            for name in order_state.keys() & self._counters.keys():
                setattr(*self._counters[name], order_state[name])
            if has_state:
                self._stateful.load_state_dict(frozen(order_state[SAMPLER_STATE]))

        has_state = self._stateful is not None and SAMPLER_STATE in order_state
        if has_state and not was_cut_short:
            # Loading is not idle even then: some samplers report the old state until they run.
            has_state = not _is_same(state_of(self._stateful), order_state[SAMPLER_STATE])
        if has_state:
            load_for_new_pass(self._stateful, load, was_cut_short)
        else:
            load()
        for name in order_state.keys() & self._own.keys():
            set_state(self._own[name], order_state[name])
        restore_globals(order_state)


def _is_seeded_alike(generator: Any, state: Any) -> bool:
    if not isinstance(generator, torch.Generator):
        return False  # The others do not remember their seed.
    theirs = torch.Generator(generator.device)
    set_state(theirs, state)
    return theirs.initial_seed() == generator.initial_seed()
