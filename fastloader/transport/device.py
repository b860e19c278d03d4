"""Moves batches to the loader's `device`."""

from functools import partial
from typing import Any

import torch

from fastloader.transport.cuda import SideStream
from fastloader.transport.structure import map_leaves


class Mover:
    """`start(batch)` queues the copies; `finish` makes them safe to use on the current stream."""

    def __init__(self, device: torch.device | str | int) -> None:
        self._device = torch.device(device)
        self.is_asynchronous = self._device.type == "cuda"
        self._stream = SideStream(self._device) if self.is_asynchronous else None

    def start(self, batch: Any) -> tuple[Any, Any]:
        if self._stream is None:
            return map_leaves(batch, _is_movable, lambda leaf: leaf.to(self._device)), None
        return self._stream.run(
            lambda device: map_leaves(batch, _is_movable, partial(_queue_copy, device))
        )

    def finish(self, started: tuple[Any, Any]) -> Any:
        batch, copied = started
        if self._stream is not None:
            self._stream.join(copied)
        return batch


def _is_movable(node: Any) -> bool:
    return callable(getattr(type(node), "to", None))


def _queue_copy(device: torch.device, leaf: Any) -> Any:
    try:
        return leaf.to(device, non_blocking=True)
    except TypeError:  # A custom type whose to() takes only a device.
        return leaf.to(device)
