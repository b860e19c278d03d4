"""Mounts a folder through FUSE as a slow drive, or skips the test where that cannot be done."""

import atexit
import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest


class Counts(NamedTuple):
    opens: int
    most_at_once: int
    open_now: int


def counts_of(drive):
    return Counts(*map(int, os.getxattr(drive, "user.counts").split()))


@functools.cache
def _program():
    if not (shutil.which("cc") and shutil.which("fusermount3")):
        return None
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    program, source = Path(folder, "slow_drive"), Path(__file__).with_name("slow_drive.c")
    command = ["cc", "-O1", "-I/usr/include/fuse3", source, "-o", program, "-lfuse3", "-pthread"]
    return None if subprocess.run(command, capture_output=True).returncode else program


@contextlib.contextmanager
def slow_drive(folder, wait_ms=10, slow="opens"):
    """Gives the path under which the folder shows. slow_drive.c explains the rest."""
    if (program := _program()) is None:
        pytest.skip("needs a C compiler, and Debian's fuse3 and libfuse3-dev or their like")
    drive = Path(tempfile.mkdtemp())
    command = [program, folder, drive, str(wait_ms), slow]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        while not os.path.ismount(drive):
            if server.poll() is not None:
                pytest.skip(f"cannot mount through FUSE: {server.stderr.read()}")
            time.sleep(0.005)
        yield drive
    finally:
        server.terminate()
        server.wait()
        server.stdin.close()
        server.stderr.close()
        drive.rmdir()
