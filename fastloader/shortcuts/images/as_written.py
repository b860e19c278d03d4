"""Copies known transforms, for checks and for the batches that native threads fail on."""

import copy
import functools
import random
from types import FunctionType
from typing import Any

from fastloader.randomness.generators import this_threads_random
from fastloader.shortcuts.images.steps import Step


def _rebound(member: Any) -> Any:
    """Gives the same method with this thread's generator for `random`, or None if it uses none."""
    function = getattr(member, "__func__", member)
    if type(function) is not FunctionType or function.__globals__.get("random") is not random:
        return None
    if "random" not in function.__code__.co_names:
        return None
    names = {**function.__globals__, "random": this_threads_random}
    made = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    functools.update_wrapper(made, function).__kwdefaults__ = function.__kwdefaults__  # type: ignore[attr-defined]
    return made if member is function else type(member)(made)


def copy_of(step: Step) -> Any:
    """Copies a step's present settings. `Generators.as_globals` reaches all the copy's draws."""
    kind = type(step.transform)
    if methods := {name: made for name, each in vars(kind).items() if (made := _rebound(each))}:
        kind = type(kind.__name__, (kind,), {**methods, "__module__": kind.__module__})
    twin = object.__new__(kind)
    for name, value in vars(step.transform).items():
        if name in step.kind.settings:
            value = copy.deepcopy(value)
        is_hooks = isinstance(value, dict)
        vars(twin)[name] = copy.copy(value) if is_hooks else value
    return twin
