"""`patch()`: a loader that is built as torch's becomes fastloader's while it is constructed.

No name is rebound. So code that imported torch's class earlier is reached too, and
`isinstance(x, torch.utils.data.DataLoader)` means what it did. Frameworks depend on that:
accelerate, for one, silently leaves a loader unsharded if it fails that test.
"""

import functools
import warnings
import weakref
from typing import Any

from torch.utils.data import DataLoader as StockLoader

from fastloader.compat import accelerate_internals, constructor, torchdata_internals
from fastloader.compat.frames import users_stack_level
from fastloader.epoch.arguments import Options, checked, names_used_by, options_of
from fastloader.loader import DEFAULT_ARGUMENTS, DataLoader
from fastloader.resume.order_state import sampler_chain

_SESSION = "_session"
_USES_OUR_NAME = f"it uses the name {_SESSION!r}, which has a meaning in fastloader's DataLoader"

_is_patched = _follows_accelerate = False
_prepared: "weakref.WeakValueDictionary[object, DataLoader[Any]]" = weakref.WeakValueDictionary()


def patch(**defaults: Any) -> None:
    """Make every `torch.utils.data.DataLoader` that is built from now on a fastloader one.

    That includes subclasses, torchdata's StatefulDataLoader, and the loaders that accelerate and
    the Hugging Face Trainer build. Calling it again only adds to the defaults.

    Args:
        **defaults: fastloader's own arguments, such as `cache="50%"`, for each loader that is built
            from now on without them.
    """
    global _is_patched
    for name, value in defaults.items():
        if name not in Options._fields:
            raise TypeError(f"patch() takes only {', '.join(Options._fields)}, and not {name!r}")
        checked(None, name, value)
    DEFAULT_ARGUMENTS.update(defaults)
    _is_patched = True
    constructor.wrap()


def unpatch() -> None:
    """Undo `patch()`, if it was called. Loaders that were built meanwhile stay as they are."""
    global _is_patched
    _is_patched = False
    DEFAULT_ARGUMENTS.update(Options._field_defaults)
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
    _become(loader, kind)
    if was_ours:
        kwargs.update(options_of(original)._asdict())
    DataLoader.__init__(loader, *args, **kwargs)
    if original is not None:
        _take_over_idle_workers(loader)
    return True


def _adopt_if_stateful(loader: Any) -> None:
    """torchdata's loader has a copy of torch's constructor, and is made ours as that ends."""
    given: Any = type(loader)
    is_due = _is_patched and _is_stateful(given) and not issubclass(given, DataLoader)
    if is_due and (kind := _counterpart(given)):
        _become(loader, kind)
        DataLoader._take_options(loader, Options._make(map(DEFAULT_ARGUMENTS.get, Options._fields)))


def _become(loader: Any, kind: Any) -> None:
    loader.__class__ = kind
    if taken := {name: it for name, it in Options()._asdict().items() if name in vars(loader)}:
        loader._options_apart = {**kind._options_apart, **taken}


def _is_stateful(kind: type) -> bool:
    return issubclass(kind, torchdata_internals.loader_class() or ())


constructor.interceptor, constructor.when_built = _construct_as_ours, _adopt_if_stateful


def why_not_reached(loader: Any) -> str:
    """Says why torch's iterator, and not ours, is running a pass."""
    if isinstance(loader, DataLoader):
        if (recorder := loader._session.recorder).lane == "torch":
            return recorder.lane_detail
    elif isinstance(loader, StockLoader):
        is_refused = _SESSION in names_used_by(type(loader))
        return _USES_OUR_NAME if is_refused else "torch's constructor did not run under patch()"
    return "it builds its iterator itself"


@functools.cache
def _counterpart(kind: type) -> type | None:
    """Makes the class with fastloader's DataLoader in the place of torch's, if that is safe."""
    if kind is StockLoader:
        return DataLoader
    if _SESSION in (used := names_used_by(kind)):
        text = f"fastloader.patch() leaves {kind.__qualname__} to torch, since {_USES_OUR_NAME}."
        warnings.warn(text, stacklevel=users_stack_level())
        return None

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (kind,), vars(self)

    members: dict[str, Any] = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "_options_apart": {name: it for name, it in Options()._asdict().items() if name in used},
        "_has_own_checkpoints": hasattr(kind, "load_state_dict"),
    }
    if kind.__reduce__ is object.__reduce__:  # pickle could not find this class by its name.
        members["__reduce__"] = reduce
    ours: type = DataLoader
    if _is_stateful(kind):
        from fastloader.integrations import stateful

        ours = stateful.counterpart(torchdata_internals.loader_class())
    return type(kind)(kind.__name__, (ours,) if issubclass(ours, kind) else (kind, ours), members)


def _blank(kind: type) -> Any:
    return object.__new__(_counterpart(kind) or kind)


def _take_over_idle_workers(loader: DataLoader[Any]) -> None:
    """The Hugging Face Trainer prepares a loader for each evaluation, and accelerate keeps them
    all. Each would start workers of its own, and keep them to the end."""
    sampler = sampler_chain(loader)[-1]
    key = type(loader.dataset), type(sampler), loader.num_workers, options_of(loader).worker_mode
    if (earlier := _prepared.get(key)) is not None:
        before, session = earlier._session, loader._session
        if before.recorder.totals.batches and not before.keeper.is_in_use():
            before.hand_over(session)
    _prepared[key] = loader
