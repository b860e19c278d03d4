"""Lets a module release its threads and sockets when a worker process ends a pass."""

from collections.abc import Callable

_hooks: list[Callable[[], None]] = []


def at_pass_end(hook: Callable[[], None]) -> Callable[[], None]:
    _hooks.append(hook)
    return hook


def run() -> None:
    for hook in _hooks:
        hook()
