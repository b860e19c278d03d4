"""A handle among a new worker's arguments."""

from collections.abc import Callable
from typing import Any


class Passed:
    """Inherited under fork, and otherwise sent along by the platform's `sendable`."""

    def __init__(self, number: int, sendable: Callable[[int], Any]) -> None:
        self.number, self._sendable = number, sendable

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._sendable(self.number), self._sendable)


def _received(sent: Any, sendable: Callable[[int], Any]) -> Passed:
    return Passed(sent.detach(), sendable)
