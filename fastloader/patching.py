"""`patch()`: a loader that is built as torch's becomes fastloader's while it is constructed.

No name is rebound. So code that imported torch's class earlier is reached too, and
`isinstance(x, torch.utils.data.DataLoader)` means what it did. Frameworks depend on that:
accelerate, for one, silently leaves a loader unsharded if it fails that test.
"""

import dis
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader as StockLoader

from fastloader.callers import callers
from fastloader.epoch.chance import sampler_chain
from fastloader.loader import DataLoader

_OWN_ARGUMENTS = ("reuse_workers", "worker_mode", "device", "max_restarts", "shortcuts")
_OWN_ATTRIBUTES = frozenset({*_OWN_ARGUMENTS, "_session"})
_MAX_CALLERS = 8

_is_patched = False
_hook: Callable[..., None] | None = None
_prepared: "weakref.WeakValueDictionary[object, DataLoader[Any]]" = weakref.WeakValueDictionary()


def patch() -> None:
    """Make every `torch.utils.data.DataLoader` that is built from now on a fastloader one.

    That includes subclasses, and the loaders that accelerate and the Hugging Face Trainer build.
    Calling it again does nothing.
    """
    global _is_patched, _hook
    _is_patched = True
    if not any(layer is _hook for layer in _layers(StockLoader.__init__)):
        _hook = _constructor(StockLoader.__init__)
        StockLoader.__init__ = _hook  # type: ignore[method-assign]


def unpatch() -> None:
    """Undo `patch()`, if it was called. Loaders that were built meanwhile stay as they are."""
    global _is_patched
    _is_patched = False
    if StockLoader.__init__ is _hook:  # Under another library's wrapper it stays, and idles.
        StockLoader.__init__ = _layers(_hook)[1]  # type: ignore[method-assign]


def _layers(function: Any) -> list[Any]:
    inner = getattr(function, "__wrapped__", None)
    return [function, *(_layers(inner) if inner else ())]


def _constructor(stock_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        given: Any = type(self)  # Ours come here too, when their constructor calls torch's.
        if _is_patched and not issubclass(given, DataLoader) and (kind := _counterpart(given)):
            self.__class__ = kind
            original = _being_rebuilt_by_accelerate()
            if isinstance(original, DataLoader):
                kwargs.update({name: getattr(original, name) for name in _OWN_ARGUMENTS})
            DataLoader.__init__(self, *args, **kwargs)
            if original is not None:
                _take_over_idle_workers(self)
        else:
            stock_init(self, *args, **kwargs)

    return construct


@functools.cache
def _counterpart(kind: type) -> type | None:
    """The class with fastloader's DataLoader in the place of torch's, if that is safe."""
    if kind is StockLoader:
        return DataLoader
    if taken := _OWN_ATTRIBUTES & _names_used_by(kind):
        warnings.warn(
            f"fastloader.patch() leaves {kind.__qualname__} to torch's DataLoader, since it uses "
            f"the name {min(taken)!r}, which has a meaning in fastloader's.",
            stacklevel=4,
        )
        return None

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (kind,), vars(self)

    members: dict[str, Any] = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    if kind.__reduce__ is object.__reduce__:  # pickle could not find this class by its name.
        members["__reduce__"] = reduce
    return type(kind)(kind.__name__, (kind, DataLoader), members)


def _blank(kind: type) -> Any:
    return object.__new__(_counterpart(kind) or kind)


def _names_used_by(kind: type) -> set[str]:
    names: set[str] = set()
    for base in set(kind.__mro__) - set(StockLoader.__mro__):
        names.update(vars(base))
        for member in filter(inspect.isfunction, vars(base).values()):
            code = getattr(inspect.unwrap(member), "__code__", member.__code__)
            steps = dis.get_instructions(code)
            names.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return names


def _being_rebuilt_by_accelerate() -> Any:
    """accelerate builds a loader of its own from torch's attributes of the one that it is given."""
    for module, frame in callers(_MAX_CALLERS):
        if module == "accelerate.data_loader" and "dataloader" in frame.f_locals:
            original = frame.f_locals["dataloader"]
            return vars(original).get("base_dataloader", original)
    return None


def _take_over_idle_workers(loader: DataLoader[Any]) -> None:
    """The Hugging Face Trainer prepares a loader for each evaluation, and accelerate keeps them
    all. Each would start workers of its own, and keep them to the end."""
    sampler = sampler_chain(loader)[-1]
    key = type(loader.dataset), type(sampler), loader.num_workers, loader.worker_mode
    if (earlier := _prepared.get(key)) is not None:
        before, session = earlier._session, loader._session
        if before.recorder.batches and not before.crew.is_in_use():
            session.crew, session.recorder = before.crew, before.recorder
    _prepared[key] = loader
