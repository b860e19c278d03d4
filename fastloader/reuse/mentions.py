"""What a function's code names."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_USES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"})


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[tuple[str, int], ...]  # A module's name, and the dots before it.
    # The globals and attributes that are used as values, and not only to get at an attribute.
    passed_on: frozenset[str]


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """In its own body, and in the functions nested in it."""
    global_names: dict[str, None] = {}
    attributes = dict.fromkeys(code.co_names)
    imports, passed_on = [], set()
    level, loaded = 0, None
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if loaded and (operation not in _ATTRIBUTE_USES or argument.startswith("__")):
            passed_on.add(loaded)
        loaded = argument if operation in ("LOAD_ATTR", "LOAD_METHOD") else None
        if operation.endswith(("_GLOBAL", "_GLOBALS")) or operation == "LOAD_NAME":
            if argument.isidentifier():  # pytest's rewritten asserts add names that no user wrote.
                global_names[loaded := argument] = None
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
            passed_on |= inner.passed_on
    return Mentions(tuple(global_names), tuple(attributes), tuple(imports), frozenset(passed_on))
