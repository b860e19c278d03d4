"""Wrappers that notice a DataLoader of torch's while it is being built."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

# Given the instance and its arguments. Returns whether it has constructed the instance itself.
Interceptor = Callable[[Any, tuple[Any, ...], dict[str, Any]], bool]

# torch's constructor ends by setting this, and so do the copies of it that some subclasses have.
_IS_BUILT = "_DataLoader__initialized"

_wrappers: dict[str, Callable[..., None]] = {}
# patching.py sets these.
interceptor: Interceptor | None = None
when_built: Callable[[Any], None] | None = None


def _construct(stock: Any) -> Any:
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (interceptor and interceptor(self, args, kwargs)):
            stock(self, *args, **kwargs)

    return construct


def _assign(stock: Any) -> Any:
    def assign(self: Any, name: str, value: Any) -> None:
        stock(self, name, value)
        if name == _IS_BUILT and value and when_built:
            when_built(self)

    return assign


def wrap() -> None:
    for name, around in (("__init__", _construct), ("__setattr__", _assign)):
        stock = getattr(DataLoader, name)
        if _wrappers.get(name) not in _layers(stock):
            _wrappers[name] = functools.wraps(stock)(around(stock))
            setattr(DataLoader, name, _wrappers[name])


def unwrap() -> None:
    for name, wrapper in _wrappers.items():
        if getattr(DataLoader, name) is wrapper:  # Under another library's it stays, and idles.
            setattr(DataLoader, name, _layers(wrapper)[1])


def _layers(function: Any) -> list[Any]:
    inner = getattr(function, "__wrapped__", None)
    return [function, *(_layers(inner) if inner else ())]
