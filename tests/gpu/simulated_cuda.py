"""Four GPUs behind the driver's and torch's own calls, after cuda.h and torch's sources.

- Time: each piece of work ends at a moment of a clock that moves only when the host calls, sleeps
  or waits. A copy reads its source at its last moment, and holds no reference to it.
- Memory: each stream has a pool, and gets a freed block back at once, unless `record_stream` says
  who else reads it. Unregistering waits for the device.
- Devices: a context is made wherever torch would make one, and an event covers only its own.
- Capture: it shows only on its own thread, and an unsafe call on any thread invalidates it.
- Errors: after a device-side assert, every call fails.
"""

import contextlib
import ctypes
import heapq
import itertools
import random
import threading
import types
import weakref

import torch

from fastloader import _core, system
from fastloader.transport import cuda, pinning

SUCCESS, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 0, 2, 201, 400, 600
ASSERT, ALREADY_REGISTERED, NOT_REGISTERED, CAPTURE_UNSUPPORTED = 710, 712, 713, 900
WORDS = {OUT_OF_MEMORY: b"out of memory", ASSERT: b"device-side assert triggered"}
DEVICES, CALL_S, PORTABLE = 4, 5e-6, 1
_real_to, _real_empty, _real_library = torch.Tensor.to, torch.empty, ctypes.CDLL


class Stream:
    """An event is the moment at which the work before it ends."""

    def __init__(self, gpu, index):
        self.gpu, self.device, self.ends_at = gpu, torch.device("cuda", index), 0.0
        self.pool = []  # Of (block, the moment from which it may be handed out).
        gpu.contexts.add(index)
        gpu.streams.append(self)

    def add(self, action=None, seconds=0.0):
        self.ends_at = max(self.ends_at, self.gpu.now) + seconds
        if action:
            with self.gpu.lock:
                heapq.heappush(self.gpu.work, (self.ends_at, next(self.gpu.numbers), action))

    def record_event(self):
        return self.ends_at

    def wait_event(self, event):
        self.ends_at = max(self.ends_at, event)

    def wait_stream(self, other):
        self.wait_event(other.ends_at)

    def allocate(self, shape, dtype):
        size_bytes, gpu = torch.Size(shape).numel() * dtype.itemsize, self.gpu
        free = [each for each in self.pool if len(each[0]) == size_bytes and each[1] <= gpu.now]
        self.pool[:] = [each for each in self.pool if not free or each is not free[-1]]
        block = free[-1][0] if free else bytearray(b"\xff" * size_bytes)
        gpu.reserved_bytes += 0 if free else size_bytes
        buffer, readers = memoryview(block), []
        weakref.finalize(buffer, self._free, block, readers)
        tensor = torch.frombuffer(buffer, dtype=dtype).view(shape).as_subclass(OnDevice)
        tensor.stream, tensor.readers = self, readers
        return tensor

    def _free(self, block, readers):
        self.pool.append((block, max([0.0, *(reader.ends_at for reader in readers)])))


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False
    device = property(lambda self: self.stream.device)

    def record_stream(self, stream):
        self.readers.append(stream)

    def copy_(self, source, non_blocking):
        return self.stream.gpu.copy(source, target=self)

    def cpu(self):
        self.stream.gpu.wait_until(self.stream.gpu.current_stream().ends_at)
        return self.clone()

    def pin_memory(self):
        raise RuntimeError("cannot pin a CUDA tensor")

    def __reduce_ex__(self, protocol):
        raise RuntimeError("CUDA error: invalid resource handle")  # As IPC within a process does.


class _PerThread(threading.local):
    def __init__(self):
        self.device, self.streams, self.contexts, self.is_capturing = 0, {}, [], False


def driver_call(unsafe_in_capture=False):
    def decorate(method):
        def call(self, *arguments):
            self.sleep(CALL_S)
            if unsafe_in_capture and self.captures:
                self.faults.append(f"{method.__name__} invalidated a graph capture")
                return CAPTURE_UNSUPPORTED
            return self.sticky_error or method(self, *arguments) or SUCCESS

        return call

    return decorate


class SimulatedGpu:
    def __init__(self, seed=0):
        self.rng, self.lock, self.numbers = (
            random.Random(seed),
            threading.RLock(),
            itertools.count(1),
        )
        self.now, self.work, self.waited_s = 0.0, [], 0.0
        self.thread, self.streams, self._defaults, self.contexts = _PerThread(), [], {}, set()
        self.lockable_bytes, self.reserved_bytes = 1 << 40, 0
        self.registered, self.registrations, self.events = {}, 0, {}
        self.allocator = {}  # torch's pinned allocator, which keeps a block while copies read it.
        self.pinned_by = []  # The thread, its count of torch threads, and the bytes, of each copy.
        self.pageable_copies = self.captures = self.sticky_error = 0
        self.faults = []

    # Time

    def sleep(self, seconds):
        with self.lock:
            self.now += seconds
            while self.work and self.work[0][0] <= self.now:
                heapq.heappop(self.work)[2]()

    def wait_until(self, moment):
        seconds = max(0.0, moment - self.now)
        self.waited_s += seconds
        self.sleep(seconds + CALL_S)

    def synchronize(self):
        self.wait_until(max([0.0, *(stream.ends_at for stream in self.streams)]))

    # Memory

    def is_registered(self, address):
        return any(0 <= address - start < size for start, size in list(self.registered.items()))

    def is_pinned(self, tensor):
        return self.is_registered(tensor.data_ptr()) or tensor.data_ptr() in self.allocator

    def copy(self, tensor, stream=None, target=None):
        """`to("cuda", non_blocking=True)`."""
        self._check()
        stream = stream or self.current_stream()
        target = stream.allocate(tensor.shape, tensor.dtype) if target is None else target
        source, into, size_bytes, staged = tensor.data_ptr(), target.data_ptr(), target.nbytes, None
        if not self.is_pinned(tensor):  # The driver stages it before the call returns.
            self.pageable_copies += 1
            source = (staged := tensor.clone(memory_format=torch.contiguous_format)).data_ptr()

        def transfer():
            if staged is not None or self.is_registered(source) or source in self.allocator:
                _core.gather(into, [source], size_bytes)
            else:
                self.faults.append("memory was unregistered under a copy")

        stream.add(transfer, self.rng.uniform(0, 0.002) if size_bytes > 1000 else 0)
        return target

    def read_later(self, tensor, seen, stream, seconds):
        """Queue a kernel that appends the tensor's values to `seen`, and holds no reference."""
        address, size_bytes, dtype = tensor.data_ptr(), tensor.nbytes, tensor.dtype

        def read():
            seen.append(
                torch.frombuffer(bytearray(_core.view_at(address, size_bytes)), dtype=dtype)
            )

        stream.add(read, seconds)

    def pin_memory(self, tensor):
        self._check()
        if self.is_pinned(tensor):
            return tensor
        self.contexts.add(self.thread.device)
        self.pinned_by.append((threading.current_thread(), torch.get_num_threads(), tensor.nbytes))
        pinned = tensor.clone()
        self.allocator[pinned.data_ptr()] = pinned
        return pinned

    # The driver. Output arguments arrive as ctypes.byref objects.

    def cuGetErrorString(self, status, text):
        text._obj.value = WORDS.get(status)

    @driver_call()
    def cuDeviceGetCount(self, count):
        count._obj.value = DEVICES

    @driver_call()
    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal

    @driver_call()
    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active._obj.value = device.value in self.contexts

    @driver_call()
    def cuDevicePrimaryCtxRetain(self, context, device):
        self.contexts.add(device.value)
        context._obj.value = 100 + device.value

    @driver_call()
    def cuCtxPushCurrent_v2(self, context):
        self.thread.contexts.append(context.value)

    @driver_call()
    def cuCtxPopCurrent_v2(self, context):
        context._obj.value = self.thread.contexts.pop()

    @driver_call(unsafe_in_capture=True)
    def cuMemHostRegister_v2(self, start, size, flags):
        self.registrations += 1
        if not self.thread.contexts:
            return INVALID_CONTEXT
        if self.is_registered(start.value):
            return ALREADY_REGISTERED
        if sum(self.registered.values()) + size.value > self.lockable_bytes:
            return OUT_OF_MEMORY
        if not flags & PORTABLE:
            self.faults.append("memory is pinned for one device only")
        self.registered[start.value] = size.value

    @driver_call(unsafe_in_capture=True)
    def cuMemHostUnregister(self, start):
        self.synchronize()
        return SUCCESS if self.registered.pop(start.value, None) else NOT_REGISTERED

    @driver_call()
    def cuEventCreate(self, event, flags):
        if not self.thread.contexts:
            return INVALID_CONTEXT
        event._obj.value = next(self.numbers)
        self.events[event._obj.value] = self.thread.contexts[-1], 0.0

    @driver_call(unsafe_in_capture=True)
    def cuCtxRecordEvent(self, context, event):
        if self.events[event.value][0] != context.value:
            return INVALID_HANDLE
        own = [each.ends_at for each in self.streams if 100 + each.device.index == context.value]
        self.events[event.value] = context.value, max([0.0, *own])

    @driver_call(unsafe_in_capture=True)
    def cuEventQuery(self, event):
        return SUCCESS if self.events[event.value][1] <= self.now else NOT_READY

    @driver_call()
    def cuEventDestroy_v2(self, event):
        del self.events[event.value]

    # torch

    def _check(self):
        if self.sticky_error:
            raise RuntimeError(f"CUDA error: {WORDS[self.sticky_error].decode()}")

    def current_stream(self, index=None):
        index = self.thread.device if index is None else index
        if index not in self._defaults:
            self._defaults[index] = Stream(self, index)
        return self.thread.streams.get(index) or self._defaults[index]

    def set_device(self, index):
        self.thread.device = index
        self.contexts.add(index)

    @contextlib.contextmanager
    def use_device(self, index):
        previous = self.thread.device
        self.set_device(index)
        try:
            yield
        finally:
            self.thread.device = previous  # torch takes care to make no context here,

    @contextlib.contextmanager
    def use_stream(self, stream):
        device, streams = self.thread.device, self.thread.streams
        self.set_device(stream.device.index)
        self.thread.streams = {**streams, stream.device.index: stream}
        try:
            yield
        finally:
            self.thread.streams = streams
            self.set_device(device)  # but not here.

    @contextlib.contextmanager
    def capture(self):
        self.captures, self.thread.is_capturing = self.captures + 1, True
        try:
            yield
        finally:
            self.captures, self.thread.is_capturing = self.captures - 1, False

    def to(self, tensor, *args, **kwargs):
        if not (args and isinstance(args[0], str | torch.device) and "cuda" in str(args[0])):
            return _real_to(tensor, *args, **kwargs)
        stream = self.current_stream(torch.device(args[0]).index)
        return tensor if tensor.device == stream.device else self.copy(tensor, stream)

    def empty(self, *shape, **options):
        if options.get("device") != "cuda":
            return _real_empty(*shape, **options)
        plain = _real_empty(*shape, dtype=options.get("dtype"))
        return self.current_stream().allocate(plain.shape, plain.dtype)

    def install(self, monkeypatch):
        def library(name, *args, **kwargs):
            return self if name == system.CUDA_DRIVER else _real_library(name, *args, **kwargs)

        patches = {
            getattr(torch, "accelerator", types.ModuleType("absent")): {  # From torch 2.6 on.
                "is_available": lambda: True,
                "current_device_index": lambda: self.thread.device,
                "set_device_index": self.set_device,
            },
            torch.cuda: {
                "is_available": lambda: True,
                "is_initialized": lambda: bool(self.contexts),
                "is_current_stream_capturing": lambda: self._check() or self.thread.is_capturing,
                "current_device": lambda: self.thread.device,
                "set_device": self.set_device,
                "get_device_name": lambda: "a simulated GPU",
                "current_stream": self.current_stream,
                "Stream": lambda index: Stream(self, index),
                "stream": self.use_stream,
                "device": self.use_device,
                "_sleep": lambda cycles: self.current_stream().add(seconds=cycles / 2e9),
            },
            torch.Tensor: {
                "pin_memory": lambda tensor, *device: self.pin_memory(tensor),
                "is_pinned": lambda tensor: self.is_pinned(tensor),
                "to": lambda *args, **kwargs: self.to(*args, **kwargs),
            },
            torch: {"empty": self.empty},
            torch.version: {"cuda": "13.0"},
            ctypes: {"CDLL": library},
            cuda: {"_side_streams": {}},
            pinning: {
                "_driver": None,
                "_refusal": "",
                "_drained_later": set(),
                "time": types.SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep),
            },
        }
        for owner, members in patches.items():
            for name, member in members.items():
                monkeypatch.setattr(owner, name, member, raising=False)
