"""Pins the ring's slots in place, and holds each back until the GPU has finished reading it.

torch only tracks copies from memory that its own allocator made, so a tensor on a slot can die
while a `non_blocking` copy from it is still queued. A slot therefore goes through:

    leased -> retired (its last tensor died) -> fenced (at a later next()) -> free (fence passed)
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from fastloader import _core
from fastloader.transport import cuda

# When the GPU is this many steps behind, wait for it instead of growing the ring.
_MAX_PENDING_FENCES = 4
_CHECK_BYTES = 1 << 20


class PinnedRing:
    """The consumer's side of one ring whose slots are registered with CUDA."""

    def __init__(self, ring: _core.Ring, runtime: cuda.Runtime) -> None:
        self._ring = ring
        self._runtime = runtime
        self._pid = os.getpid()
        self._lock = threading.RLock()
        # Holding a segment keeps it mapped, which it must be until it is unregistered.
        self._registered: dict[int, _core.Segment] = {}
        self._held: set[int] = set()  # The addresses of slots that are leased, retired or fenced.
        self._seen_evictions = 0
        self._retired: deque[_core.Lease] = deque()
        self._fenced: deque[tuple[cuda.Fence, list[_core.Lease]]] = deque()
        self._closed = False

    def buffer(self, lease: _core.Lease) -> memoryview:
        """The slot, pinned. Raises CudaError if it cannot be, and then holds nothing back."""
        with self._lock:
            if lease.address not in self._registered:
                segment = lease.segment
                self._runtime.register(segment.address, segment.size_bytes)
                self._registered[segment.address] = segment
            self._held.add(lease.address)
        buffer = memoryview(lease)  # type: ignore[arg-type]
        weakref.finalize(buffer, self._retire, lease).atexit = False
        return buffer

    def recycle(self) -> None:
        """Call from the consumer's thread: a fence from elsewhere could break a graph capture."""
        with self._lock:
            if self._retired:
                # Counted before the fence: a lease that retires later may have a later copy.
                count = len(self._retired)
                fence = self._runtime.fence()
                if fence is None:
                    return
                self._fenced.append((fence, [self._retired.popleft() for _ in range(count)]))
            limit = 0 if self._closed else _MAX_PENDING_FENCES
            while self._fenced and (len(self._fenced) > limit or self._fenced[0][0].done()):
                self._fenced[0][0].wait()
                self._held -= {lease.address for lease in self._fenced.popleft()[1]}
            self._unregister_unused()

    def close(self) -> None:
        """Call after closing the ring. Batches that are still held stay pinned until dropped."""
        self._closed = True
        self.recycle()
        if self._retired:  # A graph is being captured.
            _drained_later.add(self)

    def _retire(self, lease: _core.Lease) -> None:
        # May run on any thread, and inside recycle() if the collector does.
        if os.getpid() == self._pid:
            self._retired.append(lease)
            if self._closed:
                _drained_later.add(self)

    def _unregister_unused(self) -> None:
        evictions, seen = self._ring.evictions, self._seen_evictions
        self._seen_evictions = evictions
        if evictions != seen or self._closed:
            for address, segment in list(self._registered.items()):
                # A closed ring may be unmapped with slots that it never evicted. If one stayed
                # registered, the GPU would read its old pages for whatever is mapped there next.
                if address not in self._held if self._closed else not self._ring.holds(segment):
                    self._runtime.unregister(address)
                    del self._registered[address]


# Closed rings whose last batches died since. Any loader's next step drains them.
_drained_later: set[PinnedRing] = set()
os.register_at_fork(after_in_child=_drained_later.clear)


def drain_closed_rings() -> None:
    for ring in list(_drained_later):
        _drained_later.discard(ring)
        ring.close()


def self_check(runtime: cuda.Runtime) -> None:
    """Show on this device that a slot counts as pinned and is not rewritten under a late copy."""
    ring = _core.Ring.create()
    dispatcher = _core.Dispatcher(1, ring)
    port = dispatcher.local_port(0)
    pinned = PinnedRing(ring, runtime)

    def filled(value: int) -> torch.Tensor:
        tensor = torch.frombuffer(pinned.buffer(port.acquire(_CHECK_BYTES)), dtype=torch.uint8)
        return tensor.fill_(value)

    try:
        source = filled(1)
        if not runtime.is_pinned(source):
            raise cuda.CudaError("torch does not see registered memory as pinned")
        copied = runtime.copy_late(source)
        del source
        # Waiting on the oldest fence frees the first slot, and these rounds then overwrite it.
        for _ in range(2 * _MAX_PENDING_FENCES):
            pinned.recycle()
            filled(2)
        runtime.synchronize()
        if not bool((copied == 1).all()):
            raise cuda.CudaError("a fence passed before an earlier copy had finished")
    finally:
        ring.close()
        pinned.close()


class Pinning:
    """What this process's accelerator allows, decided once."""

    def __init__(self, load_runtime: Callable[[], cuda.Runtime]) -> None:
        self.runtime: cuda.Runtime | None = None
        self.accelerator: Any = cuda.Accelerator()
        self.obstacle = ""
        try:
            if os.environ.get("FASTLOADER_PIN_RING") == "0":
                raise cuda.CudaError("FASTLOADER_PIN_RING=0 is set")
            self.accelerator = runtime = load_runtime()
            self_check(runtime)
            self.runtime = runtime
        except cuda.CudaError as error:
            self.obstacle = str(error)


_decided: Pinning | None = None


def pinning() -> Pinning:
    global _decided
    if _decided is None:
        _decided = Pinning(cuda.load_runtime)
    return _decided
