"""Compares a probe's batches with torch's."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch

from fastloader.loader import DataLoader
from fastloader.shortcuts.decision import USED
from fastloader.stats.report import Stats


class Absent(Exception):
    """The library or the hardware is not on this machine."""


class Slower(Exception):
    """The fast path gives way here, for this reason."""


def library(name: str) -> Any:
    if find_spec(name) is None:
        raise Absent(f"{name} is not installed")
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise Absent(f"{name} does not import: {error!r:.200}") from error


def require_same(ours: Any, theirs: Any) -> None:
    try:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    except AssertionError as error:
        raise RuntimeError(f"the batches differ from torch's: {error}") from error


def compared(
    dataset: Any, reference: Any = None, cache: str | None = None, **options: Any
) -> Stats:
    """Two epochs must equal those of torch's loader, over `reference` if there is one."""
    options = {"batch_size": 8, "shuffle": True, "num_workers": 2, **options}

    def epochs(loader: Any) -> list[Any]:
        torch.manual_seed(0)
        return [*loader, *loader]

    with DataLoader[Any](dataset, cache=cache, **options) as loader:
        ours, stats = epochs(loader), loader.stats()
    stock = torch.utils.data.DataLoader(dataset if reference is None else reference, **options)
    require_same(ours, epochs(stock))
    if stats.lane == "torch":
        raise Slower(stats.lane_detail)
    if stats.native_fallbacks:
        raise Slower(next(iter(stats.native_fallbacks)))
    return stats


def require_shortcut(stats: Stats, name: str) -> None:
    outcome = stats.shortcuts.get(name, "not used: shortcuts are switched off")
    if outcome != USED:
        raise Slower(outcome)
