"""Keeps what the steps of a Compose give before its first random one."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader.compat.checks import patched_method
from fastloader.compat.first_calls import Listening
from fastloader.contract.declined import Declined
from fastloader.pool.failures import short
from fastloader.reuse.buffers import digest_buffer
from fastloader.reuse.fingerprint import Fingerprint
from fastloader.reuse.snapshot import Uncomparable
from fastloader.shortcuts.decision import name_of, replacing
from fastloader.shortcuts.keeping import packing
from fastloader.shortcuts.keeping.current import current, using
from fastloader.shortcuts.keeping.keeper import MISSING, Keeper, Place
from fastloader.shortcuts.keeping.observer import Observer
from fastloader.survey.holdings import types_in
from fastloader.survey.reachable import reachable

Run = Callable[
    [int, int, Any], Any
]  # It applies the steps from one place up to another to a value.

_MOST_PLANS = 32  # In a pass. Each takes milliseconds.
# A step that is not named here is found out when it first draws.
_RANDOM_NAMES = ("Rand", "ColorJitter", "GaussianBlur", "AutoAugment", "TrivialAugment", "AugMix")
_MOST_OBJECTS, _MOST_ITEMS = 2000, 64


def circumstances() -> bytes:
    """Names what a result may depend on besides its code. Threads change how sums are rounded."""
    monai = sys.modules.get("monai.data.meta_obj")
    facts = os.getcwd(), torch.get_default_dtype(), torch.get_num_threads()
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return ascii((facts, autocast, monai and monai.get_track_meta())).encode()


def addresses_in(root: object) -> list[int]:
    """MONAI notes the id of each transform in a sample, and needs it to undo that transform."""
    if not (kinds := types_in("monai.transforms", "Transform")):
        return []
    found = reachable({"": root}, _MOST_OBJECTS, _MOST_ITEMS)
    return [id(it.value) for it in found if issubclass(type(it.value), kinds)]


def _says_it_is_random(kind: type) -> bool:
    return any(base.__name__.startswith(_RANDOM_NAMES) for base in kind.__mro__)


def fixed_count(steps: Sequence[Any]) -> int:
    return next((at for at, it in enumerate(steps) if _says_it_is_random(type(it))), len(steps))


def _digest(value: Any) -> bytes:
    """It is empty for a value that cannot be pickled."""
    try:
        return repr([*map(digest_buffer, packing.pack(value, compacts=False).parts)]).encode()
    except Declined:
        return b""


def _has_pixels(value: Any) -> bool:
    kinds = np.ndarray, torch.Tensor, *types_in("PIL.Image", "Image")
    found = reachable({"": value}, _MOST_ITEMS, _MOST_ITEMS, leaves=kinds)
    return any(issubclass(type(it.value), kinds) for it in found)


class _Plan:
    """Knows how many of some steps are kept, and under which name."""

    def __init__(self, steps: Sequence[Any], count: int, least: int) -> None:
        self.steps, self.count = steps, 0  # Holding them keeps their ids from being used again.
        for tried in range(count, least, -1):
            with Listening(False), contextlib.suppress(Uncomparable):
                fingerprint = Fingerprint(roots := {"transforms": steps[:tried]})
                if not fingerprint.marks:  # No other worker or pass would have the same.
                    self.count, self.group = tried, fingerprint.number
                    self.name = fingerprint.name + circumstances()
                    self.addresses = addresses_in(steps[:tried])
                    self.observer = Observer(roots, fingerprint.snapshot)
                    return


class Call(NamedTuple):
    """Describes one call of a Compose."""

    steps: Sequence[Any]
    run: Run
    value: Any
    settings: bytes = b""  # Those of the Compose itself.
    file: bytes = b""  # It stands for the value, if that is an image as its file has it.
    least: int = 0  # So many steps are kept in another way, so only more are worth keeping here.


class _Beginnings:
    """Serves one keeper."""

    def __init__(self) -> None:
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._plans_left = _MOST_PLANS

    def _plan(self, keeper: Keeper, call: Call, count: int, why: str = "") -> _Plan:
        if why and count <= call.least:
            keeper.reporter.gave_way(why)
        self._plans_left -= 1
        if self._plans_left < 0:
            keeper.reporter.gave_way("the steps of a Compose keep changing")
            self._plans.clear()
            return _Plan(call.steps, 0, 0)
        plan = self._plans[tuple(map(id, call.steps))] = _Plan(call.steps, count, call.least)
        if count > call.least and not plan.count:
            keeper.reporter.gave_way(f"{name_of(call.steps[call.least])} cannot be compared")
        return plan

    def run(self, keeper: Keeper, call: Call) -> tuple[int, Any]:
        plan = self._plans.get(tuple(map(id, call.steps)))
        if plan is None or (plan.count and plan.observer.change(has_run=False)):
            plan = self._plan(keeper, call, plan.count if plan else len(call.steps))
        if plan.count <= call.least or not (known_as := call.file or _digest(call.value)):
            return 0, call.value
        keeper.note_use(plan.group)
        place = Place(plan.group, plan.name + call.settings + known_as, plan.addresses)
        kept = keeper.take(
            place,
            partial(call.run, 0, plan.count, call.value),
            lambda: f"what {name_of(call.steps[plan.count - 1])} gave for {short.repr(call.value)}",
        )
        if kept is not MISSING:
            return plan.count, kept
        with using(None):
            before = _digest(call.value) if call.file else known_as
            return self._observed(keeper, plan, place, call, before)

    def _observed(
        self, keeper: Keeper, plan: _Plan, place: Place, call: Call, before: bytes
    ) -> tuple[int, Any]:
        observer, result, started_s = plan.observer, call.value, perf_counter()
        observer.forget_states()
        for at, step in enumerate(call.steps[: plan.count]):
            result = observer.run(partial(call.run, at, at + 1, result))
            if why := observer.look_for_draws() or (
                (change := observer.change()) and f"changes {change}"
            ):
                if observer.has_vouched:
                    keeper.shelf.release(plan.group, may_be_found=not observer.is_late)
                self._plan(keeper, call, at, f"{name_of(step)} {why}")
                return at + 1, result
        if result is call.value or _digest(call.value) != before:
            self._plan(keeper, call, 0, "the first steps of a Compose work on its input in place")
        elif observer.end_result():
            what = f"what {name_of(call.steps[plan.count - 1])} gives"
            if not keeper.pack_and_put(place, result, started_s, what):
                self._plan(keeper, call, plan.count - 1)
        return plan.count, result


def run_fixed(call: Call) -> tuple[int, Any]:
    """Applies the first steps, or takes their result. Returns how many those were, and that."""
    keeper = current.keeper
    if keeper is None or (count := fixed_count(call.steps)) <= call.least:
        return 0, call.value
    # Where the Compose draws nothing, earlier code may have, and then no input comes twice.
    if count == len(call.steps) and not call.file and _has_pixels(call.value):
        return 0, call.value
    keeper.beginnings = keeper.beginnings or _Beginnings()
    return keeper.beginnings.run(keeper, call._replace(steps=list(call.steps[:count])))


@contextlib.contextmanager
def in_monai() -> Iterator[None]:
    kind: Any = getattr(sys.modules.get("monai.transforms.compose"), "Compose", None)
    if (
        kind is None
        or patched_method(kind, "__call__")
        or "end" not in kind.__call__.__code__.co_varnames
    ):
        yield
        return
    theirs = kind.__call__

    @functools.wraps(theirs)
    def compose(self: Any, *inputs: Any, **named: Any) -> Any:
        # A lazy one joins the resampling of fixed and random steps.
        if type(self) is not kind or len(inputs) != 1 or named or self.lazy is not False:
            return theirs(self, *inputs, **named)
        settings = ascii((self.map_items, self.unpack_items)).encode()
        done, value = run_fixed(
            Call(
                self.transforms,
                lambda start, end, it: theirs(self, it, start, end),
                inputs[0],
                settings,
            )
        )
        return theirs(self, value, done)

    with replacing(kind, {"__call__": compose}):
        yield
