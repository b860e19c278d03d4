"""A GPU whose copies finish late and out of order, behind the driver's and torch's own calls.

Work on a stream runs only when somebody waits or polls, and streams advance in a seeded random
order. A copy reads its source when it runs, as a DMA engine would, and holds no reference to it.
"""

import contextlib
import itertools
import random
import threading
from collections import deque

import torch

from fastloader import _core
from fastloader.transport import cuda, pinning

SUCCESS, OUT_OF_MEMORY, INVALID_CONTEXT, NOT_READY = 0, 2, 201, 600
ALREADY_REGISTERED, NOT_REGISTERED = 712, 713
_real_to = torch.Tensor.to


class Stream:
    def __init__(self, gpu):
        self.queue, self.queued, self.finished = deque(), 0, 0
        gpu.streams.append(self)

    def add(self, action, after=()):
        self.queue.append((action, after))
        self.queued += 1

    def record_event(self):
        return [(self, self.queued)]

    def wait_event(self, event):
        self.add(lambda: None, event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


def has_passed(event):
    return all(stream.finished >= count for stream, count in event)


class SimulatedGpu:
    def __init__(self, seed=0, lockable_bytes=1 << 40):
        self.rng = random.Random(seed)
        self.streams = []
        self.current = Stream(self)
        self.lockable_bytes = lockable_bytes
        self.registered, self.registrations = {}, 0
        self.events, self._event_numbers = {}, itertools.count(1)
        self.contexts = []
        self.allocator = {}  # torch's pinned allocator, which keeps a block while copies read it.
        self.pinning_threads = set()
        self.faults = []
        self.is_capturing = False

    # The device

    def advance(self):
        ready = [s for s in self.streams if s.queue and has_passed(s.queue[0][1])]
        if ready:
            stream = self.rng.choice(ready)
            stream.queue.popleft()[0]()
            stream.finished += 1
        return bool(ready)

    def synchronize(self):
        while self.advance():
            pass

    def is_registered(self, address):
        return any(start <= address < start + size for start, size in self.registered.items())

    def is_pinned(self, tensor):
        return self.is_registered(tensor.data_ptr()) or tensor.data_ptr() in self.allocator

    def copy(self, tensor, stream):
        target, address = torch.full_like(tensor, -1), tensor.data_ptr()
        if not self.is_pinned(tensor):
            self.faults.append("an asynchronous copy from pageable memory")
            return target

        def transfer():
            if self.is_registered(address) or address in self.allocator:
                _core.gather(target.data_ptr(), [address], target.nbytes)
            else:
                self.faults.append("memory was unregistered under a copy")

        stream.add(transfer)
        return target

    def pin_memory(self, tensor):
        if self.is_pinned(tensor):
            return tensor
        self.pinning_threads.add(threading.current_thread())
        pinned = tensor.clone()
        self.allocator[pinned.data_ptr()] = pinned
        return pinned

    # The driver. Output arguments arrive as ctypes.byref objects.

    def cuDeviceGetCount(self, count):
        count._obj.value = 2
        return SUCCESS

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal
        return SUCCESS

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active._obj.value = device.value == 1
        return SUCCESS

    def cuDevicePrimaryCtxRetain(self, context, device):
        if device.value != 1:
            self.faults.append("a context was made on a device that the program does not use")
        context._obj.value = 100 + device.value
        return SUCCESS

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)
        return SUCCESS

    def cuCtxPopCurrent_v2(self, context):
        context._obj.value = self.contexts.pop()
        return SUCCESS

    def cuMemHostRegister_v2(self, start, size, flags):
        if not self.contexts:
            return INVALID_CONTEXT
        if self.is_registered(start.value):
            return ALREADY_REGISTERED
        if sum(self.registered.values()) + size.value > self.lockable_bytes:
            return OUT_OF_MEMORY
        self.registered[start.value] = size.value
        self.registrations += 1
        return SUCCESS

    def cuMemHostUnregister(self, start):
        return SUCCESS if self.registered.pop(start.value, None) else NOT_REGISTERED

    def cuEventCreate(self, event, flags):
        event._obj.value = next(self._event_numbers)
        self.events[event._obj.value] = []
        return SUCCESS if self.contexts else INVALID_CONTEXT

    def cuCtxRecordEvent(self, context, event):
        if self.is_capturing:
            self.faults.append("an event was recorded during a graph capture")
        self.events[event.value] = [mark for s in self.streams for mark in s.record_event()]
        return SUCCESS

    def cuEventQuery(self, event):
        if self.rng.random() < 0.5:
            self.advance()
        return SUCCESS if has_passed(self.events[event.value]) else NOT_READY

    def cuEventSynchronize(self, event):
        while not has_passed(self.events[event.value]):
            assert self.advance(), "the streams wait for each other"
        return SUCCESS

    def cuEventDestroy_v2(self, event):
        del self.events[event.value]
        return SUCCESS

    # torch

    @contextlib.contextmanager
    def use_stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def to(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], torch.device) and args[0].type == "cuda":
            return self.copy(tensor, self.current)
        return _real_to(tensor, *args, **kwargs)

    def install(self, monkeypatch):
        patch = monkeypatch.setattr
        patch(torch.accelerator, "is_available", lambda: True)
        patch(torch.cuda, "is_available", lambda: True)
        patch(torch.cuda, "current_device", lambda: 1)
        patch(torch.cuda, "current_stream", lambda device: self.current)
        patch(torch.cuda, "Stream", lambda device: Stream(self))
        patch(torch.cuda, "stream", self.use_stream)
        patch(torch.Tensor, "pin_memory", lambda tensor, *device: self.pin_memory(tensor))
        patch(torch.Tensor, "is_pinned", lambda tensor: self.is_pinned(tensor))
        patch(torch.Tensor, "to", lambda *args, **kwargs: self.to(*args, **kwargs))
        patch(cuda.Accelerator, "current_device", lambda _: contextlib.nullcontext())
        patch(cuda, "load_runtime", lambda: Runtime(self))
        patch(pinning, "_decided", None)
        patch(pinning, "_drained_later", set())


class Runtime(cuda.DriverRuntime):
    def synchronize(self):
        self._driver.synchronize()

    def copy_late(self, tensor):
        stalled = Stream(self._driver)
        for _ in range(50):
            stalled.add(lambda: None)
        return self._driver.copy(tensor.view(torch.int8), stalled)

    def _is_capturing(self):
        return self._driver.is_capturing
