"""What the loader's tests share. Spawned workers can import it."""

import functools
import gc
import os
import random
import subprocess
import sys
import textwrap
import time
import tracemalloc
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import script_server
import torch
from torch.utils.data import Dataset

import fastloader
from fastloader.compat.first_calls import Listening
from fastloader.survey.holdings import Survey

StockLoader = torch.utils.data.DataLoader
LOADERS = (StockLoader, fastloader.DataLoader)
IS_WINDOWS = sys.platform == "win32"
# The quickest method that pickles the dataset, and all that are quick.
SPAWN = "spawn" if IS_WINDOWS else "forkserver"
METHODS = ["spawn"] if IS_WINDOWS else ["fork", "forkserver"]
# For a script whose Ctrl-C must reach its workers and nobody else.
OWN_CONSOLE = (
    {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"start_new_session": True}
)


def describe(value):
    """Plain data that is equal only for batches of equal structure, types and bytes."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().contiguous().reshape(-1)
        data = (
            bytes(dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy())
            if dense.numel()
            else b""
        )
        return type(value).__name__, str(value.dtype), tuple(value.shape), data
    if isinstance(value, np.ndarray):
        data = value.tolist() if value.dtype.hasobject else value.tobytes()
        return type(value).__name__, value.dtype.str, value.shape, data, value.flags.writeable
    if isinstance(value, Mapping):
        return type(value).__name__, [(key, describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [describe(item) for item in value]
    if hasattr(value, "__dict__"):
        return type(value).__name__, describe(vars(value))
    return type(value).__name__, repr(value)


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def same_as_torch(program, **ours):
    """Run `program(make_loader)` under both loaders, compare, and return the loaders of ours."""
    results, made = [], []

    def make_ours(*args, **kwargs):
        made.append(fastloader.DataLoader(*args, **{**kwargs, **ours}))
        return made[-1]

    for make in (StockLoader, make_ours):
        seed_all(0)
        results.append((describe(program(make)), describe(torch.get_rng_state())))
    assert results[1] == results[0]
    return made[-1]


class Calls(Dataset):
    """Sample i is `function(i)`."""

    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def unwatched(function):
    """Call it out of the watch's sight. A worker that is seen to ask about itself is not kept."""
    with Listening(False):
        return function()


def _pid():
    return os.getpid()


def own_pid(index):
    return unwatched(_pid)


def pids_of(loader):
    return {int(pid) for batch in loader for pid in batch}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _write_script(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


def start_script(folder, source, *, name="script.py", **options):
    path = _write_script(folder, source, name)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, path], cwd=folder, **(pipes | options))


@functools.cache
def _script_server():
    return script_server.Server()


def run_script(folder, source, *, fresh=False, **options):
    """Returns what the script printed, having checked that it succeeded.

    It finds torch imported already. A script for which imports or the interpreter's teardown
    matter needs `fresh`, which starts a new interpreter, as any of Popen's options does.
    """
    if sys.platform == "linux" and not (fresh or options):
        status, out, errors = _script_server().run(_write_script(folder, source), timeout_s=170)
        assert status == 0, errors
        return out
    with start_script(folder, source, **options) as process:
        try:
            out, errors = process.communicate(timeout=170)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return out


def peak_bytes(action):
    """Of what Python and NumPy allocate meanwhile."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def ring_bytes_mapped():
    """Of all rings in this process, without their tables."""
    gc.collect()
    sizes = {}
    for row in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if "fastloader-ring" in row[-2] + row[-1] and int(row[2], 16):
            start, end = (int(bound, 16) for bound in row[0].split("-"))
            sizes[row[4], row[2]] = max(end - start, sizes.get((row[4], row[2]), 0))
    return sum(sizes.values())


def in_a_fork(action):
    """Returns once a child has done it."""
    if (pid := os.fork()) == 0:
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0


def read_counters(dataset):
    return Survey(dataset).read_totals()
