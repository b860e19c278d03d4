"""Python's frames. Frameworks tell a loader little, but their frames hold what it needs."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

_DEEPEST = 200
_IMPORT_HOOKS = ("importlib", "fastloader.reuse", "fastloader.compat")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def callers(limit: int, counts_ours: bool = True) -> Iterator[tuple[str, FrameType]]:
    """The module name and frame of each caller of the function that asks, nearest first.

    None on an interpreter without frames. Unless `counts_ours`, fastloader's own frames do not
    count towards the limit, which then holds however deep in a pass the question comes up.
    """
    own = inspect.currentframe()
    frame = own and own.f_back and own.f_back.f_back
    del own  # Or this frame would hold itself.
    while frame is not None and limit:
        yield (module := frame.f_globals.get("__name__") or ""), frame
        frame, limit = frame.f_back, limit - (counts_ours or not module.startswith("fastloader."))


def importing_code(limit: int) -> list[tuple[CodeType, dict[str, Any]]]:
    """In an import hook: the code and globals of the one who imports, and of its callers."""
    found = [frame for module, frame in callers(_DEEPEST) if not module.startswith(_IMPORT_HOOKS)]
    return [(frame.f_code, frame.f_globals) for frame in found[:limit]]


def place_of(frame: FrameType) -> tuple[str, str]:
    """The names of its module and its function."""
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def names_above(frame: FrameType) -> list[str]:
    """Of its own function, and that of its caller."""
    return [each.f_code.co_name for each in (frame, frame.f_back) if each]


def code_of(frame: FrameType) -> CodeType:
    return frame.f_code


def argument_of(frame: FrameType, name: str) -> Any:
    return frame.f_locals.get(name)


def users_stack_level() -> int:
    """For `warnings.warn` in the caller: the nearest frame outside fastloader and torch."""
    for level, (module, _) in enumerate(callers(_DEEPEST), 1):
        if not module.startswith(("fastloader.", "torch.")):
            return level
    return 1


def users_place(is_users: Callable[[str], bool], limit: int) -> tuple[str, int] | None:
    """The file and line of the nearest caller whose module is the user's."""
    for module, frame in callers(limit):
        if is_users(module):
            return frame.f_code.co_filename, frame.f_lineno
    return None


def with_roomy_stack(function: _Function) -> _Function:
    """For a function that runs long, and calls the user's code.

    From 3.11 on, CPython keeps frames in blocks of 16 KiB, and unmaps a block as soon as it is
    empty. A hot call that happens to cross into the next one pays for mmap, page faults and munmap
    each time. A block is doubled until its first frame fits, so a frame of just over 256 KiB
    leaves nearly as much again for those above it. Its own pages are never touched.
    """
    function.__code__ = function.__code__.replace(co_stacksize=1 << 15)
    return function
