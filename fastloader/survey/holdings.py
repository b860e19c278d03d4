"""Searches a user's dataset once at each `iter()`, for all who need to know what it holds.

It goes first through the datasets inside the dataset, and on from there only when somebody asks.
It is bounded, so being right must never depend on what it finds.
"""

import functools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Dataset

from fastloader.contract.reader import Reader
from fastloader.survey.reachable import Found, members_of
from fastloader.survey.wrappers import unwrap

_MOST_NEAR, _MOST_FAR = 100_000, 1000  # How many objects it looks into.
_BREADTH = 64  # How many items of a container it looks at.


def _is_short(value: Any) -> bool:
    return type(value) in (list, tuple, dict) and len(value) <= _BREADTH


class Survey:
    """Knows what one dataset holds now. Do not keep it, since it keeps all that alive."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.readers: list[Reader] = []  # The dataset may also use others, which it hides.
        root = Found(dataset, None, "{}", "dataset")
        self._found, self._far = {id(dataset): root}, deque[Found]()
        self._looks_left = _MOST_FAR
        near = deque([root])
        for _ in range(_MOST_NEAR):
            if not near:
                break
            if issubclass(type((holder := near.popleft()).value), Reader):
                self.readers.append(holder.value)
                self._far.append(holder)
                continue
            for found in self._new_in(holder):
                is_attribute = found.form == ".{}"
                is_near = issubclass(type(found.value), (Dataset, Reader)) or (
                    is_attribute and (_is_short(found.value) or _lists_members(found))
                )
                (near if is_near else self._far).append(found)

    @functools.cached_property
    def leaves(self) -> list[Any]:
        """Lists the datasets that have the samples, inside any `Subset` and `ConcatDataset`."""
        return unwrap(self.dataset).leaves()

    def held(self, *kinds: type) -> list[Found]:
        """Lists what the dataset holds of those types, the nearest first."""
        while kinds and self._far and self._looks_left:
            self._looks_left -= 1
            self._far += self._new_in(self._far.popleft())
        return [found for found in self._found.values() if issubclass(type(found.value), kinds)]

    def read_totals(self) -> dict[str, int]:
        """Adds up what its readers have read. It is empty if there are none."""
        totals = [reader._totals() for reader in self.readers]
        return {name: sum(total[name] for total in totals) for name in (totals or [{}])[0]}

    def _new_in(self, holder: Found) -> list[Found]:
        members = members_of(holder, None if _lists_members(holder) else _BREADTH)
        return [it for it in members if self._found.setdefault(id(it.value), it) is it]


def _lists_members(found: Found) -> bool:
    holder = found.holder
    return (
        bool(holder and issubclass(type(holder.value), ConcatDataset)) and found.key == "datasets"
    )


def types_in(module: str, *names: str) -> tuple[type, ...]:
    """Returns those classes of a library, or none if the program has not imported it."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if isinstance(kind, type))


def held_values(dataset: object) -> Iterator[Any]:
    """Gives an object's own attributes, with the members of a short container in its place."""
    for value in list(getattr(dataset, "__dict__", {}).values()):
        is_short = _is_short(value)
        yield from (value.values() if type(value) is dict else value) if is_short else [value]
