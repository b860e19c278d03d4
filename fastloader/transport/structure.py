"""Going through a batch of any structure, and rebuilding it with its leaves replaced."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from fastloader.survey.reachable import reachable

_MOST_PARTS = 100_000


def parts_of(batch: Any) -> Iterator[Any]:
    """Also those inside custom types, which `map_leaves` could not rebuild."""
    return (
        found.value for found in reachable({"batch": batch}, _MOST_PARTS, leaves=(torch.Tensor,))
    )


def map_leaves(batch: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Containers keep their type where they can be rebuilt, as in default_collate."""

    def visit(node: Any) -> Any:
        if is_leaf(node):
            return change(node)
        if isinstance(node, str | bytes | bytearray | range):
            return node
        if isinstance(node, Mapping):
            return _like(node, {key: visit(value) for key, value in node.items()})
        if isinstance(node, Sequence):
            return _like(node, [visit(item) for item in node])
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            clone = copy.copy(node)
            for field in dataclasses.fields(node):
                if hasattr(node, field.name):
                    object.__setattr__(clone, field.name, visit(getattr(node, field.name)))
            return clone
        return node

    return visit(batch)


def _like(model: Any, content: Any) -> Any:
    if type(model) is type(content):
        return content
    if isinstance(model, tuple) and hasattr(model, "_fields"):
        return type(model)(*content)
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(content)
        clone = copy.copy(model)
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            clone[key] = value
        return clone
    except TypeError:
        return content


def to_numpy(batch: Any) -> Any:
    return map_leaves(batch, torch.is_tensor, lambda tensor: tensor.numpy(force=True))


def numpy_collate(batch: Any) -> Any:
    """`default_collate`, with a NumPy array wherever that gives a tensor. It copies no more."""
    return to_numpy(default_collate(batch))
