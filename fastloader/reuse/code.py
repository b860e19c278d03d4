"""Snapshots of names, functions, classes and modules, and what is known of compiled ones."""

import ctypes
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from fastloader._core import Aspect, Tape
from fastloader.reuse import names, origin
from fastloader.reuse.libraries import ignored_in, library_of
from fastloader.reuse.names import WHOLE, Namespace
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import BOOKKEEPING, MISSING, Identity, Snapshot, Spot, Weight, pairs

_C_DATA = ctypes.Array.__mro__[-2]
_LEAVES_TRACE = "tells of the process, or changes it"
# The code of multiprocessing is not watched.
_TELL_OF_THE_PROCESS = (multiprocessing.current_process, multiprocessing.parent_process)


def add_name(snapshot: Snapshot, namespace: Namespace, key: str) -> int:
    """Returns the entry, which may be an earlier one."""
    if (entry := snapshot.names.get((id(namespace), key))) is not None:
        return entry
    spot, title, bare = Spot(snapshot, 0), names.title_of(namespace), key.removesuffix(WHOLE)
    if key == WHOLE:
        entry = _add_globals(spot, lambda _: namespace, namespace)
    else:
        # Of a module, only the members in use are recorded, unless it is used as a value.
        is_followed = key != bare or not issubclass(type(namespace.get(key)), ModuleType)
        is_import = namespace is sys.modules
        is_trusted = not is_import and origin.of_module(title) is CodeOwner.TRUSTED
        entry = spot.add(
            Aspect.NAME,
            (namespace, bare),
            partial(_write_name, namespace, bare),
            title=f"the module {bare}" if is_import else f"{title}.{bare}",
            flags=Tape.PARENT_ONLY * is_import | Tape.TRUSTED * is_trusted,
            followed=None if is_followed else (),
        )
    snapshot.names[id(namespace), key] = entry
    return entry


def _write_name(namespace: Namespace, key: str, _: object, saved: list[Any]) -> None:
    namespace[key] = saved[0]
    if saved[0] is MISSING:
        del namespace[key]


def _put_back(
    members: Mapping[str, Any],
    saved: list[Any],
    assign: Callable[[str, Any], object],
    remove: Callable[[str], object],
) -> None:
    wanted = dict(pairs(saved))
    for name in {*members, *wanted} - BOOKKEEPING:
        if name not in wanted:
            remove(name)
        elif wanted[name] is not members.get(name, MISSING):
            assign(name, wanted[name])


def _is_patch(member: object) -> bool:
    """Whether a member of a library's class or module is a function of the user's."""
    member = member.__func__ if type(member) in (staticmethod, classmethod) else member  # type: ignore[attr-defined]
    return (
        type(member) is FunctionType
        and names.is_a_modules(member.__globals__)
        and origin.of_module(origin.module_of_function(member)) is CodeOwner.USER
    )


def _add_globals(spot: Spot, read: Callable[[Any], Namespace], namespace: Namespace) -> int:
    def write(holder: object, saved: list[Any]) -> None:
        members = read(holder)
        _put_back(members, saved, members.__setitem__, members.pop)

    title = names.title_of(namespace)
    # Following all of a library's module would lead to everything that is imported.
    is_librarys = origin.of_module(title) is not CodeOwner.USER and names.is_a_modules(namespace)
    followed = [*filter(_is_patch, list(namespace.values()))] if is_librarys else None
    return spot.add(Aspect.NAMESPACE, read, write, "attributes", title=title, followed=followed)


def visit_module(spot: Spot, module: ModuleType) -> None:
    spot.probe(Identity)
    if spot.scope.follows_code:
        members = origin.members_of(module)
        if names.owner_of(members) is not CodeOwner.USER:
            spot.snapshot.held_modules.append(members)  # One of the user's is followed whole.
            if spot.scope.by_value:  # Only what code names counts, and not the library's caches.
                return
        _add_globals(spot, origin.members_of, members)


def _write_class(kind: type, saved: list[Any]) -> None:
    _put_back(vars(kind), saved, partial(type.__setattr__, kind), partial(type.__delattr__, kind))


def _is_data(member: object) -> bool:
    return not hasattr(type(member), "__get__") and not (
        callable(member) and not origin.is_written_in_python(type(member))
    )


def visit_class(spot: Spot, kind: type) -> None:
    owner, title, home = origin.of_class(kind), kind.__qualname__, origin.module_of(kind)
    spot.probe(Identity) if owner is CodeOwner.USER else spot.pin()
    ignored = ignored_in(home) if owner is CodeOwner.TRUSTED else frozenset()
    # The code of an ignored base keeps its state on the subclass, as tqdm's does.
    bases = kind.__mro__ if owner is CodeOwner.TRUSTED else ()
    is_ignored = title in ignored or any(WHOLE in ignored_in(origin.module_of(it)) for it in bases)
    if is_ignored or not spot.scope.follows_code:
        return
    if issubclass(kind, _C_DATA) and not hasattr(kind, "_restype_"):
        return  # Its instances are judged for themselves.
    if not origin.is_written_in_python(kind):
        return _judge_compiled(spot, home, None)
    # Under the user's promise nothing watches a library, so its state is not ours to rewrite.
    flags = Tape.PARENT_ONLY * (spot.scope.is_lenient and owner is not CodeOwner.USER)
    add = partial(spot.add, Aspect.NAMESPACE, None, _write_class, "attributes", title=title)
    if owner is CodeOwner.TRUSTED:
        members = dict(vars(kind))
        data = [it for name, it in members.items() if name not in ignored and _is_data(it)]
        add(flags=flags | Tape.TRUSTED, followed=data)
        # Tools that wrap a tensor's methods hold much state. What those name counts if they run.
        if kind is not torch.Tensor and (patches := [*filter(_is_patch, members.values())]):
            add(flags=flags, followed=patches)
    else:
        add(flags=flags)
    if kind.__bases__ != (object,) or type(kind) is not type or owner is CodeOwner.USER:
        flags = Tape.TRUSTED * (owner is CodeOwner.TRUSTED)
        spot.track(lambda it: [type(it), *it.__bases__], title=f"a base of {title}", flags=flags)


def _write_function(function: FunctionType, saved: list[Any]) -> None:
    if saved[-1] is MISSING:
        vars(function).clear()


def visit_function(spot: Spot, function: FunctionType) -> None:
    home, namespace = str(origin.module_of_function(function)), function.__globals__
    owner = origin.of_module(home)
    is_ignored = owner is CodeOwner.TRUSTED and WHOLE in ignored_in(home)
    if is_ignored or not spot.scope.follows_code or origin.only_seeds(function):
        spot.add(Aspect.FUNCTION, None, followed=())
        if function in _TELL_OF_THE_PROCESS:
            spot.concern(Weight.TRACE, _LEAVES_TRACE)
        return
    spot.add(Aspect.FUNCTION, None, _write_function, title=f"a variable of {function.__qualname__}")
    if not names.is_a_modules(namespace):
        _add_globals(spot, lambda it: it.__globals__, namespace)
    if owner is CodeOwner.USER and spot.scope.reads_code:
        spot.snapshot.unread.append(function)
    if owner is CodeOwner.USER and spot.scope.by_value:
        # The whole environment would differ from rank to rank.
        for variable in names.variables_read_by(function.__code__, namespace):
            spot.probe(partial(lambda name, _: os.environ.get(name), variable))


def is_method(function: Any) -> bool:
    """Of a compiled function. A plain one's `__self__` is its module, or its binder's record."""
    owner, home = getattr(function, "__self__", None), getattr(function, "__module__", None)
    return owner is not None and not isinstance(owner, ModuleType) and not isinstance(home, str)


def visit_compiled_function(spot: Spot, function: Any) -> None:
    if is_method(function):
        spot.track(lambda it: [it.__name__, it.__self__])
        return
    spot.pin()
    _judge_compiled(spot, home_of(function), function.__name__)


def _judge_compiled(spot: Spot, home: str, name: str | None) -> None:
    """`name` is a function's. What a class's instances leave behind is looked for directly."""
    library = library_of(home) if origin.of_module(home) is CodeOwner.TRUSTED else None
    if library is None:
        spot.concern(Weight.OPAQUE, f"comes from {home}, whose state cannot be seen")
    elif name in library.hidden_draws.split():
        spot.concern(Weight.OPAQUE, f"uses a generator inside {home}, which cannot be seen")
    elif name and library.leaves_trace(name):
        spot.concern(Weight.TRACE, _LEAVES_TRACE)


def home_of(function: Any) -> str:
    """The module of a compiled function. OpenCV's and static methods do not know theirs."""
    if isinstance(home := getattr(function, "__module__", None), str):
        return home
    outermost = function.__qualname__.partition(".")[0]
    for package in ("builtins", "torch", "numpy", "cv2"):
        root = origin.members_of(sys.modules.get(package))
        for members in [root, *map(origin.members_of, list(root.values()))]:
            found = members.get(outermost)
            if found is function or (isinstance(found, type) and "." in function.__qualname__):
                return package
    return "an extension"


def _cached(function: Any) -> list[Any]:
    """Its keys and results. A cache with a limit also has an index of them, which says nothing."""
    if not (info := function.cache_info()).currsize:
        return []
    held = [it for it in gc.get_referents(function) if it is not vars(function)]
    if info.maxsize is not None:
        held = [it for it in held if not _is_index(it)]
    return sorted(held, key=id)  # A hit changes their order.


def _is_index(held: Any) -> bool:
    return type(held) is dict and type(next(iter(held.values()), 0)).__name__ == "_lru_list_elem"


def visit_cached_function(spot: Spot, function: Any) -> None:
    if not spot.scope.follows_code:
        return
    spot.track(lambda it: [it.__wrapped__])
    # It copies the names of the function that it wraps. So it is a library's only if found there.
    found: Any = sys.modules.get(home := getattr(function, "__module__", None) or "")
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if found is not function or origin.of_module(home) is not CodeOwner.TRUSTED:
        is_empty = not function.cache_info().currsize
        spot.track(_cached, (lambda it, _: it.cache_clear()) if is_empty else None)
