"""How a worker learns that some code is about to run for the first time, or to be imported."""

import sys
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from fastloader import _core
from fastloader.compat.checks import find

_monitoring: Any = getattr(sys, "monitoring", None)  # From 3.12 on.
_TOOLS = (4, 3)  # Those that no kind of tool has a claim to.
_NAME = "fastloader"


def start(listener: Callable[[CodeType, dict[str, Any]], None]) -> bool:
    """The listener gets the code and its globals. False if other tools leave no room for it."""
    _core.set_call_listener(listener)
    if not find("importlib._bootstrap", "_find_and_load"):
        return False
    if _monitoring is None:
        return _core.set_frame_hook(True)
    for tool in _TOOLS:
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, _NAME)
            event = _monitoring.events.PY_START
            _monitoring.register_callback(
                tool, event, partial(_core.note_start, _monitoring.DISABLE)
            )
            _monitoring.set_events(tool, event)
            return True
    return False


def is_running() -> bool:
    """False once another tool, such as torch.compile, has put its own hook in the place of ours."""
    return _monitoring is not None or _core.has_frame_hook()


def is_paused() -> bool:
    _core.pause_call_listener(was_paused := _core.pause_call_listener(True))
    return was_paused


class Listening:
    """A context in which the calling thread's calls are told, or are not."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_paused = not is_wanted

    def __enter__(self) -> None:
        self._was_paused = _core.pause_call_listener(self._is_paused)

    def __exit__(self, *exception: object) -> None:
        _core.pause_call_listener(self._was_paused)


def wrap_imports(around: Callable[[Callable[[], Any], str], Any]) -> None:
    """`around(load, name)` does each import of a new module, and each `import_module`."""
    bootstrap: Any = sys.modules["importlib._bootstrap"]
    if find_and_load := getattr(bootstrap, "_find_and_load", None):
        bootstrap._find_and_load = lambda name, *rest: around(
            partial(find_and_load, name, *rest), name
        )
