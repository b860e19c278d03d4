"""Pins the ring's slots in place, and holds each back until the GPU has finished reading it.

torch only tracks copies from memory that its own allocator made, so a tensor on a slot can die
while a `non_blocking` copy from it is still queued. A slot therefore goes through:

    leased -> retired (its last tensor died) -> fenced (at a later next()) -> free (fence passed)

Nothing here waits for the GPU without a limit: it may be waiting for this very thread.

Ctrl-C may come between any two steps. So a range is recorded before it is registered and forgotten
after it is unregistered, and a lease is held from before its tensor exists until its fence passes.
"""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable

import torch

from fastloader import _core, system
from fastloader.contract.declined import Declined, decline_if
from fastloader.transport import cuda

# When the GPU is this many steps behind, batches are copied instead of growing the ring.
_MAX_PENDING_FENCES = 4
_MIN_STALE_LIMIT_BYTES = 256 << 20
_CLOSE_WAIT_S, _CHECK_WAIT_S, _POLL_S = 0.05, 0.5, 0.0002
_PROBE_WAIT_S, _PROBE_EVERY_S = 0.0005, 0.25
_CHECK_BYTES = 1 << 20


def _comes_true(condition: Callable[[], bool], wait_s: float) -> bool:
    deadline = time.monotonic() + wait_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True


class _Claim(weakref.ref[memoryview]):
    """Holds a slot's lease, and refers to the buffer that lives as long as a tensor on it."""

    __slots__ = ("lease",)
    lease: _core.Lease


class PinnedRing:
    """The consumer's side of one ring whose slots are registered with CUDA."""

    def __init__(self, ring: _core.Ring, driver: cuda.Driver) -> None:
        ring.pin()
        self._ring = ring
        self._driver = driver
        self._pid = os.getpid()
        self._is_recycling = False  # The collector may close a loader in the middle of it.
        # Holding a segment keeps it mapped, which it must be until it is unregistered.
        self._registered: dict[int, _core.Segment] = {}
        self._unsure: set[int] = set()  # Those whose registration was interrupted.
        self._held: dict[int, _Claim] = {}  # By address: slots that are leased, retired or fenced.
        self._stale: list[_core.Segment] = []  # Registered, and never to be used again.
        self._seen_evictions = 0
        self._probe_due_at = 0.0
        self._retired: deque[_Claim] = deque()
        self._fenced: deque[tuple[cuda.Fence, list[_Claim]]] = deque()
        self._closed = False
        self.failure = ""

    def obstacle(self) -> str:
        """Says why the next batch should be copied instead, if so."""
        if len(self._fenced) >= _MAX_PENDING_FENCES and not self.failure:
            return f"the GPU is {_MAX_PENDING_FENCES} steps behind"
        stale_bytes = sum(segment.size_bytes for segment in self._stale)
        if stale_bytes > _MIN_STALE_LIMIT_BYTES and stale_bytes > self._ring.size_bytes:
            return "batches keep changing size, and the GPU is never idle for long"
        return self.failure

    def register(self, leases: list[_core.Lease]) -> None:
        """A failure is for good, and shows in `obstacle`."""
        for lease in leases:
            was_interrupted = (address := lease.address) in self._unsure
            if address in self._registered and not was_interrupted:
                continue
            _drained_later.add(self)
            self._unsure.add(address)
            self._registered[address] = segment = lease.segment
            try:
                self._driver.register(address, segment.size_bytes, was_interrupted)
            except cuda.CudaError as error:  # The call itself may have succeeded.
                self.failure = str(error)
                return
            self._unsure.remove(address)

    def is_registered(self, lease: _core.Lease) -> bool:
        return lease.address in self._registered

    def fenced_buffer(self, lease: _core.Lease) -> memoryview:
        """For a `LeafMemory` or `torch.frombuffer`, which keep this very object. NumPy does not."""
        buffer = memoryview(lease)  # type: ignore[arg-type]
        claim = _Claim(buffer, self._retired.append)  # No signal interrupts a callback in C.
        claim.lease = lease
        self._held[lease.address] = claim
        weakref.finalize(buffer, _retire, lease, self._pid).atexit = False
        return buffer

    def recycle(self, wait_s: float = 0.0) -> bool:
        """Free the slots that the GPU is done with. Returns whether that is all that retired."""
        if cuda.why_off_limits() or self._is_recycling:
            return False
        try:
            self._is_recycling = True  # Only the main thread gets here.
            self._free_passed()
            was_caught_up = not self._fenced
            if retired := list(self._retired):  # First: one that retires later has a later copy.
                self._fenced.append((self._driver.fence(), retired))
                for _ in retired:
                    self._retired.popleft()
            is_caught_up = _comes_true(self._free_passed, wait_s)
            self._find_stale()
            if self._stale and (was_caught_up or is_caught_up):
                self._unregister_if_idle(wait_s)
            return is_caught_up
        except cuda.CudaError as error:  # The program's own next call will raise the cause.
            self.failure = str(error)
            return False
        finally:
            self._is_recycling = False

    def close(self, wait_s: float = _CLOSE_WAIT_S) -> None:
        """Call after closing the ring. Batches that are still held stay pinned until dropped."""
        self._closed = True
        self.recycle(wait_s)
        if not self._registered:
            _drained_later.discard(self)

    def drain(self) -> None:
        is_all_leased = 0 < len(self._held) == len(self._registered)
        if self._closed and (self._retired or self._fenced or not is_all_leased):
            self.close(wait_s=0)

    def _free_passed(self) -> bool:
        while self._fenced and self._fenced[0][0].has_passed():
            for claim in self._fenced[0][1]:
                self._held.pop(claim.lease.address, None)  # After Ctrl-C it may be fenced twice.
            self._fenced.popleft()
        return not self._fenced

    def _find_stale(self) -> None:
        evictions = self._ring.evictions
        if self._closed:
            # A closed ring may be unmapped with slots that it never evicted. If one stayed
            # registered, the GPU would read its old pages for whatever is mapped there next.
            self._stale = [it for it in self._registered.values() if it.address not in self._held]
        elif evictions != self._seen_evictions:
            self._stale = [it for it in self._registered.values() if not self._ring.holds(it)]
        self._seen_evictions = evictions

    def _unregister_if_idle(self, wait_s: float) -> None:
        """The driver may wait for the GPU in that call, so it is made only if the GPU is done."""
        if not wait_s and time.monotonic() < self._probe_due_at:
            return
        fence = self._driver.fence()
        if not _comes_true(fence.has_passed, wait_s or _PROBE_WAIT_S):
            self._probe_due_at = time.monotonic() + _PROBE_EVERY_S
            return fence.discard()
        while self._stale:
            self._driver.unregister(address := self._stale[-1].address)
            self._registered.pop(address, None)
            self._unsure.discard(address)
            self._stale.pop()


def _retire(lease: _core.Lease, pid: int) -> None:
    if os.getpid() == pid:
        lease.retire()


# Rings with registered ranges, which must stay mapped. Any pinning loader drains the closed ones.
_drained_later: set[PinnedRing] = set()
system.after_fork(_drained_later.clear)


def drain_closed_rings() -> None:
    for ring in list(_drained_later):
        ring.drain()


class _Busy(Exception):
    """The self-check could not be finished in time."""


def _self_check(driver: cuda.Driver) -> None:
    """Show on this device that a slot counts as pinned and is not rewritten under a late copy."""
    ring = _core.Ring.create()
    dispatcher = _core.Dispatcher(1, ring)
    port = dispatcher.local_port(0)
    pinned = PinnedRing(ring, driver)

    def filled(value: int) -> torch.Tensor:
        pinned.register([lease := port.acquire(_CHECK_BYTES)])
        if pinned.failure:
            raise cuda.CudaError(pinned.failure)
        return torch.frombuffer(pinned.fenced_buffer(lease), dtype=torch.uint8).fill_(value)

    try:
        source = filled(1)
        if not source.is_pinned():
            raise cuda.CudaError("torch does not see registered memory as pinned")
        read_back = cuda.copy_late(source)
        del source
        if not pinned.recycle(_CHECK_WAIT_S):
            raise cuda.CudaError(pinned.failure) if pinned.failure else _Busy
        filled(2)  # The same slot, now that it is free.
        if not bool((read_back() == 1).all()):
            raise cuda.CudaError("a fence passed before an earlier copy had finished")
    finally:
        ring.close()
        pinned.close()


_driver: cuda.Driver | None = None
_refusal = ""


def checked_driver() -> cuda.Driver:
    """Returns the driver if the ring can be pinned in this process, or raises Declined."""
    global _driver, _refusal
    decline_if(_refusal)
    if _driver is None:
        try:
            if os.environ.get("FASTLOADER_PIN_RING") == "0":
                raise cuda.CudaError("FASTLOADER_PIN_RING=0 is set")
            _self_check(driver := cuda.load_driver())
            _driver = driver
        except _Busy:
            raise Declined("the GPU was too busy for the self-check") from None
        except RuntimeError as error:
            _refusal = str(error).partition("\n")[0]
            raise Declined(_refusal) from None
    return _driver
