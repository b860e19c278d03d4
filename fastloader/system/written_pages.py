"""Has the kernel tell whether some memory has been written to, without anybody reading it.

Linux does that from 6.7 on, by userfaultfd's asynchronous write protection: a write goes ahead by
itself, and leaves a mark on its page. Other systems, and containers that forbid the call, do not.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import struct
import sys
import weakref

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
# Of linux/userfaultfd.h and linux/fs.h.
_API, _REGISTER, _UNREGISTER, _PROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_API_VERSION, _USER_MODE_ONLY, _REGISTER_MODE_WP, _PROTECT_MODE_WP = 0xAA, 1, 2, 1
_WP_UNPOPULATED, _WP_ASYNC = 1 << 13, 1 << 15
_PAGEMAP_SCAN, _CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2


def _control(descriptor: int, request: int, *fields: int) -> int:
    if sys.platform != "linux":
        raise OSError("this is not Linux")
    import fcntl

    return fcntl.ioctl(descriptor, request, bytearray(struct.pack(f"={len(fields)}Q", *fields)))


def _open() -> int:
    if sys.platform != "linux" or sys.maxsize < 2**32 or platform.machine() not in _USERFAULTFD:
        raise OSError("this system has no userfaultfd")
    call = ctypes.CDLL(None).syscall
    if (
        descriptor := int(call(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY))
    ) < 0:
        raise OSError("userfaultfd is refused")
    return descriptor


def _close(pid: int, descriptor: int, pages: tuple[int, int]) -> None:
    if pid == os.getpid():
        with contextlib.suppress(OSError):  # Or it would last as long as a fork's descriptor.
            _control(descriptor, _UNREGISTER, *pages)
        os.close(descriptor)


class WriteWatch:
    """Watches a page or more of private memory, from now on. Raises OSError where it cannot."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self._bounds, self._pid, self._descriptor = (
            (address, address + size_bytes),
            os.getpid(),
            _open(),
        )
        # The pages at its two ends have other things on them too, so those bytes are compared.
        self._first = address + -address % mmap.PAGESIZE
        self._end = address + size_bytes - (address + size_bytes) % mmap.PAGESIZE
        self._pages = self._first, self._end - self._first
        self.close = weakref.finalize(self, _close, self._pid, self._descriptor, self._pages)
        self.close.atexit = False
        _control(self._descriptor, _API, _API_VERSION, _WP_UNPOPULATED | _WP_ASYNC, 0)
        self._register()
        _control(self._descriptor, _PROTECT, *self._pages, _PROTECT_MODE_WP)
        self._edges = self._read_edges()

    def is_unwritten(self) -> bool:
        """False also if it cannot tell. The caller knows that the memory is still there."""
        if self._pid != os.getpid() or not self.close.alive:
            return False
        try:
            self._register()  # Refused if the memory was freed, and another watch has it now.
            found = (ctypes.c_uint64 * 3)()
            span, room = (self._first, self._end, 0), (ctypes.addressof(found), 1, 1)
            wanted = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
            with open("/proc/self/pagemap", "rb", buffering=0) as pages:
                count = _control(
                    pages.fileno(), _PAGEMAP_SCAN, 96, _CHECK_WPASYNC, *span, *room, *wanted
                )
        except OSError:
            return False
        return count == 0 and self._read_edges() == self._edges

    def _register(self) -> None:
        _control(self._descriptor, _REGISTER, *self._pages, _REGISTER_MODE_WP, 0)

    def _read_edges(self) -> tuple[bytes, bytes]:
        start, end = self._bounds
        return ctypes.string_at(start, self._first - start), ctypes.string_at(
            self._end, end - self._end
        )


@functools.cache
def _works() -> bool:
    memory = (ctypes.c_char * (4 * mmap.PAGESIZE))()
    watch = WriteWatch(ctypes.addressof(memory), len(memory))
    was_unwritten = watch.is_unwritten()
    memory[2 * mmap.PAGESIZE] = b"x"
    return was_unwritten and not watch.is_unwritten()


def watch_writes(address: int, size_bytes: int) -> WriteWatch | None:
    """None where the system cannot do it, or not for this memory."""
    try:
        return WriteWatch(address, size_bytes) if _works() else None
    except OSError:
        return None
