"""The consumer's last steps for a batch: off the ring, pinned, and onto the device."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch

from fastloader import _core
from fastloader.transport import pinning
from fastloader.transport.cuda import CudaError
from fastloader.transport.device import Mover

# Each leased slot is a mapping, and Linux allows a process 65,530. Past this, batches are copied.
_MAX_HELD_SLOTS = 8192


class Outlet:
    """A ring as the consumer sees it. It lasts as long as the pool."""

    def __init__(self) -> None:
        self.ring = _core.Ring.create()
        self.pinned: pinning.PinnedRing | None = None

    def close(self) -> None:
        self.ring.close()
        if self.pinned:
            self.pinned.close()


class Parcel:
    """A batch on its way to the user, or the exception that they get in its place."""

    __slots__ = ("batch", "error", "moving", "pinning")

    def __init__(self, batch: Any = None, error: BaseException | None = None) -> None:
        self.batch = batch
        self.error = error
        self.pinning: Future[Any] | None = None
        self.moving: Any = None


class Delivery:
    def __init__(self, pin: bool, device: Any) -> None:
        self._mover = None if device is None else Mover(device)
        self._pin = pin or bool(self._mover and self._mover.is_asynchronous)
        self.is_plain = not (self._pin or self._mover)
        self.description = "off"
        self._outlet: Outlet | None = None
        self._copier: ThreadPoolExecutor | None = None
        self._in_place = False

    def connect(self, outlet: Outlet) -> None:
        """Call once the workers have started, so that a first fork comes before CUDA does."""
        self._outlet = outlet
        if outlet.pinned:  # By an earlier pass. Its slots come free only through recycle().
            self.is_plain = False
        if not self._pin:
            return
        decided = pinning.pinning()
        if decided.runtime is None:
            self._fall_back(decided.obstacle)
            return
        outlet.pinned = outlet.pinned or pinning.PinnedRing(outlet.ring, decided.runtime)
        self._in_place, self.description = True, "ring"

    def disconnect(self) -> None:
        self._outlet = None
        if self._copier:
            self._copier.shutdown(wait=False)
            self._copier = None

    def recycle(self) -> None:
        pinning.drain_closed_rings()
        if self._outlet and self._outlet.pinned:
            self._outlet.pinned.recycle()

    def buffers(self, leases: list[_core.Lease]) -> list[Any]:
        if leases and _core.held_leases() > _MAX_HELD_SLOTS:
            return [torch.frombuffer(lease, dtype=torch.uint8).clone().numpy() for lease in leases]
        pinned = self._outlet and self._outlet.pinned
        if not pinned:
            return leases
        # Also when this pass does not pin: a slot registered earlier is copied from asynchronously.
        buffers: list[Any] = []
        for lease in leases:
            try:
                buffers.append(pinned.buffer(lease))
            except CudaError as error:
                buffers.append(lease)
                if self._in_place:
                    self._fall_back(str(error))
        return buffers

    def accept(self, batch: Any) -> Parcel:
        parcel = Parcel(batch)
        if self._in_place:
            # Leaves on the ring are pinned already. This copies small ones and calls custom types.
            parcel.batch = pinning.pinning().accelerator.pin(batch)
        elif self._pin:
            self._copier = self._copier or ThreadPoolExecutor(1, "fastloader-pin")
            device = pinning.pinning().accelerator.current_device()
            parcel.batch, parcel.pinning = None, self._copier.submit(_pin_on, device, [batch])
        return parcel

    def send_ahead(self, parcel: Parcel) -> None:
        """Start the copy of the batch that is next in line, if that needs no waiting."""
        if not (self._mover and self._mover.is_asynchronous) or parcel.error or parcel.moving:
            return
        if parcel.pinning is None or parcel.pinning.done():
            try:
                parcel.moving = self._mover.start(_pinned(parcel))
                parcel.batch = parcel.pinning = None
            except Exception as error:
                parcel.error = error

    def open(self, parcel: Parcel) -> Any:
        if self._mover is None:
            return _pinned(parcel)
        return self._mover.finish(parcel.moving or self._mover.start(_pinned(parcel)))

    def deliver_now(self, batch: Any) -> Any:
        """For a batch made on the consumer's own thread."""
        if self._pin:
            self.description = "copy (there are no workers)"
            batch = pinning.pinning().accelerator.pin(batch)
        return self.open(Parcel(batch))

    def _fall_back(self, obstacle: str) -> None:
        self._in_place, self.description = False, f"copy ({obstacle})"


def _pinned(parcel: Parcel) -> Any:
    return parcel.pinning.result() if parcel.pinning else parcel.batch


def _pin_on(device: AbstractContextManager[Any], holder: list[Any]) -> Any:
    with device:
        return pinning.pinning().accelerator.pin(holder.pop())
