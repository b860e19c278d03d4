"""Moves batches to the loader's `device`."""

from functools import partial
from typing import Any

import torch

from fastloader.transport.cuda import SideStream
from fastloader.transport.structure import map_leaves, parts_of


class Mover:
    """`start(batch)` queues the copies; `finish` makes them safe to use on the current stream."""

    def __init__(self, device: torch.device | str | int) -> None:
        self._device = torch.device(device)
        self.stays_on_host = self._device.type == "cpu"
        self.side_stream = SideStream(self._device) if self._device.type == "cuda" else None

    def start(self, batch: Any) -> tuple[Any, Any]:
        if self.side_stream is None:
            return map_leaves(batch, _is_movable, lambda leaf: leaf.to(self._device)), None
        return self.side_stream.run(
            lambda device: map_leaves(batch, _is_movable, partial(_queue_copy, device))
        )

    def finish(self, started: tuple[Any, Any]) -> Any:
        batch, copied = started
        if self.side_stream is not None:
            self.side_stream.join(copied, filter(torch.is_tensor, parts_of(batch)))
        return batch


def _is_movable(node: Any) -> bool:
    return callable(getattr(type(node), "to", None))


def _queue_copy(device: torch.device, leaf: Any) -> Any:
    try:
        return leaf.to(device, non_blocking=True)
    except TypeError:  # A custom type whose to() takes only a device.
        return leaf.to(device)
