"""Every call into CUDA.

Pinning goes to the driver and not the runtime library, where a failed call would leave an error
behind for the user's next one.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from fastloader import torch_internals

_NOT_READY = 600
_REGISTER_PORTABLE = 1
_EVENT_DISABLE_TIMING = 2
# About 50 ms of a GPU's clock: far longer than the few calls that the self-check makes meanwhile.
_STALL_CYCLES = 100_000_000


class CudaError(RuntimeError):
    """The driver is missing, too old, or refused a call."""


class Fence(Protocol):
    def done(self) -> bool: ...
    def wait(self) -> None: ...


class Runtime(Protocol):
    def register(self, address: int, size_bytes: int) -> None: ...
    def unregister(self, address: int) -> None: ...
    def is_pinned(self, tensor: torch.Tensor) -> bool: ...
    def synchronize(self) -> None: ...

    def fence(self) -> Fence | None:
        """Passes when all work queued so far, on any stream, is done. None in a graph capture."""

    def copy_late(self, tensor: torch.Tensor) -> torch.Tensor:
        """Queue a copy to the device on a side stream that is stalled for a moment."""

    def pin(self, batch: Any) -> Any:
        """Copy whatever is not yet pinned into torch's pinned allocator."""

    def current_device(self) -> AbstractContextManager[Any]:
        """A context that makes the caller's current device current on another thread."""


class Accelerator:
    """Any accelerator that torch can pin for. Only `DriverRuntime` can pin the ring itself."""

    def pin(self, batch: Any) -> Any:
        return torch_internals.pin(batch)

    def current_device(self) -> AbstractContextManager[Any]:
        return torch.accelerator.device_index(torch.accelerator.current_device_index())


class _Events:
    def __init__(self, runtime: "DriverRuntime") -> None:
        self._runtime = runtime
        self.pending: list[ctypes.c_void_p] = []

    def done(self) -> bool:
        while self.pending:
            if self._runtime.call("cuEventQuery", self.pending[-1], allow=_NOT_READY):
                return False
            self._runtime.call("cuEventDestroy_v2", self.pending.pop())
        return True

    def wait(self) -> None:
        while not self.done():
            self._runtime.call("cuEventSynchronize", self.pending[-1])


class DriverRuntime(Accelerator):
    def __init__(self, driver: Any) -> None:
        if not hasattr(driver, "cuCtxRecordEvent"):
            raise CudaError("the NVIDIA driver is older than CUDA 12.5")
        self._driver = driver
        self._contexts: dict[int, ctypes.c_void_p] = {}

    def call(self, name: str, *arguments: Any, allow: int = 0) -> int:
        status: int = getattr(self._driver, name)(*arguments)
        if status not in (0, allow):
            raise CudaError(f"{name} failed with CUDA error {status}")
        return status

    def register(self, address: int, size_bytes: int) -> None:
        with self._in_any_context():
            start, size = ctypes.c_void_p(address), ctypes.c_size_t(size_bytes)
            self.call("cuMemHostRegister_v2", start, size, _REGISTER_PORTABLE)

    def unregister(self, address: int) -> None:
        with self._in_any_context():
            self.call("cuMemHostUnregister", ctypes.c_void_p(address))

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def fence(self) -> Fence | None:
        if self._is_capturing():
            return None
        events = _Events(self)
        for context in self._active_contexts():
            event = ctypes.c_void_p()
            with self._in_context(context):
                self.call("cuEventCreate", ctypes.byref(event), _EVENT_DISABLE_TIMING)
                self.call("cuCtxRecordEvent", context, event)
            events.pending.append(event)
        return events

    def copy_late(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(torch.cuda.Stream()):
            target = torch.empty_like(tensor, device="cuda")  # An allocation may wait; do it first.
            torch_internals.stall_stream(_STALL_CYCLES)
            return target.copy_(tensor, non_blocking=True)

    def _is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _active_contexts(self) -> list[ctypes.c_void_p]:
        """The primary contexts that torch has made. Retaining another would create it."""
        count, device, flags, active = (ctypes.c_int() for _ in range(4))
        self.call("cuDeviceGetCount", ctypes.byref(count))
        for ordinal in set(range(count.value)) - self._contexts.keys():
            self.call("cuDeviceGet", ctypes.byref(device), ordinal)
            state = ctypes.byref(flags), ctypes.byref(active)
            self.call("cuDevicePrimaryCtxGetState", device, *state)
            if active.value:
                context = ctypes.c_void_p()
                self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
                self._contexts[ordinal] = context
        return list(self._contexts.values())

    def _in_any_context(self) -> AbstractContextManager[None]:
        # Always the first one retained: a range is unregistered where it was registered.
        contexts = list(self._contexts.values()) or self._active_contexts()
        if not contexts:
            raise CudaError("no CUDA context is active")
        return self._in_context(contexts[0])

    @contextmanager
    def _in_context(self, context: ctypes.c_void_p) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


class SideStream:
    """Runs copies to one device beside the work on its current stream."""

    def __init__(self, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(f"device={str(device)!r} was given, but torch finds no CUDA device")
        self._device = device
        self._stream: Any = None  # Made on first use, so that a first fork comes before CUDA does.

    def run(self, queue_copies: Callable[[torch.device], Any]) -> tuple[Any, Any]:
        """Returns the function's result, and what `join` needs."""
        if self._stream is None:
            if self._device.index is None:
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self._device)
        # The allocator may hand this stream the memory of a batch that queued steps still read.
        # record_stream would say so too, but cannot reach the tensors inside a custom type.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            return queue_copies(self._device), self._stream.record_event()

    def join(self, copied: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(copied)


def load_runtime() -> Runtime:
    """Raises CudaError where the ring cannot be pinned in place."""
    if not torch.version.cuda or not torch.cuda.is_available():
        raise CudaError("the accelerator is not an NVIDIA GPU")
    try:
        runtime = DriverRuntime(ctypes.CDLL("libcuda.so.1"))
    except OSError as error:
        raise CudaError(f"the NVIDIA driver cannot be loaded: {error}") from error
    torch.zeros(1, device="cuda")  # Makes the current device's primary context.
    return runtime
