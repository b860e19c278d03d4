"""The consumer's last steps for a batch: off the ring, pinned, and onto the device."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from fastloader import _core, system
from fastloader.compat import torch_internals
from fastloader.contract.declined import Declined
from fastloader.stats.recorder import Recorder
from fastloader.transport import cuda, pinning, sharing
from fastloader.transport.device import Mover
from fastloader.transport.structure import map_leaves, parts_of
from fastloader.transport.unpack import Slots

# Each leased slot is up to two mappings, and Linux allows a process 65,530.
_MAX_HELD_SLOTS = 8192
_NO_CONTEXT = contextlib.nullcontext()


class RingReceiver:
    """A ring as the consumer sees it. Pools share one, so its free slots serve whichever runs."""

    def __init__(self) -> None:
        sharing.guard_leaves()
        self.ring = _core.Ring.create()
        self.pinned: pinning.PinnedRing | None = None
        self._users: set[int] = set()

    @staticmethod
    def open(user: int, pins: bool) -> "RingReceiver":
        """Those that pin have a ring apart, since a registered slot is slower to come free."""
        with _receivers_lock:
            receiver = _receivers.get(pins) or _receivers.setdefault(pins, RingReceiver())
            receiver._users.add(user)
            # The collector may have closed its last pool between those two steps.
            return receiver if _receivers.get(pins) is receiver else RingReceiver.open(user, pins)

    def recycle(self) -> None:
        if self.pinned:
            self.pinned.recycle()

    def leave(self, user: int) -> None:
        with _receivers_lock:
            self._users.discard(user)
            if self._users:
                return
            for pins in [pins for pins, receiver in _receivers.items() if receiver is self]:
                del _receivers[pins]
        self.ring.close()
        if self.pinned:
            self.pinned.close()


_receivers: dict[bool, RingReceiver] = {}
_receivers_lock = threading.RLock()


def _forget_receivers() -> None:
    global _receivers_lock
    _receivers_lock = threading.RLock()
    _receivers.clear()


system.after_fork(_forget_receivers)


class PendingBatch:
    """A batch on its way to the user, or the exception that they get in its place."""

    __slots__ = ("batch", "error", "moving", "pinning", "summary")

    def __init__(self, batch: Any = None, error: BaseException | None = None) -> None:
        self.batch = batch
        self.error = error
        self.pinning: concurrent.futures.Future[Any] | None = None
        self.moving: Any = None
        self.summary: Any = None

    def is_pinned_within(self, timeout_s: float | None) -> bool:
        return not self.pinning or bool(concurrent.futures.wait([self.pinning], timeout_s).done)

    def pinned_batch(self) -> Any:
        batch = self.pinning.result() if self.pinning else self.batch
        if type(batch) is torch_internals.ExceptionWrapper:
            batch.reraise()
        return batch


class Delivery:
    def __init__(self, pin: bool, device: Any, recorder: Recorder) -> None:
        self._mover = None if device is None else Mover(device)
        self._side_stream = self._mover and self._mover.side_stream
        self._pin = torch_internals.pin if pin else _pin_host_tensors if self._side_stream else None
        self.is_plain = not (self._pin or self._mover)
        self._recorder = recorder
        # Reading a batch back from a device would wait for it. So this is shown each batch before
        # it leaves the host, and `summary` is its result for the one that was opened last.
        self.summarise: Callable[[Any], Any] | None = None
        self.summary: Any = None
        self._receiver: RingReceiver | None = None
        self._device_index = 0
        self._copier: concurrent.futures.ThreadPoolExecutor | None = None
        self._refusal = ""  # Of the self-check, which is not tried twice in a pass.
        self._ring_limit_bytes = _core.growth_limit_bytes()

    def connect(self, receiver: RingReceiver) -> None:
        """Call once the workers have started, so that a first fork comes before CUDA does."""
        self._receiver, self._refusal = receiver, ""
        self._ring_limit_bytes = _core.growth_limit_bytes()
        if receiver.pinned:  # By an earlier pass. Its slots come free only through recycle().
            self.is_plain = False
        if self._pin:
            stream = self._side_stream
            self._device_index = stream.index if stream else torch_internals.current_device_index()
            self._why_not_in_place(receiver, [])  # The self-check runs while the workers load.

    def disconnect(self) -> None:
        self._receiver = None
        if self._copier:
            self._copier.shutdown(wait=False)
            self._copier = None

    def recycle(self) -> None:
        with self._calling_gpu() if self._pin else _NO_CONTEXT:
            pinning.drain_closed_rings()
            if self._receiver:
                self._receiver.recycle()

    def accept(self, leases: list[_core.Lease], build: Callable[[Slots], Any]) -> PendingBatch:
        """`build` makes the batch out of its slots."""
        if torch.is_inference_mode_enabled():
            with _outside_inference_mode():
                return self.accept(leases, build)
        receiver = self._receiver
        assert receiver is not None
        if leases and (why_copied := self._why_ring_is_full(receiver)):
            self._recorder.note_copied(why_copied)
            batch = build(Slots(leases, _copied, _copied))
        else:
            why_copied = (
                self._why_not_in_place(receiver, leases) if self._pin else "it is not pinned"
            )
            view = (
                partial(_tensor_buffer, receiver.pinned, not why_copied)
                if receiver.pinned
                else None
            )
            batch = build(Slots(leases, view))
        return self._pinned(batch, why_copied) if self._pin else PendingBatch(batch)

    def send_ahead(self, pending: PendingBatch) -> None:
        """Start the copy of the batch that is next in line, if that needs no waiting."""
        if not (self._mover and self._side_stream) or pending.error or pending.moving:
            return
        if pending.is_pinned_within(0):
            try:
                with _outside_inference_mode(), self._calling_gpu():
                    pending.moving = self._mover.start(self._leaving_host(pending))
                pending.batch = pending.pinning = None
            except Exception as error:
                pending.error = error

    def open(self, pending: PendingBatch) -> Any:
        if self._mover is None:
            return pending.pinned_batch()
        batch = None if pending.moving else self._leaving_host(pending)
        self.summary = pending.summary
        with _NO_CONTEXT if self._mover.stays_on_host else self._calling_gpu():
            return self._mover.finish(pending.moving or self._mover.start(batch))

    def deliver_now(self, batch: Any) -> Any:
        """For a batch made on the consumer's own thread."""
        if self._pin:
            self._recorder.note_pinned("there are no workers")
            with self._on_target_device():
                batch = self._pin(batch)
        return self.open(PendingBatch(batch))

    def _leaving_host(self, pending: PendingBatch) -> Any:
        batch = pending.pinned_batch()
        if self.summarise:
            pending.summary = self.summarise(batch)
        return batch

    def _why_ring_is_full(self, receiver: RingReceiver) -> str:
        if _core.held_leases() > _MAX_HELD_SLOTS:
            return f"the program holds {_MAX_HELD_SLOTS:,} large leaves"
        if receiver.ring.size_bytes > self._ring_limit_bytes // 4:
            return "the ring is near the limit on its size"
        return ""

    def _why_not_in_place(self, receiver: RingReceiver, leases: list[_core.Lease]) -> str:
        """Registers the slots, unless something stands in the way."""
        if obstacle := self._refusal or cuda.why_off_limits():
            return obstacle
        if receiver.pinned is None:
            try:
                with self._on_target_device(), self._calling_gpu():
                    driver = pinning.checked_driver()
            except Declined as why:
                self._refusal = str(why)
                return self._refusal
            receiver.pinned = pinning.PinnedRing(receiver.ring, driver)
        if not receiver.pinned.obstacle():
            with self._calling_gpu():
                receiver.pinned.register(leases)
        return receiver.pinned.obstacle()

    def _pinned(self, batch: Any, why_copied: str) -> PendingBatch:
        """Only small tensors are copied on the training thread."""
        assert self._pin is not None
        pending = PendingBatch()
        with self._on_target_device():
            parts = [] if why_copied else list(parts_of(batch))
            why_copied = why_copied or _large_tensor_off_the_ring(parts)
            self._recorder.note_pinned(why_copied)
            if not (why_copied or any(map(_pins_itself, parts))):
                pending.batch = self._pin(batch)
                return pending
        self._copier = self._copier or concurrent.futures.ThreadPoolExecutor(
            1, "fastloader-pin", _prepare_copier, (self._device_index,)
        )
        pending.pinning = self._copier.submit(_pin_or_fail, self._pin, [batch], self._device_index)
        return pending

    @contextlib.contextmanager
    def _calling_gpu(self) -> Iterator[None]:
        """Such a call may have to wait for the training step, which is not a wait for data."""
        started = _core.clock_without_gc()
        try:
            yield
        finally:
            self._recorder.add_gpu_wait(_core.clock_without_gc() - started)

    def _on_target_device(self) -> AbstractContextManager[Any]:
        """Pinning makes a context on the current device, which need not be the loader's."""
        return torch.cuda.device(self._side_stream.index) if self._side_stream else _NO_CONTEXT


def _outside_inference_mode() -> AbstractContextManager[Any]:
    """A batch arrives during an earlier `next()` than its own, whose mode may be another."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NO_CONTEXT


def _copied(lease: _core.Lease) -> Any:
    """Not by torch's copy, whose threads would spin on the CPUs that the workers need."""
    copy = torch.empty(lease.size_bytes, dtype=torch.uint8, device="cpu").numpy()
    memoryview(copy)[:] = memoryview(lease)  # type: ignore[arg-type]
    return copy


def _tensor_buffer(pinned: pinning.PinnedRing, in_place: bool, lease: _core.Lease) -> Any:
    if in_place:
        return pinned.fenced_buffer(lease)
    # At its registered address the GPU would read it asynchronously, with no fence to say when.
    return lease.private_view() if pinned.is_registered(lease) else lease


def _large_tensor_off_the_ring(parts: list[Any]) -> str:
    for part in filter(torch.is_tensor, parts):
        is_large = part.is_cpu and part.numel() * part.element_size() >= _core.SMALL_LEAF_BYTES
        if is_large and not part.is_pinned():
            return f"a {type(part).__name__} of the batch is not on the ring"
    return ""


def _pins_itself(part: Any) -> bool:
    return hasattr(type(part), "pin_memory") and not torch.is_tensor(part)


def _pin_host_tensors(batch: Any) -> Any:
    """For `device=` alone, where it is no error that a tensor is on a device already."""

    def pin(leaf: Any) -> Any:
        return leaf if torch.is_tensor(leaf) and not leaf.is_cpu else leaf.pin_memory()

    return map_leaves(batch, lambda node: hasattr(type(node), "pin_memory"), pin)


def _prepare_copier(device_index: int) -> None:
    torch.set_num_threads(1)  # For this thread. Or each copy would take every CPU.
    torch_internals.set_device_index(device_index)


def _pin_or_fail(pin: Callable[[Any], Any], holder: list[Any], device_index: int) -> Any:
    try:
        return pin(holder.pop())  # Or the future's arguments would hold the slots.
    except Exception:
        where = f"in pin memory thread for device {device_index}"
        return torch_internals.ExceptionWrapper(where=where)
