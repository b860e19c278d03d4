"""Whose code is this: the user's, a library's that we trust to hide no state, or another's?

The user's is whatever is not a known library, wherever it is installed.
"""

import enum
import functools
import os
import site
import sys
import sysconfig
import weakref
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, FunctionType, ModuleType

from fastloader.reuse.libraries import TRUSTED, UNTRUSTED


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


def _path_of(name: str) -> str:
    members = getattr(sys.modules.get(name) or sys.modules.get(package_of(name)), "__dict__", {})
    return str(members.get("__file__") or next(iter(members.get("__path__") or ()), ""))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_installed(name: str) -> bool:
    path = _path_of(name)
    return path.startswith(_library_folders()) or "-packages/" in path


def is_local(name: str) -> bool:
    """Whether the module is a file outside the places where packages are installed."""
    return bool(_path_of(name)) and not is_installed(name)


def _is_users_namesake(name: str) -> bool:
    """Many projects have a `datasets.py` of their own, and some a `parser.py`."""
    package = package_of(name)
    # A library that is used from its checkout has a version.
    is_checkout = "__version__" in getattr(sys.modules.get(package), "__dict__", {})
    return package != "fastloader" and is_local(package) and not is_checkout


def of_module(name: object) -> CodeOwner:
    if not isinstance(name, str) or name in ("__main__", "__mp_main__"):
        return CodeOwner.USER
    module, known = sys.modules.get(name), _known.get(name)
    if known and module is not None and known[0]() is module:
        return known[1]
    owner = _decide(name)
    if issubclass(type(module), ModuleType):
        _known[name] = weakref.ref(module), owner
    return owner


# Weakly: at exit Python wipes each module that is still held, and its objects' __del__ then fails.
_known: dict[str, tuple["weakref.ref[object]", CodeOwner]] = {}


def _decide(name: str) -> CodeOwner:
    package = package_of(name)
    if _path_of(name).endswith(tuple(EXTENSION_SUFFIXES)) or not _is_users_namesake(name):
        if package in TRUSTED or (package[:1] == "_" and package[1:] in TRUSTED):
            return CodeOwner.TRUSTED
        if package in UNTRUSTED or package in sys.stdlib_module_names:
            return CodeOwner.LIBRARY
    is_compiled = _path_of(name).endswith(tuple(EXTENSION_SUFFIXES))
    return (
        CodeOwner.LIBRARY if is_compiled or package in sys.builtin_module_names else CodeOwner.USER
    )


def module_of(kind: type) -> str:
    """On the type of Cython's functions, `__module__` is its instances' descriptor and no name."""
    return kind.__module__ if isinstance(kind.__module__, str) else ""


def of_class(kind: type) -> CodeOwner:
    if kind.__name__ == "PyDataset" and module_of(kind).startswith("keras."):
        return CodeOwner.TRUSTED  # A base class with three plain attributes.
    origin = of_module(kind.__module__)
    if origin is CodeOwner.TRUSTED and is_written_in_python(kind):
        # A class that the user made with type() or make_dataclass() carries its maker's module.
        outermost = kind.__qualname__.partition(".")[0]
        if not hasattr(sys.modules.get(kind.__module__), outermost):
            return CodeOwner.USER
    return origin


def is_written_in_python(kind: type) -> bool:
    """Whether the class adds nothing to its instances but a dict and slots."""
    flags = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES)
    return flags == _HEAP_TYPE and not isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
