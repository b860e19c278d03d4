"""Pickles our objects by the names in stored_names.py, so that moving a file breaks no pickle.

Each object becomes a call of `fastloader._unpickle`, which carries the version of the format. The
pickles of earlier releases name private modules, for which a finder supplies stand-ins.
"""

import functools
import multiprocessing.context
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from fastloader.contract.stored_names import PLACES

VERSION = 1  # Add one when the last release would misread what an object now stores.
Class = TypeVar("Class", bound=type)


def places_of(name: str) -> list[tuple[str, str]]:
    """Lists the module and the attribute of a stored name: first its own, then those it has had."""
    places = (place.partition(":") for place in PLACES[name].split())
    return [(f"fastloader.{module}", attribute or name) for module, _, attribute in places]


_NAME_AT = {place: name for name in PLACES for place in places_of(name)}


@functools.cache
def find(name: str) -> Any:
    return pkgutil.resolve_name(":".join(places_of(name)[0]))


def is_pickling_for_worker() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


def storable(kind: Class) -> Class:
    """Makes the instances of a class, and of its subclasses, pickle through `_unpickle`."""

    def reduce(self: Any, protocol: int) -> Any:
        reduced = super(kind, self).__reduce_ex__(max(2, protocol))  # type: ignore[arg-type]
        # A worker runs this same code, and learns from the true names what it must import.
        if is_pickling_for_worker() or isinstance(reduced, str):
            return reduced
        call, ours = [reduced[0], *reduced[1]], []
        for at, item in enumerate(call):
            is_definition = issubclass(type(item), type | FunctionType)
            if is_definition and (name := _NAME_AT.get((item.__module__, item.__qualname__))):
                call[at] = name
                ours.append(at)
        return _unpickle, (VERSION, ours, *call), *reduced[2:]

    kind.__reduce_ex__ = reduce  # type: ignore[method-assign, assignment]
    return kind


def _unpickle(version: int, *stored: Any) -> Any:
    """Calls a function with its arguments. Stored names stand at the positions that come first."""
    if version > VERSION:
        raise ValueError(
            f"Cannot load this pickle: a later fastloader wrote it in format {version}, and this "
            f"one reads up to format {VERSION}. Run `pip install --upgrade fastloader`."
        )
    ours, *call = stored
    for at in ours:
        call[at] = find(call[at])
    return call[0](*call[1:])


class _FormerModules:
    """Stands in for a module that is gone, with only the names that pickles look for there."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith("fastloader.")
        is_former = is_ours and any(f"{module}.".startswith(f"{name}.") for module, _ in _NAME_AT)
        return ModuleSpec(name, self, is_package=True) if is_former else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def look_up(attribute: str) -> Any:
            if name := _NAME_AT.get((module.__name__, attribute)):
                return find(name)
            raise AttributeError(f"{module.__name__} exists only so that old pickles load.")

        vars(module)["__getattr__"] = look_up


sys.meta_path.append(_FormerModules())  # As the last, it is asked only for what does not exist.
