"""Computes an attribute at its first use, with no lock.

Before Python 3.12, `cached_property` has one lock for all instances. A fork copies it while another
thread holds it, and the child then waits for ever.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class once(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, _: type) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        # Threads that compute it at the same time all get the first result.
        return vars(owner).setdefault(self._compute.__name__, self._compute(owner))
