"""Snapshots of functions, classes and modules: whatever state the user's code can name."""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch

from fastloader._core import Tape
from fastloader.reuse import origin
from fastloader.reuse.libraries import TRUSTED
from fastloader.reuse.mentions import Mentions, mentions
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import BOOKKEEPING, MISSING, Identity, Spot, Uncomparable, pairs

_REFLECTIVE = frozenset({"globals", "eval", "exec", "__import__"})


def note_origin(
    spot: Spot, source: CodeOwner, module_name: object, label: str | None = None
) -> None:
    """For all code that the walk meets. Raises Uncomparable for an untrusted library."""
    if source is CodeOwner.USER:
        spot.snapshot.user_packages.add(origin.package_of(module_name))
    elif source is CodeOwner.TRUSTED:
        _meet_library(spot, origin.package_of(module_name))
    elif spot.scope.refuses_libraries:
        predicate = f"comes from {module_name}, whose state cannot be seen"
        raise Uncomparable(f"{label} {predicate}") if label else spot.uncomparable(predicate)


def _meet_library(spot: Spot, package: str) -> None:
    if package in spot.snapshot.libraries or package not in TRUSTED:
        return
    spot.snapshot.libraries.add(package)
    library = TRUSTED[package]
    if spot.scope.follows_functions:
        for tables, flags in ((library.options, 0), (library.registries, Tape.PARENT_ONLY)):
            for module_name, names in tables.items():
                _track_settings(spot, module_name, names.split(), flags)
        if (
            library.hidden
            and package in sys.modules
            and origin.of_module(package) is not CodeOwner.USER
        ):
            library.hidden(spot, sys.modules[package])
    for used in library.uses.split():
        _meet_library(spot, used)


def _track_settings(spot: Spot, module_name: str, names: list[str], flags: int) -> None:
    """A worker puts options back. It leaves registries alone, as its own imports add to them."""
    module = sys.modules.get(module_name)
    if module is None:
        title = f"the settings of {module_name}"
        spot.probe(lambda _: module_name in sys.modules, title=title, flags=Tape.PARENT_ONLY)
    elif not flags:
        _track_names(spot, module_name, vars(module), names)
    else:
        read = partial(_contents, vars(module), names)
        spot.track(read, title=f"the registries of {module_name}", flags=flags, followed=())


def _contents(namespace: dict[str, Any], names: list[str], _: object) -> list[Any]:
    found = [namespace.get(name) for name in names]
    for each in found:  # It grows meanwhile.
        if type(each) is dict:
            found += [*each, *each.values()]
        elif type(each) is list:
            found += each
    return found


def _put_back(
    namespace: Mapping[str, Any],
    names: Iterable[str],
    saved: list[Any],
    assign: Callable[[str, Any], object],
    remove: Callable[[str], object],
) -> None:
    wanted = dict(pairs(saved))
    for name in {*names, *wanted}:
        value = wanted.get(name, MISSING)
        if value is namespace.get(name, MISSING):
            continue
        if value is MISSING:
            remove(name)
        else:
            assign(name, value)


def _track_names(
    spot: Spot,
    title: str,
    namespace: dict[str, Any],
    names: Iterable[str],
    is_followed: Callable[[str], bool] = lambda _: True,
) -> None:
    tracked = spot.snapshot.scratch.setdefault(id(namespace), set())
    keys = [name for name in names if name not in tracked and name not in BOOKKEEPING]
    if not keys:
        return
    tracked.update(filter(is_followed, keys))
    absent = [MISSING] * len(keys)
    spot.track(
        lambda _: [*keys, *map(namespace.get, keys, absent)],
        lambda _, saved: _put_back(namespace, (), saved, namespace.__setitem__, namespace.pop),
        "attributes",
        title=title,
        followed=[namespace.get(name) for name in keys if is_followed(name)],
        drawn="globals" if origin.of_module(title) is CodeOwner.USER else None,
    )


def _track_all_globals(spot: Spot, title: str, namespace: dict[str, Any]) -> None:
    def write(_: object, saved: list[Any]) -> None:
        names = namespace.keys() - BOOKKEEPING
        _put_back(namespace, names, saved, namespace.__setitem__, namespace.pop)

    spot.track_namespace(lambda _: namespace, write, title=title, drawn="globals")


def visit_module(spot: Spot, module: ModuleType) -> None:
    spot.probe(Identity)
    if not spot.scope.follows_functions:
        return
    source = origin.of_module(module.__name__)
    note_origin(spot, source, module.__name__)
    if source is CodeOwner.USER:
        _track_all_globals(spot, module.__name__, vars(module))


def _write_class(kind: type, saved: list[Any]) -> None:
    assign, remove = partial(type.__setattr__, kind), partial(type.__delattr__, kind)
    _put_back(vars(kind), vars(kind).keys() - BOOKKEEPING, saved, assign, remove)


def _is_users_patch(member: object, kind: type) -> bool:
    """Tools that wrap torch's methods hold much state, and none of it shows in a sample."""
    member = getattr(member, "__func__", None) if type(member) in _METHOD_KINDS else member
    if type(member) is not FunctionType or kind is torch.Tensor:
        return False
    module_name = origin.module_of_function(member)
    return origin.of_module(module_name) is CodeOwner.USER and not origin.is_installed(
        str(module_name)
    )


_METHOD_KINDS = (staticmethod, classmethod)


def visit_class(spot: Spot, kind: type) -> None:
    spot.probe(Identity)
    if not spot.scope.follows_classes:
        return
    source, title = origin.of_class(kind), kind.__qualname__
    note_origin(spot, source, kind.__module__)
    if source is CodeOwner.USER:
        spot.track_namespace(lambda it: it, _write_class, title=title, drawn="globals")
    elif source is CodeOwner.TRUSTED and origin.is_written_in_python(kind):
        # Enough to see the parent patch it. What the library's own members hold is its affair.
        patches = [member for member in vars(kind).values() if _is_users_patch(member, kind)]
        spot.track_namespace(
            lambda it: it, None, title=title, flags=Tape.PARENT_ONLY, followed=patches
        )
    else:
        if source is CodeOwner.LIBRARY:
            spot.snapshot.foreign_types.add(kind)
        return
    spot.track(lambda it: [type(it), *it.__bases__], title=f"a base of {title}")


def visit_function(spot: Spot, function: FunctionType) -> None:
    spot.probe(lambda it: Identity(it.__code__))
    if not spot.scope.follows_functions or origin.only_seeds(function):
        return
    module_name = origin.module_of_function(function)
    source, title = origin.of_module(module_name), function.__qualname__
    note_origin(spot, source, module_name)
    for place, name in enumerate(function.__code__.co_freevars):
        label = f"{name}, which {title} closes over,"
        spot.track(partial(_cell_at, place), title=label)
    if source is CodeOwner.USER:
        spot.track(lambda it: [it.__defaults__, it.__kwdefaults__, it.__dict__], title=title)
        _visit_mentions(spot, function, str(module_name or title))


def _cell_at(place: int, function: Any) -> list[CellType]:
    return [function.__closure__[place]]


def _in_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _write_cell(cell: CellType, saved: list[Any]) -> None:
    if saved:
        cell.cell_contents = saved[0]
    else:
        del cell.cell_contents


def visit_cell(spot: Spot, _: CellType) -> None:
    spot.track(_in_cell, _write_cell)


def _visit_mentions(spot: Spot, function: FunctionType, module_name: str) -> None:
    mentioned, namespace = mentions(function.__code__), function.__globals__
    built_in = [name for name in mentioned.globals if name not in namespace]
    for name in _REFLECTIVE.intersection(built_in):
        if spot.scope.refuses_libraries:
            raise Uncomparable(f"{function.__qualname__} calls {name}()")
        _track_all_globals(spot, module_name, namespace)
    if "__subclasses__" in mentioned.attributes and spot.scope.refuses_libraries:
        raise Uncomparable(f"{function.__qualname__} calls __subclasses__()")
    _track_members(spot, module_name, namespace, mentioned.globals, mentioned)
    _track_names(spot, "builtins", vars(builtins), built_in)

    modules = [namespace.get(name) for name in mentioned.globals]
    modules += [held for cell in function.__closure__ or () for held in _in_cell(cell)]
    for name, level in mentioned.imports:
        name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
        modules += _visit_import(spot, name, f"the import of {name} in {function.__qualname__}")

    # Of a module only the members in use are tracked: `sys.argv`, `utils.read`, a new `np.load`.
    seen = set()
    while modules:
        module = modules.pop()
        if type(module) is not ModuleType or module in seen:
            continue
        seen.add(module)
        members, source = vars(module), origin.of_module(module.__name__)
        if source is CodeOwner.LIBRARY:
            continue
        note_origin(spot, source, module.__name__)
        # A name that a library lacks now is one that it will import by itself when asked.
        used = [
            name for name in mentioned.attributes if name in members or source is CodeOwner.USER
        ]
        used += ["__getattr__"] * (source is CodeOwner.USER)
        _track_members(spot, module.__name__, members, used, mentioned)
        modules += map(members.get, used)


def _track_members(
    spot: Spot, title: str, namespace: dict[str, Any], names: Iterable[str], mentioned: Mentions
) -> None:
    def is_followed(name: str) -> bool:
        """A module of the user's is walked whole only if the code can get at any of its names."""
        member = namespace.get(name)
        return (
            type(member) is not ModuleType
            or name in mentioned.passed_on
            or origin.of_module(member.__name__) is not CodeOwner.USER
        )

    _track_names(spot, title, namespace, names, is_followed)


def _visit_import(spot: Spot, name: str, label: str) -> list[Any]:
    """An import statement inside a function. Returns the modules that it can bind."""
    package = origin.package_of(name)
    if name in sys.modules:
        spot.track(lambda _: [sys.modules.get(name), sys.modules.get(package)], title=label)
        return [sys.modules[name], sys.modules.get(package)]
    source = origin.of_module(name)
    note_origin(spot, source, name, label)
    if source is CodeOwner.USER and spot.scope.refuses_libraries:
        raise Uncomparable(f"{label} has not run in the parent, so its state cannot be seen")
    spot.probe(lambda _: name in sys.modules, title=label, flags=Tape.PARENT_ONLY)
    return []


def visit_compiled_function(spot: Spot, function: Any) -> None:
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        spot.track(lambda it: [it.__name__, it.__self__])
        return
    spot.probe(Identity)
    module_name = getattr(function, "__module__", None) or _exporter_of(function)
    source = origin.of_module(module_name)
    library = TRUSTED.get(origin.package_of(module_name))
    if (
        source is CodeOwner.TRUSTED
        and library
        and function.__name__ in library.hidden_draws.split()
    ):
        raise spot.uncomparable(f"uses a generator inside {module_name}, which cannot be seen")
    # Compiled code of the user's can hide as much as a library's.
    note_origin(spot, source if source is CodeOwner.TRUSTED else CodeOwner.LIBRARY, module_name)


def _exporter_of(function: Any) -> str:
    """For a function that does not know its module, as OpenCV's and static methods do not."""
    outermost = function.__qualname__.partition(".")[0]
    for package in ("builtins", *(name for name, known in TRUSTED.items() if known.hidden_draws)):
        root = getattr(sys.modules.get(package), "__dict__", {})
        for members in [root, *(vars(m) for m in root.values() if type(m) is ModuleType)]:
            found = members.get(outermost)
            if found is function or (isinstance(found, type) and "." in function.__qualname__):
                return package
    return "an extension"


def visit_cached_function(spot: Spot, function: Any) -> None:
    if not spot.scope.follows_functions:
        return
    spot.track(lambda it: [it.__wrapped__])
    # It copies the names of the function that it wraps. So it is a library's only if found there.
    found: Any = sys.modules.get(getattr(function, "__module__", None) or "")
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if found is function and origin.of_module(function.__module__) is not CodeOwner.USER:
        return
    if function.cache_info().currsize:
        raise spot.uncomparable("has cached results, which cannot be seen")
    spot.probe(lambda it: it.cache_info(), lambda it, _: it.cache_clear())
