"""What a function's code names: its globals, and the members of the modules that it can get at."""

import builtins
import dis
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from fastloader.reuse import origin
from fastloader.reuse.libraries import ignored_in
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import BOOKKEEPING, Snapshot

Namespace = dict[str, Any]
# After a key, it says that the module there is used as a value. Alone, it is the whole namespace.
WHOLE = "*"
MODULES = "sys.modules"  # The title of that namespace.

_ATTRIBUTE_USES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"})
_WORTH_READING = frozenset({dis.opmap["IMPORT_NAME"], dis.opmap["STORE_GLOBAL"]})
_BUILTINS = vars(builtins)


class _Mentions(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[tuple[str, int], ...] = ()  # A module's name, and the dots before it.
    # The globals and attributes that are used as values, and not only to get at an attribute.
    passed_on: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType) -> _Mentions:
    """In its own body, and in the functions nested in it."""
    global_names: dict[str, None] = {}
    attributes = dict.fromkeys(code.co_names)
    imports: list[tuple[str, int]] = []
    passed_on: set[str] = set()
    level, loaded, imported = 0, None, None
    aliases: dict[str, str] = {}  # The variables that imports bind.
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if loaded and (operation not in _ATTRIBUTE_USES or argument in ("__dict__", "__setattr__")):
            passed_on.add(loaded)
        loaded = argument if operation in ("LOAD_ATTR", "LOAD_METHOD") else None
        variables = argument if type(argument) is tuple else (argument,)  # Newer versions fuse two.
        if imported and operation.startswith("STORE_"):
            aliases[variables[0]] = imported
            passed_on |= set() if operation.startswith("STORE_FAST") else {imported}
        if "LOAD_FAST" in operation:
            passed_on |= {aliases[it] for it in variables[:-1] if it in aliases}
            loaded = aliases.get(variables[-1])
        imported = origin.package_of(argument) if operation.startswith("IMPORT_") else None
        if operation.endswith(("_GLOBAL", "_GLOBALS")) or operation == "LOAD_NAME":
            if argument.isidentifier():  # pytest's rewritten asserts add names that no user wrote.
                global_names[loaded := argument] = None
        elif operation == "IMPORT_NAME":
            imports.append((argument, level))
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT") and type(argument) is int:
            level = argument
    for constant in code.co_consts:
        if type(constant) is str and constant.isidentifier():  # It may be meant for getattr.
            attributes[constant] = None
        elif isinstance(constant, CodeType):
            inner = _read(constant)
            global_names.update(dict.fromkeys(inner.globals))
            attributes.update(dict.fromkeys(inner.attributes))
            imports += inner.imports
            passed_on |= inner.passed_on
    return _Mentions(tuple(global_names), tuple(attributes), tuple(imports), frozenset(passed_on))


def globals_of(code: CodeType) -> set[str]:
    return set(_read(code).globals)


def variables_read_by(code: CodeType, namespace: Namespace) -> list[str]:
    """Lists the strings in the code and its globals that may name a variable of the environment."""
    if {"environ", "getenv"}.isdisjoint(code.co_names):
        return []
    constants = [it for it in map(namespace.get, code.co_names) if type(it) is str]
    return [*_read(code).attributes, *filter(str.isidentifier, constants)]


def title_of(namespace: Namespace) -> str:
    return MODULES if namespace is sys.modules else str(namespace.get("__name__"))


def owner_of(namespace: Namespace) -> CodeOwner:
    return origin.of_module(title_of(namespace))


def namespace_of(title: str) -> Namespace:
    return sys.modules if title == MODULES else origin.members_of(sys.modules.get(title))


def is_a_modules(namespace: Namespace) -> bool:
    """Not so the globals of a function that came by value, or out of `exec`: those are its own."""
    return "__spec__" in namespace


def mentioned(
    code: CodeType, namespace: Namespace, snapshot: Snapshot
) -> Iterator[tuple[Namespace, str]]:
    """Each namespace and key through which the code could get at something."""
    title = title_of(namespace)
    is_trusted = origin.of_module(title) is CodeOwner.TRUSTED
    if not is_trusted:
        mentions = _read(code)
    elif _WORTH_READING.isdisjoint(code.co_code[::2]):
        # Reading instructions is slow, and a library runs thousands. Any name may then be a global.
        present = [key for key in code.co_names if key in namespace or key in _BUILTINS]
        mentions = _Mentions(tuple(present), code.co_names)
    else:
        mentions = _read(code)._replace(attributes=code.co_names, passed_on=frozenset())
    ignored = ignored_in(title) | BOOKKEEPING if is_trusted else BOOKKEEPING
    modules: list[Namespace] = []

    def use(space: Namespace, key: str) -> tuple[Namespace, str]:
        if issubclass(type(value := space.get(key)), ModuleType):
            modules.append(origin.members_of(value))
            return space, key + WHOLE * (key in mentions.passed_on)
        return space, key

    own = [key for key in mentions.globals if key not in ignored]
    yield from ((_BUILTINS, key) for key in own if key not in namespace and key in _BUILTINS)
    if is_trusted:
        own = [key for key in own if key in namespace or key not in _BUILTINS]
    uses = [use(namespace, key) for key in own]
    if is_a_modules(namespace):
        yield from uses
        yield from ((namespace, key) for key in ([] if is_trusted else _definers(code, namespace)))
        if "globals" in own:
            yield namespace, WHOLE
    for name, level in mentions.imports:
        try:
            name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
        except ImportError:  # The code gets the same error, if it ever comes to that line.
            continue
        yield from (use(sys.modules, each) for each in (name, origin.package_of(name)))

    attributes, seen = [key for key in mentions.attributes if key not in ignored], set()
    for members in () if is_trusted else snapshot.held_modules:
        left_out = ignored_in(title_of(members))
        yield from (
            use(members, key) for key in attributes if key in members and key not in left_out
        )
    while modules:
        if id(members := modules.pop()) not in seen:
            seen.add(id(members))
            left_out = ignored_in(title_of(members))
            for key in attributes if is_trusted else [*attributes, "__getattr__"]:
                if key not in left_out and (key in members or not is_trusted):
                    yield use(members, key)


def _definers(code: CodeType, namespace: Namespace) -> list[str]:
    """The function's own name, or its class's. A pickle or a registry may be all that names it."""
    if code.co_flags & inspect.CO_NESTED:
        return []
    if qualified := getattr(code, "co_qualname", None):  # From 3.11 on.
        found = [qualified.partition(".")[0]]
    else:
        classes = [(key, it) for key, it in list(namespace.items()) if isinstance(it, type)]
        found = [code.co_name, *(key for key, it in classes if code.co_name in vars(it))]
    return [key for key in found if key in namespace]


def reflection(code: CodeType, namespace: Namespace) -> str | None:
    """How the code can get at what it does not name, if it can."""
    title = title_of(namespace)
    means = set() if origin.package_of(title) in sys.stdlib_module_names else {"f_globals"}
    # pydoc.locate is how configuration files name classes.
    if origin.of_module(title) is CodeOwner.USER or title == "pydoc":
        means |= {"__import__", "__globals__", "__subclasses__", "get_objects", "get_referrers"}
        means |= {"modules"} if "sys" in code.co_names else set()
    for name in sorted(means.intersection(code.co_names) - ignored_in(title)):
        return f"{title}.{code.co_name} uses {name}, so what it reads cannot be seen"
    return None
