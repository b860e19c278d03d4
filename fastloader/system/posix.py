"""Linux, macOS and the like. What reads /proc finds nothing where there is none."""

import contextlib
import ctypes
import errno
import faulthandler
import io
import mmap
import multiprocessing.resource_tracker
import os
import resource
import select
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from multiprocessing.reduction import DupFd
from typing import Any, NoReturn

from fastloader import _core
from fastloader.system.passed import Passed
from fastloader.system.words import number_after

CUDA_DRIVER = "libcuda.so.1"
# Where to look besides the Python packages that bring them.
DEFLATE_LIBRARIES: tuple[str, ...] = ("libdeflate.so.0", "libdeflate.0.dylib")
JPEG_LIBRARIES: tuple[str, ...] = ()

# A process sends these to itself, so a dataset may count on the handler that it inherits.
TIMER_SIGNALS: tuple[int, ...] = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
# Asks a worker for its stack. Its default action is none, so it is harmless to one still starting.
_STACK_SIGNAL = signal.SIGURG
# A worker sets these for itself, whatever the parent does with them.
WORKERS_OWN_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, _STACK_SIGNAL}
# Types whose pickle only one process can load.
SENT_ONCE: tuple[type, ...] = ()
# How long to wait for a dismissed worker, whose files could not be replaced until it is gone.
EXIT_WAIT_S = 0.0

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
_MAP_FIXED = 0x10
_LARGEST_ON_HEAP_BYTES = 32 << 20  # The most that mallopt(3) allows.
_MOST_KEPT_BYTES = 256 << 20
_USERS_TUNINGS = tuple(
    spelling
    for name in ("trim_threshold", "top_pad", "mmap_threshold", "mmap_max")
    for spelling in (f"MALLOC_{name.upper()}_", f"glibc.malloc.{name}=")
)

_LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
# Few at a time, since each needs a free descriptor of its own in the receiver.
_PER_MESSAGE = 16
_LONGEST_MEETING_S = 30.0


# Files


def handle_of(descriptor: int) -> int:
    return descriptor


def own_file(handle: int) -> Any:
    """Takes the handle over. The result has `fileno()`, and closes the file when it is dropped."""
    try:
        return _core.duplicate(handle)
    finally:
        os.close(handle)


close_handle = os.close


def unnamed_file(label: str, folder: os.PathLike[str] | None = None) -> Any:
    """Like `own_file`, for an empty one in memory, or that folder, that ends with its last user."""
    if folder is None:
        return _core.empty_shared_memory(label)
    number, path = tempfile.mkstemp(prefix=f"{label}-", dir=folder)
    os.unlink(path)
    return own_file(number)


@contextlib.contextmanager
def meeting(label: str, kinds: Sequence[str]) -> Iterator[dict[str, Any] | None]:
    """Lets this user's processes share the unnamed files whose labels are `{label}-{kind}`.

    It gives them by kind, or none for the caller to make them while the others wait. It gives None
    if there are no kinds, or where processes cannot meet so.
    """
    with contextlib.ExitStack() as stack:
        found = None
        with contextlib.suppress(OSError):
            if kinds and sys.platform == "linux":
                _take_turn(stack.enter_context(socket.socket(socket.AF_UNIX)), label)
                found = next(filter(None, (_files_of(pid, label, kinds) for pid in _peers())), {})
        yield found


def _take_turn(holder: socket.socket, label: str) -> None:
    """An abstract address is a lock that needs no file. Nobody ever connects to it."""
    deadline = time.monotonic() + _LONGEST_MEETING_S
    while True:
        try:
            return holder.bind(f"\0{label}-{os.geteuid()}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.005)


def _peers() -> Iterator[str]:
    """Lists this user's processes that know each other by the same numbers."""
    ours = os.geteuid(), os.readlink("/proc/self/ns/pid")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (os.stat(f"/proc/{pid}").st_uid, os.readlink(f"/proc/{pid}/ns/pid")) == ours:
                yield pid


def _files_of(pid: str, label: str, kinds: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                target = os.readlink(link)
                for kind in (it for it in kinds if f"{label}-{it}" in target and it not in found):
                    file = own_file(os.open(link, os.O_RDWR))
                    # That number may have been closed and used again meanwhile.
                    is_it = os.readlink(f"/proc/self/fd/{file.fileno()}") == target
                    if is_it and os.fstat(file.fileno()).st_uid == os.geteuid():
                        found[kind] = file
    return found if len(found) == len(kinds) else {}


class _PositionalFile(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position = descriptor, 0

    def fileno(self) -> int:
        return self._descriptor

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += (
                os.fstat(self._descriptor).st_size if whence == os.SEEK_END else self._position
            )
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count


def read_apart(descriptor: int) -> Any:
    """A file object on a descriptor that is somebody else's, whose offset it leaves alone."""
    return _PositionalFile(descriptor)


def path_of(descriptor: int) -> str | None:
    """Where the open file is now, or was last."""
    try:
        path = os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None
    return path if os.path.exists(path) else path.removesuffix(" (deleted)")


def whole_path(path: str) -> str:
    """From the root, with "/" between its steps and none at its end."""
    # Not abspath: it would resolve ".." without regard to symbolic links.
    return (path if os.path.isabs(path) else os.path.join(os.getcwd(), path)).rstrip("/") or "/"


# For a name from inside an archive, or a message with one: no bytes make it fail.
decode_name: Callable[[bytes], str] = os.fsdecode


def url_path(rest: str) -> str:
    """The path in what follows "file://"."""
    return rest


def is_mapped_file_gone(start: int, end: int) -> bool | None:
    """For the mapping between these addresses. None if that cannot be told."""
    try:
        link = os.readlink(f"/proc/self/map_files/{start:x}-{end + -end % mmap.PAGESIZE:x}")
    except OSError:
        return None
    return link.endswith(" (deleted)")


def open_unless_link(path: str) -> int:
    """For reading and writing, and made if need be. A symbolic link raises ELOOP."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def resize_file(descriptor: int, size_bytes: int) -> None:
    """What it adds takes no room."""
    os.ftruncate(descriptor, size_bytes)


def open_files(known: Collection[int] = ()) -> dict[int, bool]:
    """The open handles, and whether each is a file with a name.

    Without the `known` ones, the standard streams and the extension's own.
    """
    found = {}
    for number in map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")):
        if number > 2 and number not in known and not _core.is_own_descriptor(number):
            with contextlib.suppress(OSError):  # That of the listing is closed again.
                status = os.fstat(number)
                found[number] = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
    return found


def name_of(handle: int) -> str:
    path = path_of(handle)
    return repr(path) if path else f"descriptor {handle}"


def point_at_null(numbers: Iterable[int]) -> bool:
    """Not close(): the numbers must stay taken, since objects that hold them live on.

    Returns False if one had to stay as it is, because it lies beyond `ulimit -n`.
    """
    null, is_complete = os.open(os.devnull, os.O_RDWR), True
    for number in {*numbers} - {null}:
        try:
            os.dup2(null, number, inheritable=False)
        except OSError:
            is_complete = False
    os.close(null)
    return is_complete


def detach_mappings(numbers: Collection[int]) -> None:
    """Map these files anew where they are mapped, since a mapping keeps its descriptor's locks."""
    by_inode = {os.fstat(number).st_ino: number for number in numbers}
    if not by_inode or sys.platform != "linux":
        return
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split(maxsplit=5) for line in maps if b"s " in line[:32]]
    for span, access, offset, _, inode, path in (row for row in rows if len(row) == 6):
        number = by_inode.get(int(inode))
        if number is not None and os.fsdecode(path.rstrip(b"\n")) == path_of(number):
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            writes = b"w" in access
            mode = "r+b" if writes else "rb"
            with contextlib.suppress(OSError), open(f"/proc/self/fd/{number}", mode) as own:
                protection = mmap.PROT_READ | mmap.PROT_WRITE * writes
                flags = mmap.MAP_SHARED | _MAP_FIXED
                remap(start, end - start, protection, flags, own.fileno(), int(offset, 16))


def let_go_of_files(kept: Collection[int] = ()) -> None:
    """In a worker that is about to end, where the system lets it do that any sooner."""
    point_at_null(open_files(kept))


# Limits and use


def _soft_limit(kind: int) -> int:
    limit = resource.getrlimit(kind)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def descriptor_limit() -> int:
    return _soft_limit(resource.RLIMIT_NOFILE)


def address_limit_bytes() -> int:
    return _soft_limit(resource.RLIMIT_AS)


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_bytes() -> int | None:
    """What could still be allocated on this machine. Cached files do not count as used."""
    return (kib := number_after("/proc/meminfo", "MemAvailable:")) and kib * 1024


def private_bytes(pid: int) -> int:
    """The memory that a process shares with no other, or 0 where the system does not say."""
    return 1024 * (number_after(f"/proc/{pid}/smaps_rollup", "Private_Dirty:") or 0)


def keep_freed_memory() -> None:
    """For a worker. glibc would give back a batch's samples, and fault each page in again."""
    tunings = {*os.environ, *os.environ.get("GLIBC_TUNABLES", "").split(":")}
    is_tuned = any(tuning.startswith(_USERS_TUNINGS) for tuning in tunings)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    # Either call ends glibc's own adapting, so the second must not stand alone.
    if mallopt and not is_tuned and mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP_BYTES):
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)


def give_back_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def cpu_s(pid: int) -> float:
    """What a process has used so far, or 0 where the system does not say."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The clock id is clock_getcpuclockid's.
            return time.clock_gettime(~pid << 3 | 2)
    return 0.0


READS_PER_COUNT = 1  # Those that asking makes.


def read_count() -> int:
    """Tells how many reads this process has made so far, or 0 where the system does not say."""
    return number_after("/proc/self/io", "syscr:") or 0


def affinity(pid: int = 0) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def set_affinity(cpus: set[int]) -> None:
    os.sched_setaffinity(0, cpus)


# The thread's CPU time where that is known to well under a millisecond, and else the time.
fine_thread_clock = time.thread_time


def inode_of(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def inherited_settings() -> dict[str, Any]:
    """What a new process takes from this one on this system only, by names for a message."""
    return {
        "the standard streams": (inode_of(1), inode_of(2)),
        "the niceness": os.getpriority(os.PRIO_PROCESS, 0),
        "a resource limit": [*map(resource.getrlimit, _LIMITS)],
        # os.umask would change it for a moment, under any thread that is creating a file.
        "the umask": number_after("/proc/self/status", "Umask:"),
        "the user or group": (os.geteuid(), os.getegid()),
    }


# Processes


def after_fork(in_child: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=in_child)


def sendable(handle: int) -> Any:
    """While pickling for a worker: what to pickle. There, its `detach()` gives the handle."""
    return DupFd(handle)


def start_helpers() -> None:
    """Those that serve all of a program's spawned workers, and must not inherit a signal mask."""
    multiprocessing.resource_tracker.ensure_running()


@contextlib.contextmanager
def starting_worker(signals: Iterable[int] = (signal.SIGINT,)) -> Iterator[None]:
    """A child inherits the mask, so nothing reaches it before it has its handlers, and Ctrl-C does
    not reach the parent before the child is on record."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class WorkersEnd:
    """Of a `Link`. It goes to the worker among its arguments."""

    def __init__(self, channel: int, stacks: int) -> None:
        self._passed = Passed(channel, sendable), Passed(stacks, sendable)
        self._blocked = {*signal.pthread_sigmask(signal.SIG_BLOCK, [])}

    def open(self) -> None:
        """First thing in the worker."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        channel, stacks = (each.number for each in self._passed)
        self._channel = socket.socket(fileno=channel)
        self._channel.setblocking(True)
        self._channel.set_inheritable(False)
        # Nobody reads this until the worker is dead or asked, so a full pipe must not hold it up.
        os.set_blocking(stacks, False)
        os.set_inheritable(stacks, False)
        faulthandler.enable(stacks)
        faulthandler.register(_STACK_SIGNAL, stacks)

    def admit_signals(self) -> None:
        """Once the worker has all its handlers."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked - {signal.SIGINT, _STACK_SIGNAL})

    def receive(self, count: int) -> Iterator[int]:
        """The handles of the next `send`."""
        for start in range(0, count, _PER_MESSAGE):
            expected = min(_PER_MESSAGE, count - start)
            _, numbers, _, _ = socket.recv_fds(self._channel, 1, expected)
            if len(numbers) != expected:
                raise OSError("A worker ran out of file descriptors; raise `ulimit -n`.")
            for number in numbers:
                os.set_inheritable(number, False)
                yield number


class Link:
    """What joins the parent to one worker besides the pool: handles go there, stacks come back."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self._channel, their_channel = socket.socketpair()
            ours.enter_context(self._channel).setblocking(True)
            theirs.enter_context(their_channel)
            read_end, write_end = os.pipe()  # A socket fills up after a few hundred small writes.
            self._stacks = ours.enter_context(io.FileIO(read_end))
            theirs.callback(os.close, write_end)
            self.workers_end = WorkersEnd(their_channel.fileno(), write_end)
            self.close_our_ends = ours.pop_all().close
            self.close_their_ends = theirs.pop_all().close

    def send(self, process: Any, handles: Sequence[int]) -> None:
        """Does nothing if the worker is dead."""
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            for start in range(0, len(handles), _PER_MESSAGE):
                self._send_group(handles[start : start + _PER_MESSAGE])

    def _send_group(self, group: Sequence[int]) -> None:
        while True:
            try:
                socket.send_fds(self._channel, [b"."], group)
                return
            except OSError as error:
                stand_in = self._channel.fileno()  # The receiver ignores it.
                if error.errno not in (errno.EBADF, errno.EINVAL) or stand_in < 0:
                    raise
                accepted = [number if _can_be_sent(number) else stand_in for number in group]
                if accepted == group and error.errno == errno.EINVAL:
                    raise
                group = accepted

    def stack(self, process: Any) -> bytes:
        """A crashed worker has left its stack already; a live one is asked."""
        if process.exitcode is None and process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, _STACK_SIGNAL)
        text, wait_s = b"", 0.3 if process.exitcode is None else 0
        poller = select.poll()
        poller.register(self._stacks, select.POLLIN)
        with contextlib.suppress(OSError):
            while poller.poll(wait_s * 1000) and (more := self._stacks.read(1 << 16)):
                text, wait_s = text + more, 0.03
        return text


def _can_be_sent(number: int) -> bool:
    """Not if another thread has just closed it, nor an io_uring, as torch.distributed holds."""
    sender, receiver = socket.socketpair()
    with sender, receiver:
        try:
            socket.send_fds(sender, [b"."], [number])
        except OSError:
            return False
        return number not in (sender.fileno(), receiver.fileno())


def describe_end(status: int | None) -> str:
    """Of a worker with this `exitcode`. Each begins as torch's does, since programs match on it."""
    if status is None or status >= 0:
        return f"exited unexpectedly with exit code {status}"
    symbol = next((known.name for known in signal.Signals if known == -status), -status)
    text = f"is killed by signal: {signal.strsignal(-status)}. It exited unexpectedly ({symbol})"
    if -status == signal.SIGKILL:
        text += ", which is how the kernel ends a process when memory runs out"
    return text


def exit_at_once() -> NoReturn:
    """Unloading torch takes half a second."""
    os._exit(0)


def start_with(
    handles: Sequence[int], command: list[str], **options: Any
) -> "subprocess.Popen[bytes]":
    """Start a program that has these handles too. Their numbers there follow the command."""
    return subprocess.Popen([*command, *map(str, handles)], pass_fds=handles, **options)


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Run a program in this one's place."""
    os.execve(command[0], command, environment)
