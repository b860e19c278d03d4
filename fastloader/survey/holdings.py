"""Searches a user's dataset once at each `iter()`, for all who need to know what it holds.

It looks only as far as somebody asks, and no further than its limits. So being right must never
depend on what it finds.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

from fastloader.compat.once import once
from fastloader.contract.reader import Reader
from fastloader.survey.reachable import Found, reachable
from fastloader.survey.wrappers import unwrap

_MOST_DATASETS, _MOST_OBJECTS, _MOST_ITEMS = 100_000, 1000, 64


class Survey:
    """Knows what one dataset holds now. Do not keep it, since it keeps all that alive."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @once
    def leaves(self) -> list[Any]:
        """Lists the datasets that have the samples, inside any `Subset` and `ConcatDataset`."""
        return unwrap(self._dataset).leaves()

    @once
    def readers(self) -> list[Reader]:
        """Lists our arrays and datasets, also inside the user's own. Those may hide others."""
        met: dict[int, Any] = {}
        pending = [self._dataset]
        while pending and len(met) < _MOST_DATASETS:
            for leaf in unwrap(pending.pop()).leaves():
                if id(leaf) not in met and not isinstance(leaf, Reader):
                    held = held_values(leaf)
                    pending += [it for it in held if issubclass(type(it), (Dataset, Reader))]
                met[id(leaf)] = leaf
        return [leaf for leaf in met.values() if isinstance(leaf, Reader)]

    @once
    def _objects(self) -> list[Found]:
        return list(reachable({"dataset": self._dataset}, _MOST_OBJECTS, _MOST_ITEMS))

    def held(self, *kinds: type) -> list[Found]:
        """Lists what the dataset holds of those types, the nearest first."""
        return [found for found in self._objects if issubclass(type(found.value), kinds)]

    def read_totals(self) -> dict[str, int]:
        """Adds up what its readers have read. It is empty if there are none."""
        totals = [reader._totals() for reader in self.readers]
        return {name: sum(total[name] for total in totals) for name in (totals or [{}])[0]}


def types_in(module: str, *names: str) -> tuple[type, ...]:
    """Returns those classes of a library, or none if the program has not imported it."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if isinstance(kind, type))


def held_values(dataset: object) -> Iterator[Any]:
    """Gives an object's own attributes, with the members of a short container in its place."""
    for value in list(getattr(dataset, "__dict__", {}).values()):
        is_short = type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS
        yield from (value.values() if type(value) is dict else value) if is_short else [value]
