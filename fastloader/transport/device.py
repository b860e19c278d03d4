"""Moves batches to the loader's `device`."""

from typing import Any

import torch

from fastloader.transport.structure import map_leaves


def _movable(node: Any) -> bool:
    return callable(getattr(type(node), "to", None))


class Mover:
    """`start(batch)` queues the copies; `finish` makes them safe to use on the current stream."""

    def __init__(self, device: torch.device | str | int) -> None:
        self.device = torch.device(device)
        self._stream: Any = None
        if self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError(f"device={device!r} was given, but torch finds no CUDA device")
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
        self.is_asynchronous = self.device.type == "cuda"

    def start(self, batch: Any) -> tuple[Any, Any]:
        if not self.is_asynchronous:
            return map_leaves(batch, _movable, self._move), None
        if self._stream is None:
            self._stream = torch.cuda.Stream(self.device)
        # The allocator may hand this stream the memory of a batch that queued steps still read.
        # record_stream would say so too, but cannot reach the tensors inside a custom type.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            return map_leaves(batch, _movable, self._move), self._stream.record_event()

    def finish(self, started: tuple[Any, Any]) -> Any:
        batch, copied = started
        if copied is not None:
            torch.cuda.current_stream(self.device).wait_event(copied)
        return batch

    def _move(self, leaf: Any) -> Any:
        if self.is_asynchronous:
            try:
                return leaf.to(self.device, non_blocking=True)
            except TypeError:  # A custom type whose to() takes only a device.
                pass
        return leaf.to(self.device)
