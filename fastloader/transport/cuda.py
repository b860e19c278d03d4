"""Every call into CUDA.

Pinning goes to the driver and not the runtime library, where a failed call would leave an error
behind for the user's next one.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fastloader import system
from fastloader.compat import torch_internals

_NOT_READY, _ALREADY_REGISTERED, _NOT_REGISTERED = 600, 712, 713
_REGISTER_PORTABLE = 1
_EVENT_DISABLE_TIMING = 2


class CudaError(RuntimeError):
    """The driver is missing, too old, or refused a call."""


def why_off_limits() -> str:
    """Says why the driver must not be called now, if so: a fence would invalidate a graph capture.

    A capture shows only on its own thread, and it is the main thread that a prefetcher serves.
    """
    if threading.current_thread() is not threading.main_thread():
        return "next() is called off the main thread"
    try:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a graph is being captured"
    except RuntimeError as error:  # After a device-side assert, every call fails.
        return str(error).partition("\n")[0]
    return ""


class Fence:
    """Passes when all work that was queued before it, on any stream, is done."""

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self.events: list[ctypes.c_void_p] = []

    def has_passed(self) -> bool:
        while self.events:
            if self._driver.call("cuEventQuery", self.events[-1], allow=_NOT_READY):
                return False
            self._driver.call("cuEventDestroy_v2", self.events.pop())
        return True

    def discard(self) -> None:
        while self.events:
            self._driver.call("cuEventDestroy_v2", self.events.pop())


class Driver:
    """No method waits for the GPU, except perhaps `unregister`."""

    def __init__(self, library: Any) -> None:
        if not hasattr(library, "cuCtxRecordEvent"):
            raise CudaError("the NVIDIA driver is older than CUDA 12.5")
        self._library = library
        self._contexts: dict[int, ctypes.c_void_p] = {}

    def call(self, name: str, *arguments: Any, allow: int = 0) -> int:
        return self._checked(name, getattr(self._library, name)(*arguments), allow)

    def _checked(self, name: str, status: int, allow: int = 0) -> int:
        if status not in (0, allow):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            words = (text.value or b"unknown error").decode()
            raise CudaError(f"{name} failed with CUDA error {status}: {words}")
        return status

    def register(self, address: int, size_bytes: int, was_interrupted: bool) -> None:
        allow = _ALREADY_REGISTERED if was_interrupted else 0
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), _REGISTER_PORTABLE
        call = partial(self.call, "cuMemHostRegister_v2", *arguments, allow=allow)
        self._in_context(self._first_context(), call)

    def unregister(self, address: int) -> None:
        """The range need not be registered, since Ctrl-C may have left that in doubt."""
        start = ctypes.c_void_p(address)
        call = partial(self.call, "cuMemHostUnregister", start, allow=_NOT_REGISTERED)
        self._in_context(self._first_context(), call)

    def fence(self) -> Fence:
        fence = Fence(self)
        try:
            for context in self._active_contexts():
                self._in_context(context, partial(self._record, context, fence))
        except CudaError:
            fence.discard()
            raise
        return fence

    def _record(self, context: ctypes.c_void_p, fence: Fence) -> None:
        self.call("cuEventCreate", ctypes.byref(event := ctypes.c_void_p()), _EVENT_DISABLE_TIMING)
        fence.events.append(event)
        self.call("cuCtxRecordEvent", context, event)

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

    def _first_context(self) -> ctypes.c_void_p:
        """A range is unregistered where it was registered."""
        contexts = list(self._contexts.values()) or self._active_contexts()
        if not contexts:
            raise CudaError("no CUDA context is active")
        return contexts[0]

    def _in_context(self, context: ctypes.c_void_p, action: Callable[[], object]) -> None:
        # A context that stayed pushed would change the program's current device. Python looks for
        # Ctrl-C on entering a function, so none of ours stands before the push or the pop.
        push, pop = self._library.cuCtxPushCurrent_v2, self._library.cuCtxPopCurrent_v2
        popped, status = ctypes.byref(ctypes.c_void_p()), 0
        try:
            status = push(context)
            self._checked("cuCtxPushCurrent_v2", status)
            action()
        finally:
            if status == 0:
                self._checked("cuCtxPopCurrent_v2", pop(popped))


def load_driver() -> Driver:
    """Raises CudaError where the ring cannot be pinned in place."""
    if not torch.version.cuda or not torch.cuda.is_available():
        raise CudaError("the accelerator is not an NVIDIA GPU")
    try:
        driver = Driver(ctypes.CDLL(system.CUDA_DRIVER))
    except OSError as error:
        raise CudaError(f"the NVIDIA driver cannot be loaded: {error}") from error
    torch.empty(1, device="cuda")  # Makes the current device's primary context.
    return driver


# One for each device, for good: torch caches memory by stream, so each new one would strand some.
_side_streams: dict[int, Any] = {}
system.after_fork(_side_streams.clear)


def _side_stream(index: int) -> Any:
    if index not in _side_streams:
        _side_streams.setdefault(index, torch.cuda.Stream(index))
    return _side_streams[index]


def copy_late(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queue a copy to the current device behind a stall. Returns a function that reads it back."""
    stream = _side_stream(torch.cuda.current_device())
    with torch.cuda.stream(stream):
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")  # It may wait.
        torch_internals.stall_stream()
        target.copy_(tensor, non_blocking=True)

    def read_back() -> torch.Tensor:
        with torch.cuda.stream(stream):
            return target.cpu()

    return read_back


class SideStream:
    """Runs copies to one device beside the work on its current stream."""

    def __init__(self, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(f"device={str(device)!r} was given, but torch finds no CUDA device")
        self._index: int | None = device.index

    @property
    def index(self) -> int:
        """Settled on first use, so that a first fork comes before CUDA does."""
        if self._index is None:
            self._index = torch.cuda.current_device()
        return self._index

    def run(self, queue_copies: Callable[[torch.device], Any]) -> tuple[Any, Any]:
        """Returns the function's result, and what `join` needs."""
        # Or leaving the stream would switch back to the first device, and make a context there.
        with torch.cuda.device(self.index):
            stream = _side_stream(self.index)
            # For the tensors that `join` is not shown: this stream may get the memory of one that
            # queued steps still read.
            stream.wait_stream(torch.cuda.current_stream(self.index))
            with torch.cuda.stream(stream):
                return queue_copies(torch.device("cuda", self.index)), stream.record_event()

    def join(self, copied: Any, tensors: Iterator[torch.Tensor]) -> None:
        current = torch.cuda.current_stream(self.index)
        current.wait_event(copied)
        for tensor in tensors:
            if tensor.device == current.device and tensor.layout is torch.strided:
                tensor.record_stream(current)
