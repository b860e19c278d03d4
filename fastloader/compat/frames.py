"""Who is calling. Frameworks tell a loader little, but their frames hold what it needs."""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType

_DEEPEST = 200


def callers(limit: int) -> Iterator[tuple[str, FrameType]]:
    """The module name and frame of each caller of the function that asks, nearest first.

    None on an interpreter without frames.
    """
    own = inspect.currentframe()
    frame = own and own.f_back and own.f_back.f_back
    del own  # Or this frame would hold itself.
    while frame is not None and limit:
        yield frame.f_globals.get("__name__") or "", frame
        frame, limit = frame.f_back, limit - 1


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
