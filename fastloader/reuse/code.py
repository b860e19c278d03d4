"""Snapshots of functions, classes and modules: whatever state the user's code can name."""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from fastloader.reuse import origin
from fastloader.reuse.origin import Origin
from fastloader.reuse.snapshot import Doubt, Identity, Snapshot

_MISSING = object()
_REFLECTIVE = frozenset({"globals", "eval", "exec", "__import__"})
# What Python keeps beside the user's definitions, or caches there on first use.
_BOOKKEEPING = frozenset(
    {
        *("__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__"),
        *("__annotations__", "__annotations_cache__", "__slotnames__", "_abc_impl", "__doc__"),
        *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"),
        *("__dict__", "__weakref__", "__type_params__"),
        *("__annotate__", "__annotate_func__", "__conditional_annotations__"),
    }
)


def pass_over_library(snapshot: Snapshot, module_name: object, label: str) -> None:
    if snapshot.scope.doubts_libraries:
        raise Doubt(f"{label} comes from {module_name}, whose state cannot be seen")


def track_namespace(
    snapshot: Snapshot,
    label: str,
    namespace: Mapping[str, Any],
    names: Iterable[str] | None,
    assign: Callable[[str, Any], object],
    remove: Callable[[str], object],
) -> None:
    """Track the given names of a class or module, or all of them."""
    fixed = None if names is None else list(names)

    def read() -> list[Any]:
        keys = fixed if fixed is not None else sorted(namespace.keys() - _BOOKKEEPING)
        return [*keys, *[namespace.get(key, _MISSING) for key in keys]]

    def write(saved: list[Any]) -> None:
        half = len(saved) // 2
        wanted = dict(zip(saved[:half], saved[half:], strict=True))
        now = read()
        for key in {*now[: len(now) // 2], *wanted}:
            value = wanted.get(key, _MISSING)
            if value is namespace.get(key, _MISSING):
                continue
            if value is _MISSING:
                remove(key)
            else:
                assign(key, value)

    snapshot.track(label, "attributes", read, write)


def _track_globals(
    snapshot: Snapshot, label: str, namespace: dict[str, Any], names: Iterable[str] | None
) -> None:
    track_namespace(snapshot, label, namespace, names, namespace.__setitem__, namespace.pop)


def visit_module(snapshot: Snapshot, module: ModuleType, label: str) -> None:
    snapshot.note(label, Identity(module))
    source = origin.of_module(module.__name__)
    if source is Origin.LIBRARY:
        pass_over_library(snapshot, module.__name__, label)
    elif source is Origin.USER:
        _track_globals(snapshot, module.__name__, vars(module), None)


def visit_class(snapshot: Snapshot, kind: type, label: str) -> None:
    snapshot.note(label, Identity(kind))
    source = origin.of_class(kind)
    if source is Origin.LIBRARY:
        pass_over_library(snapshot, kind.__module__, label)
    elif source is Origin.USER:
        label = kind.__qualname__
        assign, remove = partial(type.__setattr__, kind), partial(type.__delattr__, kind)
        track_namespace(snapshot, label, vars(kind), None, assign, remove)
        snapshot.track(f"a base of {label}", "parts", lambda: [type(kind), *kind.__bases__])


def visit_function(snapshot: Snapshot, function: FunctionType, label: str) -> None:
    snapshot.probe(label, lambda: Identity(function.__code__))
    if origin.only_seeds(function):
        return
    # Not __module__, which a decorator's wrapper copies from the function that it wraps.
    module_name = function.__globals__.get("__name__")
    source = origin.of_module(module_name)
    if source is Origin.LIBRARY:
        pass_over_library(snapshot, module_name, label)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        snapshot.hold(f"{name}, which {function.__qualname__} closes over,", "parts", [cell])
    if source is Origin.USER:
        snapshot.track(
            function.__qualname__,
            "parts",
            lambda: [function.__defaults__, function.__kwdefaults__, function.__dict__],
        )
        _visit_mentions(snapshot, function, module_name or function.__qualname__)


def visit_cell(snapshot: Snapshot, cell: CellType, label: str) -> None:
    def read() -> list[Any]:
        try:
            return [cell.cell_contents]
        except ValueError:
            return []

    def write(saved: list[Any]) -> None:
        if saved:
            cell.cell_contents = saved[0]
        else:
            del cell.cell_contents

    snapshot.track(label, "parts", read, write)


def _visit_mentions(snapshot: Snapshot, function: FunctionType, module_name: str) -> None:
    mentioned, namespace = origin.mentions(function.__code__), function.__globals__
    built_in = [name for name in mentioned.globals if name not in namespace]
    for name in _REFLECTIVE.intersection(built_in):
        if snapshot.scope.doubts_libraries:
            raise Doubt(f"{function.__qualname__} calls {name}()")
        _track_globals(snapshot, module_name, namespace, None)
    _track_globals(snapshot, module_name, namespace, mentioned.globals)
    _track_globals(snapshot, "builtins", vars(builtins), built_in)

    modules = [namespace.get(name) for name in mentioned.globals]
    for name, level in mentioned.imports:
        name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
        if name in sys.modules:
            imported = [sys.modules[name], sys.modules.get(name.partition(".")[0])]
            snapshot.hold(f"the import of {name} in {function.__qualname__}", "parts", imported)
            modules += imported
        elif origin.of_module(name) is not Origin.TRUSTED:
            pass_over_library(snapshot, name, f"an import in {function.__qualname__}")

    # Of a trusted module only the members in use are tracked: `sys.argv`, a replaced `np.load`.
    seen = set()
    while modules:
        module = modules.pop()
        if type(module) is not ModuleType or module in seen:
            continue
        seen.add(module)
        if origin.of_module(module.__name__) is Origin.TRUSTED:
            members = vars(module)
            used = [name for name in mentioned.attributes if name in members]
            _track_globals(snapshot, module.__name__, members, used)
            modules += [members[name] for name in used]
