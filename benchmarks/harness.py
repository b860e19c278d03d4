"""What every benchmark shares: generated inputs, and timing contenders in alternating rounds.

Each contender runs in a fork of its own, so that no other's threads, heap or workers touch it. They
take turns within each round, and a ratio is the median of those of the rounds. So a machine that
changes speed for seconds at a time moves both sides of a ratio alike.

Memory is watched in one more round, which is not timed. A contender's is how far the machine's
private pages and shared memory then peak above what is left once it has gone, plus this process's.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import resource
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from fastloader.compat.frames import with_roomy_stack
from fastloader.system.resources import anonymous_bytes

WORKERS = 2
# A contender's name begins with its kind. This one is the only peer whose malloc is not tuned.
AS_RUN = "torch, as people run it"

_QUIET_S, _QUIET_SHARE, _LONGEST_SETTLING_S = 0.015, 0.05, 10
_MEMORY_LOOK_S = 0.002


def data_path(name):
    """Where a generated input lives. Inputs are kept between runs, as some take a minute."""
    default = Path(tempfile.gettempdir(), "fastloader-benchmarks")
    folder = Path(os.environ.get("FASTLOADER_BENCH_DATA", default))
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def generated(name, write):
    """The path of an input, made by `write(path)` unless an earlier run finished making it."""
    path, done = data_path(name), data_path(name + ".done")
    if not done.exists():
        write(path)
        done.touch()
    return path


def drain(batches):
    for _ in batches:
        pass


def in_threads(work, count):
    """`work(indices)` for an equal share of range(count) on each thread."""
    with ThreadPoolExecutor(WORKERS) as threads:
        list(threads.map(work, (range(first, count, WORKERS) for first in range(WORKERS))))


def warm(paths):
    """Every contender starts with all of its files in the page cache."""
    piece = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", 0) as file:
            while file.readinto(piece):
                pass


def tune_malloc():
    """Have glibc keep the memory that is freed, here and in spawned workers."""
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 30), MALLOC_TRIM_THRESHOLD_=str(2**31 - 1))
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        if not mallopt(mmap_threshold, 1 << 30):  # Before 2.35 it stops at 32 MiB.
            mallopt(mmap_max, 0)


def tree_cpu_s():
    """Of this process and its descendants, living or reaped."""
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    total_s = time.process_time() + reaped.ru_utime + reaped.ru_stime
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            times = child.cpu_times()
            total_s += times.children_user + times.children_system
            try:
                total_s += time.clock_gettime(~child.pid << 3 | 2)  # Finer than its ticks.
            except OSError:
                total_s += times.user + times.system
    return total_s


def machine_bytes():
    """Each page counts once, however many processes share it. 0 where the system does not say."""
    with contextlib.suppress(OSError):
        words = Path("/proc/meminfo").read_text().split()
        return sum(int(words[words.index(name) + 1]) << 10 for name in ("AnonPages:", "Shmem:"))
    return 0


def settle():
    """Wait until the tree is idle. Returns its CPU time, less what the waiting itself took."""
    deadline, looking_s, before_s = time.monotonic() + _LONGEST_SETTLING_S, 0.0, None
    while True:
        started_s = time.thread_time()
        now_s = tree_cpu_s()
        looking_s += time.thread_time() - started_s
        now_s -= looking_s
        is_quiet = before_s is not None and abs(now_s - before_s) < _QUIET_SHARE * _QUIET_S
        if is_quiet or time.monotonic() > deadline:
            return now_s
        before_s = now_s
        time.sleep(_QUIET_S)


class Clock:
    """A contender's end. `measure` serves most; a program with its own loop calls the rest."""

    def __init__(self, pipe):
        self._pipe = pipe
        self.row = {"seconds": [], "cpu_s": [], "samples": None, "notes": ""}

    def rounds(self):
        """Yields when it is this contender's turn, and ends when it may finish."""
        while True:
            cpu_s = settle()  # What a round left running counts as its work, and disturbs nobody.
            if len(self.row["cpu_s"]) < len(self.row["seconds"]):
                self.row["cpu_s"].append(max(0.0, cpu_s - self._cpu_at_start_s))
            self._pipe.send("ready")
            if self._pipe.recv() == "finish":
                return
            yield

    def start(self):
        self._cpu_at_start_s, self._started = tree_cpu_s(), time.perf_counter()

    def stop(self, samples=None):
        """With `samples` the report shows a rate, and otherwise a time."""
        self.row["seconds"].append(time.perf_counter() - self._started)
        self.row["samples"] = samples

    def measure(self, run, *, samples=None, warmup=1, setup=lambda: None):
        """Returns the last result of `run()`, before each call of which `setup()` runs untimed."""
        for _ in range(warmup):
            setup()
            run()
        for _ in self.rounds():
            setup()
            self.start()
            result = run()
            self.stop(samples)
        return result

    def note(self, text):
        self.row["notes"] = text


@with_roomy_stack  # Or a contender's speed would depend on how deep pytest's calls happen to be.
def _contend(pipe, drivers_ends, name, function):
    for end in drivers_ends:  # Or it would wait for ever for a driver that has been killed.
        end.close()
    if not name.startswith(("fastloader", "a fixed count", "limit: fastloader", AS_RUN)):
        tune_malloc()
    gc.freeze()  # Or each collection would walk all that the other workloads have imported.
    clock = Clock(pipe)
    try:
        function(clock)
        pipe.send(clock.row)
    except pytest.skip.Exception:
        pipe.send(None)
    except BaseException:
        pipe.send(RuntimeError(f"{name}:\n{traceback.format_exc()}"))


def _await_end(processes):
    deadline = time.monotonic() + _LONGEST_SETTLING_S
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(_QUIET_S)


def run_rounds(contenders, rounds):
    """`contenders` maps a name to a function of a Clock. Returns the rows of those not skipped."""
    context, running, rows = multiprocessing.get_context("fork"), {}, []

    def answer(name):
        if isinstance(message := running[name][1].recv(), Exception):
            raise message
        return message

    try:
        for name, function in contenders.items():
            ours, theirs = context.Pipe()
            arguments = theirs, [ours, *(end for _, end in running.values())], name, function
            running[name] = context.Process(target=_contend, args=arguments), ours
            running[name][0].start()
            theirs.close()
            if answer(name) is None:
                running.pop(name)[0].join()
        for number in range(rounds):
            for name in list(running)[:: -1 if number % 2 else 1]:
                running[name][1].send("go")
                assert answer(name) == "ready"
        for name, (process, pipe) in running.items():
            peak_bytes = machine_bytes()
            pipe.send("go")
            while not pipe.poll(_MEMORY_LOOK_S):
                peak_bytes = max(peak_bytes, machine_bytes())
            assert answer(name) == "ready"
            peak_bytes = max(peak_bytes, machine_bytes())
            family = psutil.Process(process.pid).children(recursive=True)
            pipe.send("finish")
            row = answer(name)
            process.join(10)
            _await_end(family)
            added_bytes = peak_bytes - machine_bytes()
            row["memory_bytes"] = peak_bytes and added_bytes + anonymous_bytes(os.getpid())
            del row["seconds"][rounds:], row["cpu_s"][rounds:]
            rows.append({"contender": name, **row})
    finally:
        for process, _ in running.values():
            process.kill()
            process.join()
    return rows
