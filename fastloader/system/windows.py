"""Windows. What each name promises is said in posix.py."""

import sys

assert sys.platform == "win32"

import _thread
import _winapi
import contextlib
import ctypes
import errno
import faulthandler
import itertools
import msvcrt
import multiprocessing.connection
import multiprocessing.context
import os
import re
import signal
import socket
import struct
import subprocess
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from ctypes import byref, sizeof
from typing import Any, NoReturn

from fastloader import _core
from fastloader.system import win32
from fastloader.system.passed import Passed

CUDA_DRIVER = "nvcuda.dll"
# The Python packages do not export theirs here, so the wheel has its own.
_PACKAGE = os.path.dirname(_core.__file__)
DEFLATE_LIBRARIES: tuple[str, ...] = (os.path.join(_PACKAGE, "fastloader-deflate.dll"),)
JPEG_LIBRARIES: tuple[str, ...] = (os.path.join(_PACKAGE, "fastloader-jpeg8.dll"),)

TIMER_SIGNALS: tuple[int, ...] = ()
WORKERS_OWN_SIGNALS = {signal.SIGINT, signal.SIGTERM}
SENT_ONCE: tuple[type, ...] = (
    multiprocessing.connection.PipeConnection,
    multiprocessing.connection.Connection,
    socket.socket,
)
EXIT_WAIT_S = 1.0

_SELF = _winapi.GetCurrentProcess()
_DESCRIPTORS = 8192  # The most that the C runtime has.
# Handles are multiples of 4, and Windows reuses the free ones before it makes more.
_USUAL_GAP, _LONGEST_GAP = 64, 4096
_FAULTS = {
    0xC0000005: "an access violation",
    0xC0000006: "a mapped file could not be read",
    0xC0000017: "memory ran out",
    0xC00000FD: "a stack overflow",
    0xC000012D: "the page file is too small",
    0xC000013A: "Ctrl-C",
    0xC0000374: "a damaged heap",
    0xC0000409: "it aborted",
}


# Files

handle_of = msvcrt.get_osfhandle
close_handle = _winapi.CloseHandle


class _File:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def fileno(self) -> int:
        return self._descriptor


def own_file(handle: int) -> Any:
    return _File(msvcrt.open_osfhandle(handle, os.O_NOINHERIT))


def unnamed_file(label: str, folder: os.PathLike[str] | None = None) -> Any:
    """Windows keeps a short-lived file in memory while it can, and not at the page file's cost."""
    path = os.path.join(folder or tempfile.gettempdir(), f"{label}-{uuid.uuid4().hex}")
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED
    return _File(os.open(path, flags, 0o600))


def meeting(label: str, kinds: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def read_apart(descriptor: int) -> Any:
    """Opened again, since here even a read at a position moves the offset."""
    handle = win32.ReOpenFile(handle_of(descriptor), win32.GENERIC_READ, win32.SHARE_ALL, 0)
    return open(msvcrt.open_osfhandle(win32.checked(handle), os.O_NOINHERIT), "rb", buffering=0)


def _plain(path: str) -> str:
    """Without the prefix that turns the parsing of a path off."""
    return re.sub(r"^\\\\\?\\(?:UNC\\|(?=\w:))", lambda it: "\\\\" if "UNC" in it[0] else "", path)


def _path_of_handle(handle: int) -> str | None:
    path = ctypes.create_unicode_buffer(1 << 15)
    is_found = win32.GetFinalPathNameByHandleW(handle, path, len(path), 0)
    return _plain(path.value) if is_found else None


def path_of(descriptor: int) -> str | None:
    return _path_of_handle(handle_of(descriptor))


def whole_path(path: str) -> str:
    whole = os.path.abspath(_plain(path)).replace("\\", "/").rstrip("/")
    return f"{whole}/" if whole.endswith(":") else whole


def decode_name(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def url_path(rest: str) -> str:
    return rest[1:] if re.match(r"/\w:", rest) else rest


def is_mapped_file_gone(start: int, end: int) -> bool | None:
    return None


def open_unless_link(path: str) -> int:
    if os.path.islink(path):
        raise OSError(errno.ELOOP, "It is a symbolic link", path)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_BINARY, 0o666)


def resize_file(descriptor: int, size_bytes: int) -> None:
    """os.ftruncate would write the zeros. Not every file system has sparse files."""
    handle, size = handle_of(descriptor), ctypes.c_int64(size_bytes)
    unused = byref(ctypes.c_uint32())
    win32.DeviceIoControl(handle, win32.FSCTL_SET_SPARSE, None, 0, None, 0, unused, None)
    win32.checked(
        win32.SetFileInformationByHandle(handle, win32.FILE_END_OF_FILE_INFO, byref(size), 8)
    )


def _handles() -> Iterator[int]:
    """Windows has no documented list of them that is quick to get, so each number is tried."""
    count, flags = ctypes.c_uint32(), byref(ctypes.c_uint32())
    win32.GetProcessHandleCount(_SELF, byref(count))
    left, gap = count.value, 0
    for handle in itertools.count(4, 4):
        if win32.GetHandleInformation(handle, flags):
            left, gap = left - 1, 0
            yield handle
        elif (gap := gap + 1) > (_LONGEST_GAP if left > 0 else _USUAL_GAP):
            return


def _standard_handles() -> list[int]:
    streams = _winapi.STD_INPUT_HANDLE, _winapi.STD_OUTPUT_HANDLE, _winapi.STD_ERROR_HANDLE
    return [*map(_winapi.GetStdHandle, streams)]


def open_files(known: Collection[int] = ()) -> dict[int, bool]:
    """Only files, pipes and the like: the number of any other handle may soon be a file's."""
    found = {}
    # Asking about a pipe waits for whoever is reading it, as somebody may be the standard input.
    left_out = {*known, *_standard_handles()}
    for handle in _handles():
        if handle in left_out or _core.is_own_descriptor(handle):
            continue
        kind = win32.GetFileType(handle)
        is_on_disk = kind == win32.FILE_TYPE_DISK
        # Wine takes a section for a file, and torch leaks one each time that it maps a tensor.
        if _path_of_handle(handle) if is_on_disk else kind:
            found[handle] = is_on_disk and not _is_temporary(handle)
    return found


def _is_temporary(handle: int) -> bool:
    info = win32.BasicInfo()
    win32.GetFileInformationByHandleEx(handle, win32.FILE_BASIC_INFO, byref(info), sizeof(info))
    return bool(info.attributes & win32.FILE_ATTRIBUTE_TEMPORARY)


def name_of(handle: int) -> str:
    path = _path_of_handle(handle)
    return repr(path) if path else f"handle {handle}"


def let_go_of_files(kept: Collection[int] = ()) -> None:
    """A view of a file would keep it open in any case, so the parent waits: see EXIT_WAIT_S."""


# Limits and use


def descriptor_limit() -> int:
    return _DESCRIPTORS


def address_limit_bytes() -> int:
    return sys.maxsize


def _memory_status() -> win32.MemoryStatus:
    status = win32.MemoryStatus(sizeof(win32.MemoryStatus))
    win32.checked(win32.GlobalMemoryStatusEx(byref(status)))
    return status


def physical_bytes() -> int:
    return int(_memory_status().physical)


def available_bytes() -> int | None:
    status = _memory_status()
    return int(min(status.free_physical, status.free_commit))


def _ask_process(pid: int, function: Any, *arguments: Any) -> None:
    """Leaves the arguments as they are if it is gone."""
    with contextlib.suppress(OSError):
        process = _winapi.OpenProcess(win32.PROCESS_QUERY_LIMITED_INFORMATION, False, pid)
        function(process, *arguments)
        close_handle(process)


def private_bytes(pid: int) -> int:
    counters = win32.MemoryCounters()
    _ask_process(pid, win32.GetProcessMemoryInfo, byref(counters), sizeof(counters))
    return int(counters.private)


def keep_freed_memory() -> None:
    """The C runtime's heap has no such setting."""


def give_back_freed_memory() -> None:
    """It does that by itself."""


def cpu_s(pid: int) -> float:
    ticks = [ctypes.c_uint64() for _ in ("start", "end", "kernel", "user")]
    _ask_process(pid, win32.GetProcessTimes, *map(byref, ticks))
    return (ticks[2].value + ticks[3].value) / 1e7


READS_PER_COUNT = 0


def read_count() -> int:
    counters = (ctypes.c_uint64 * 6)()  # IO_COUNTERS, whose first is ReadOperationCount.
    win32.GetProcessIoCounters(_SELF, counters)
    return int(counters[0])


def affinity(pid: int = 0) -> set[int]:
    own, of_all = ctypes.c_size_t(), ctypes.c_size_t()
    _ask_process(pid or os.getpid(), win32.GetProcessAffinityMask, byref(own), byref(of_all))
    if own.value == of_all.value:  # A mask covers one group of at most 64.
        return set(range(os.cpu_count() or 1))
    return {cpu for cpu in range(64) if own.value >> cpu & 1}


def set_affinity(cpus: set[int]) -> None:
    win32.SetProcessAffinityMask(_SELF, sum(1 << cpu for cpu in cpus if cpu < 64))


fine_thread_clock = time.perf_counter  # CPU time moves in steps of 16 ms.


def inherited_settings() -> dict[str, Any]:
    return {
        "the standard streams": _standard_handles(),
        "the priority": win32.GetPriorityClass(_SELF),
    }


# Processes


def after_fork(in_child: Callable[[], object]) -> None:
    pass


class _Sent:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def detach(self) -> int:
        return self._handle


def sendable(handle: int) -> Any:
    starting: Any = multiprocessing.context.get_spawning_popen()
    return _Sent(starting.duplicate_for_child(handle))


def start_helpers() -> None:
    pass


def starting_worker() -> contextlib.AbstractContextManager[None]:
    """Ctrl-C cannot be put off. It ends a worker that is still importing, as it does torch's."""
    return contextlib.nullcontext()


class WorkersEnd:
    def __init__(self, channel: int, stacks: int, asked: int) -> None:
        self._passed = [Passed(handle, sendable) for handle in (channel, stacks, asked)]

    def open(self) -> None:
        channel, stacks, asked = (each.number for each in self._passed)
        self._channel = open(msvcrt.open_osfhandle(channel, os.O_NOINHERIT), "rb")  # noqa: SIM115
        stacks = msvcrt.open_osfhandle(stacks, os.O_NOINHERIT)
        faulthandler.enable(stacks)
        _thread.start_new_thread(_write_stacks_when, (asked, stacks))

    def admit_signals(self) -> None:
        pass

    def receive(self, count: int) -> Iterator[int]:
        return iter(struct.unpack(f"{count}q", self._channel.read(8 * count)))


def _write_stacks_when(asked: int, stacks: int) -> None:
    """There is no signal to ask by. So a worker that is stuck with the GIL does not answer."""
    while True:
        _winapi.WaitForSingleObject(asked, _winapi.INFINITE)
        faulthandler.dump_traceback(stacks)


class Link:
    def __init__(self) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            read_end, self._channel = os.pipe()
            ours.callback(os.close, self._channel)
            theirs.callback(os.close, read_end)
            self._asked = win32.checked(win32.CreateEventW(None, False, False, None))
            ours.callback(close_handle, self._asked)
            stacks = unnamed_file("fastloader-stacks")
            theirs.callback(lambda _: None, stacks)
            self._stacks = ours.enter_context(read_apart(stacks.fileno()))
            self.workers_end = WorkersEnd(
                handle_of(read_end), handle_of(stacks.fileno()), self._asked
            )
            self.close_our_ends = ours.pop_all().close
            self.close_their_ends = theirs.pop_all().close

    def send(self, process: Any, handles: Sequence[int]) -> None:
        try:
            copies = [_duplicate(handle, process.sentinel, False) for handle in handles]
            os.write(self._channel, struct.pack(f"{len(copies)}q", *copies))
        except OSError as error:
            # These are how a process that is ending, and its pipe, refuse.
            if error.errno not in (errno.EACCES, errno.EPIPE, errno.EINVAL):
                raise
            process.kill()  # If it was not, it must not wait for them.

    def stack(self, process: Any) -> bytes:
        text: bytes = self._stacks.read()
        if process.exitcode is not None:
            return text
        win32.SetEvent(self._asked)
        text, deadline = b"", time.monotonic() + 0.3  # Exceptions that were handled are there too.
        while (more := self._stacks.read()) or (not text and time.monotonic() < deadline):
            text += more
            time.sleep(0.03)
        return text


def _duplicate(handle: int, process: int, is_inherited: bool) -> int:
    access = _winapi.DUPLICATE_SAME_ACCESS
    return _winapi.DuplicateHandle(_SELF, handle, process, 0, is_inherited, access)


def describe_end(status: int | None) -> str:
    fault = f" ({status:#X}: {_FAULTS[status]})".replace("0X", "0x") if status in _FAULTS else ""
    return f"exited unexpectedly with exit code {status}{fault}"


def exit_at_once() -> NoReturn:
    """os._exit would still unload each library."""
    win32.TerminateProcess(_SELF, 0)
    os._exit(0)


def start_with(
    handles: Sequence[int], command: list[str], **options: Any
) -> "subprocess.Popen[bytes]":
    with contextlib.ExitStack() as stack:
        copies = []
        for handle in handles:
            copies.append(_duplicate(handle, _SELF, True))
            stack.callback(close_handle, copies[-1])
        only = subprocess.STARTUPINFO(lpAttributeList={"handle_list": copies})
        return subprocess.Popen(
            [*command, *map(str, copies)],
            startupinfo=only,
            creationflags=subprocess.CREATE_NO_WINDOW,
            **options,
        )


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """os.execve would return to the shell at once, and lose the exit code."""
    signal.signal(signal.SIGINT, lambda *_: None)  # The program gets it too.
    os._exit(ctypes.c_int32(subprocess.call(command, env=environment)).value)
