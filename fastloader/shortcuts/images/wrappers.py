"""Looks through transforms that do no more than call others."""

import functools
import inspect
import sys
from types import CodeType, FunctionType
from typing import Any

import torch

from fastloader.compat import torch_internals
from fastloader.compat.checks import librarys_own
from fastloader.compat.first_calls import Listening
from fastloader.shortcuts.pillow import traits
from fastloader.shortcuts.pillow.replacements import as_written

_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE | inspect.CO_GENERATOR


class _Models:
    """Has the ways in which people write such a method. Names are no part of bytecode."""

    def direct(self: Any, image: Any) -> Any:
        return self.inner(image)

    def reassigning(self: Any, image: Any) -> Any:
        image = self.inner(image)
        return image

    def by_another_name(self: Any, image: Any) -> Any:
        result = self.inner(image)
        return result

    def of_any(self: Any, *inputs: Any) -> Any:
        return self.inner(*inputs)

    def of_any_or_named(self: Any, *inputs: Any, **named: Any) -> Any:
        return self.inner(*inputs, **named)


def _shape(code: CodeType) -> object:
    return code.co_code, code.co_argcount, code.co_kwonlyargcount, code.co_flags & _FLAGS


_SHAPES = {_shape(each.__code__) for each in vars(_Models).values() if type(each) is FunctionType}


def wrapped_by(transform: Any) -> Any:
    """Gives what `transform(image)` passes the image on to, if it does nothing else. Or None."""
    kind: Any = type(transform)
    method = inspect.getattr_static(kind, "__call__", None)
    if is_module := method is vars(torch.nn.Module)["__call__"]:
        if torch_internals.has_forward_hooks(transform) or "forward" in vars(transform):
            return None
        method = inspect.getattr_static(kind, "forward")
    if type(method) is not FunctionType or _shape(method.__code__) not in _SHAPES:
        return None
    (name,) = method.__code__.co_names
    if hasattr(kind, name) or kind.__getattribute__ is not object.__getattribute__:
        return None  # Looking it up may run code.
    if is_module and kind.__getattr__ is torch.nn.Module.__getattr__:
        return getattr(transform, name, None)
    return getattr(transform, "__dict__", {}).get(name)


def may_wrap(kind: Any) -> bool:
    """Rules out most classes, quickly enough for each image."""
    method = getattr(kind, "forward" if issubclass(kind, torch.nn.Module) else "__call__", None)
    return type(method) is FunctionType and len(method.__code__.co_names) == 1


@functools.lru_cache(16)
def steps_of_preset(kind: Any, settings: Any) -> list[Any] | None:
    """Gives the transforms that do to a PIL image what `weights.transforms()` does, if they do."""
    library = sys.modules["torchvision.transforms"]
    resize, crop, mean, std, interpolation, antialias = settings
    try:
        preset = kind(
            crop_size=0, mean=mean, std=std, interpolation=interpolation, antialias=antialias
        )
        preset.resize_size, preset.crop_size = list(resize), list(crop)
        steps = [
            library.Resize(list(resize), interpolation, antialias=antialias),
            library.CenterCrop(list(crop * 2)[:2] if len(crop) <= 2 else None),
            library.PILToTensor(),
            library.ConvertImageDtype(torch.float),
            library.Normalize(list(mean), list(std)),
        ]
        with as_written, Listening(False):  # It is none of the dataset's doing.
            image = traits.noise(23, 19)
            ours: Any = functools.reduce(lambda it, step: step(it), steps, image)
            theirs = librarys_own(kind.forward)(preset, image)
    except Exception:
        return None
    return steps if torch.equal(ours, theirs) and ours.stride() == theirs.stride() else None
