"""Whose code is this: the user's, a library's that we trust to hide no state, or another's?"""

import dis
import enum
import functools
import os
import site
import sys
import sysconfig
from types import BuiltinFunctionType, CodeType
from typing import NamedTuple


class Origin(enum.Enum):
    USER = enum.auto()
    TRUSTED = enum.auto()
    LIBRARY = enum.auto()


_TRUSTED_TEXT = """
    torch numpy h5py PIL fastloader typing_extensions
    __future__ abc argparse array base64 binascii bisect builtins bz2 cmath codecs collections
    contextlib copy copyreg csv dataclasses datetime enum errno fnmatch fractions functools
    genericpath glob gzip hashlib heapq io itertools json logging lzma math multiprocessing numbers
    operator os pathlib pickle posix posixpath random re reprlib shutil signal stat string struct
    sys tarfile thread threading time types typing warnings zipfile zlib
"""
_TRUSTED = frozenset(_TRUSTED_TEXT.split())

# The `worker_init_fn`s that frameworks add. They only seed, from torch's seed.
_SEEDING_FUNCTIONS = frozenset(
    {
        ("lightning.fabric.utilities.seed", "pl_worker_init_function"),
        ("lightning_fabric.utilities.seed", "pl_worker_init_function"),
        ("transformers.trainer_utils", "seed_worker"),
    }
)

_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7


def only_seeds(function: object) -> bool:
    if isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    return name in _SEEDING_FUNCTIONS


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def of_module(name: object) -> Origin:
    if not isinstance(name, str) or name in ("__main__", "__mp_main__"):
        return Origin.USER
    package = name.partition(".")[0]
    if package in _TRUSTED or (package[:1] == "_" and package[1:] in _TRUSTED):
        return Origin.TRUSTED
    if package in sys.builtin_module_names:
        return Origin.LIBRARY
    members = getattr(sys.modules.get(name) or sys.modules.get(package), "__dict__", {})
    path = members.get("__file__") or next(iter(members.get("__path__") or ()), "")
    is_installed = path.startswith(_library_folders()) or "-packages/" in path
    return Origin.LIBRARY if is_installed or path.endswith(".so") else Origin.USER


def module_of(kind: type) -> str:
    """On the type of Cython's functions, `__module__` is its instances' descriptor and no name."""
    return kind.__module__ if isinstance(kind.__module__, str) else ""


def of_class(kind: type) -> Origin:
    if kind.__name__ == "PyDataset" and module_of(kind).startswith("keras."):
        return Origin.TRUSTED  # A base class with three plain attributes.
    origin = of_module(kind.__module__)
    if origin is Origin.TRUSTED and is_written_in_python(kind):
        # A class that the user made with type() or make_dataclass() carries its maker's module.
        outermost = kind.__qualname__.partition(".")[0]
        if not hasattr(sys.modules.get(kind.__module__), outermost):
            return Origin.USER
    return origin


def is_written_in_python(kind: type) -> bool:
    """Whether the class adds nothing to its instances but a dict and slots."""
    flags = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES)
    return flags == _HEAP_TYPE and not isinstance(vars(kind).get("__new__"), BuiltinFunctionType)


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[tuple[str, int], ...]  # A module's name, and the dots before it.


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """What a function names, in its own body and in the functions nested in it."""
    global_names: dict[str, None] = {}
    attributes = dict.fromkeys(code.co_names)
    imports = []
    level = 0
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation.endswith(("_GLOBAL", "_GLOBALS")) or operation == "LOAD_NAME":
            if argument.isidentifier():  # pytest's rewritten asserts add names that no user wrote.
                global_names[argument] = None
        elif operation == "IMPORT_NAME":
            imports.append((argument, level))
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT") and type(argument) is int:
            level = argument
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = mentions(constant)
            global_names.update(dict.fromkeys(inner.globals))
            attributes.update(dict.fromkeys(inner.attributes))
            imports += inner.imports
    return Mentions(tuple(global_names), tuple(attributes), tuple(imports))
