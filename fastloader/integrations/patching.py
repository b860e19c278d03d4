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
from typing import Any

from torch.utils.data import DataLoader as StockLoader

from fastloader.compat import accelerate_internals, constructor
from fastloader.loader import DataLoader
from fastloader.resume.order_state import sampler_chain

_OWN_ARGUMENTS = ("reuse_workers", "worker_mode", "device", "max_restarts", "shortcuts")
_OWN_ATTRIBUTES = frozenset({*_OWN_ARGUMENTS, "_session"})

_is_patched = _follows_accelerate = False
_prepared: "weakref.WeakValueDictionary[object, DataLoader[Any]]" = weakref.WeakValueDictionary()


def patch() -> None:
    """Make every `torch.utils.data.DataLoader` that is built from now on a fastloader one.

    That includes subclasses, and the loaders that accelerate and the Hugging Face Trainer build.
    Calling it again does nothing.
    """
    global _is_patched
    _is_patched = True
    constructor.wrap()


def unpatch() -> None:
    """Undo `patch()`, if it was called. Loaders that were built meanwhile stay as they are."""
    global _is_patched
    _is_patched = False
    if not (_follows_accelerate and accelerate_internals.is_imported()):
        constructor.unwrap()


def follow_accelerate() -> None:
    """Sees to it that a loader which accelerate rebuilds from one of ours is ours too."""
    global _follows_accelerate
    if accelerate_internals.is_imported():
        constructor.wrap()
    elif not _follows_accelerate:
        accelerate_internals.at_import(constructor.wrap)
    _follows_accelerate = True


def _construct_as_ours(loader: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Constructs a torch loader as ours, under `patch()` or where accelerate rebuilds one."""
    given: Any = type(loader)
    if issubclass(given, DataLoader):  # Ours come here too, when their constructor calls torch's.
        return False
    original = accelerate_internals.loader_being_rebuilt()
    was_ours = isinstance(original, DataLoader)
    if not ((_is_patched or was_ours) and (kind := _counterpart(given))):
        return False
    loader.__class__ = kind
    if was_ours:
        kwargs.update({name: getattr(original, name) for name in _OWN_ARGUMENTS})
    DataLoader.__init__(loader, *args, **kwargs)
    if original is not None:
        _take_over_idle_workers(loader)
    return True


constructor.interceptor = _construct_as_ours


@functools.cache
def _counterpart(kind: type) -> type | None:
    """Makes the class with fastloader's DataLoader in the place of torch's, if that is safe."""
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


def _take_over_idle_workers(loader: DataLoader[Any]) -> None:
    """The Hugging Face Trainer prepares a loader for each evaluation, and accelerate keeps them
    all. Each would start workers of its own, and keep them to the end."""
    sampler = sampler_chain(loader)[-1]
    key = type(loader.dataset), type(sampler), loader.num_workers, loader.worker_mode
    if (earlier := _prepared.get(key)) is not None:
        before, session = earlier._session, loader._session
        if before.recorder.totals.batches and not before.keeper.is_in_use():
            before.hand_over(session)
    _prepared[key] = loader
