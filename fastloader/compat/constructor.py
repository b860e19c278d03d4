"""A wrapper around the constructor of torch's DataLoader."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

# Given the instance and its arguments. Returns whether it has constructed the instance itself.
Interceptor = Callable[[Any, tuple[Any, ...], dict[str, Any]], bool]

_wrapper: Callable[..., None] | None = None
interceptor: Interceptor | None = None  # Set by patching.py.


def wrap() -> None:
    global _wrapper
    if any(layer is _wrapper for layer in _layers(DataLoader.__init__)):
        return
    stock_init = DataLoader.__init__

    @functools.wraps(stock_init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (interceptor and interceptor(self, args, kwargs)):
            stock_init(self, *args, **kwargs)

    DataLoader.__init__ = _wrapper = construct  # type: ignore[method-assign]


def unwrap() -> None:
    if DataLoader.__init__ is _wrapper:  # Under another library's wrapper it stays, and idles.
        DataLoader.__init__ = _layers(_wrapper)[1]  # type: ignore[method-assign]


def _layers(function: Any) -> list[Any]:
    inner = getattr(function, "__wrapped__", None)
    return [function, *(_layers(inner) if inner else ())]
