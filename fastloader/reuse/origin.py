"""Whose code is this: the user's, a library's that we know, or another library's?

The user's is whatever no package manager has installed, and so may be edited at any time.
"""

import enum
import functools
import glob
import importlib.util
import os
import site
import sys
import sysconfig
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from fastloader.reuse.libraries import library_of


class CodeOwner(enum.Enum):
    USER = enum.auto()
    TRUSTED = enum.auto()
    LIBRARY = enum.auto()


# The `worker_init_fn`s that frameworks add. They only seed, from torch's seed.
_SEEDING_FUNCTIONS = frozenset(
    {
        ("lightning.fabric.utilities.seed", "pl_worker_init_function"),
        ("lightning_fabric.utilities.seed", "pl_worker_init_function"),
        ("transformers.trainer_utils", "seed_worker"),
    }
)

_CLASS_MAKERS = ("abc", "types", "dataclasses", "typing")
CACHED_FUNCTION = type(functools.cache(print))
_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7


def module_of_function(function: FunctionType) -> object:
    """Not `__module__`, which a decorator's wrapper copies from the function that it wraps."""
    return function.__globals__.get("__name__")


def only_seeds(function: object) -> bool:
    if isinstance(function, functools.partial):
        function = function.func
    return (
        isinstance(function, FunctionType)
        and (module_of_function(function), function.__code__.co_name) in _SEEDING_FUNCTIONS
    )


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def members_of(module: object) -> dict[str, Any]:
    """Unlike `vars`, it does not wake a module that loads itself on first use."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _path_of(package: str) -> str:
    members = members_of(sys.modules.get(package))
    path = members.get("__file__") or next(iter(members.get("__path__") or ()), "")
    return str(path)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    return tuple(
        os.path.join(folder, "") for folder in [*folders, f"{sys.base_prefix}{os.sep}DLLs"]
    )


@functools.cache
def _is_installed(path: str) -> bool:
    """Of a top-level module or package. A folder on PYTHONPATH may hold installed ones too."""
    is_package = os.path.basename(path).startswith("__init__.")
    folder = os.path.dirname(os.path.dirname(path) if is_package else path)
    return path.startswith(_library_folders()) or any(glob.iglob("*.dist-info", root_dir=folder))


def is_local(name: str) -> bool:
    """Tells whether the module is a file outside the places where packages are installed."""
    return bool(path := _path_of(package_of(name))) and not _is_installed(path)


def of_module(name: object) -> CodeOwner:
    if not isinstance(name, str) or name in ("__main__", "__mp_main__"):
        return CodeOwner.USER
    package = package_of(name)
    module, known = sys.modules.get(package), _known.get(package)
    if known and module is not None and known[0]() is module:
        return known[1]
    owner = _decide(package, _path_of(package))
    if issubclass(type(module), ModuleType):
        _known[package] = weakref.ref(module), owner
    return owner


def is_users_file(name: str) -> bool:
    return of_module(name) is CodeOwner.USER and "__file__" in members_of(sys.modules.get(name))


def of_import(name: str) -> CodeOwner:
    """Of a module that is about to be imported."""
    package = package_of(name)
    if package in sys.modules or not (spec := importlib.util.find_spec(package)):
        return of_module(name)
    paths = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return _decide(package, next(iter(paths or ()), None) or "")


# Weakly: at exit Python wipes each module that is still held, and its objects' __del__ then fails.
_known: dict[str, tuple["weakref.ref[object]", CodeOwner]] = {}


def _decide(package: str, path: str) -> CodeOwner:
    is_installed = _is_installed(path) if path else package in sys.stdlib_module_names
    # Many projects have a `datasets.py` of their own. A library's checkout has a version.
    is_checkout = package == "fastloader" or "__version__" in members_of(sys.modules.get(package))
    if library_of(package) and (is_installed or is_checkout):
        return CodeOwner.TRUSTED
    return CodeOwner.LIBRARY if is_installed else CodeOwner.USER


def module_of(kind: type) -> str:
    """On the type of Cython's functions, `__module__` is its instances' descriptor and no name."""
    return kind.__module__ if isinstance(kind.__module__, str) else ""


def of_class(kind: type) -> CodeOwner:
    origin = of_module(kind.__module__)
    if origin is CodeOwner.TRUSTED and is_written_in_python(kind):
        # A class that the user made with type() or make_dataclass() carries its maker's module.
        members = members_of(sys.modules.get(kind.__module__))
        if kind.__module__ in _CLASS_MAKERS and kind.__qualname__.partition(".")[0] not in members:
            return CodeOwner.USER
    return origin


def is_written_in_python(kind: type) -> bool:
    """Tells whether the class adds nothing to its instances but a dict and slots."""
    flags = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES)
    return flags == _HEAP_TYPE and not isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
