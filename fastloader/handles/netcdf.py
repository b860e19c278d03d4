"""Pickles netCDF4's open datasets, groups and variables. Nothing here imports it in the parent."""

import os
import sys
from typing import Any

_SWITCHES = {
    "mask": "set_auto_mask",
    "scale": "set_auto_scale",
    "always_mask": "set_always_mask",
    "chartostring": "set_auto_chartostring",
}


def is_handle(candidate: object) -> bool:
    library = sys.modules.get("netCDF4")
    return bool(library) and type(candidate) in (library.Dataset, library.Group, library.Variable)  # type: ignore[union-attr]


def reduce(handle: Any) -> Any:
    if type(handle).__name__ == "Variable":
        return _variable, (handle.group(), handle.name)
    if handle.parent is not None:
        return _group, (handle.parent, handle.name)
    if not handle.isopen():
        return _closed, ()
    if not os.path.exists(path := handle.filepath()):
        return NotImplemented  # It is in memory, or behind a URL.
    return _open, (os.path.abspath(path), _switches_in(handle))


def _switches_in(group: Any) -> dict[str, list[bool]]:
    """How each variable is read, by its path."""
    found = {
        f"{group.path.rstrip('/')}/{name}": [getattr(variable, switch) for switch in _SWITCHES]
        for name, variable in group.variables.items()
    }
    for child in group.groups.values():
        found |= _switches_in(child)
    return found


def _open(path: str, switches: dict[str, list[bool]]) -> Any:
    import netCDF4

    dataset = netCDF4.Dataset(path)
    for name, values in switches.items():
        for setter, value in zip(_SWITCHES.values(), values, strict=True):
            getattr(dataset[name], setter)(value)
    return dataset


def _closed() -> Any:
    import netCDF4

    with netCDF4.Dataset("closed", "w", diskless=True) as dataset:
        return dataset


def _group(parent: Any, name: str) -> Any:
    return parent.groups[name]


def _variable(group: Any, name: str) -> Any:
    return group.variables[name]
