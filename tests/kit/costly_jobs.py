"""Jobs with several loaders, in which keeping things for later can cost more than torch's loader.

Each is a function of the loader's class and a scale. `peak_bytes` runs one in a fork.
"""

import contextlib
import gc
import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Subset


class Pictures:
    def __init__(self, length, side):
        self.length, self.side = length, side

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((3, self.side, self.side), float(index)), index


class Annotations:
    def __init__(self, length):
        self.rows = [
            {"name": f"{row:012}.jpg", "label": row % 80, "box": [row / 2, row / 3, row / 4, 1.0]}
            for row in range(length)
        ]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return sum(row["box"]), row["label"] + len(row["name"])


def take_turns(loaders, step=lambda: None, epochs=2):
    for loader in loaders * epochs:
        for _ in loader:
            step()


def large_batches(kind, scale):
    """Training, validation and test loaders, 8 workers, batches of 64x3x224x224"""
    dataset = Pictures(64 * 24, int(224 * scale**0.5))
    # As on a GPU, the step is the slower, so every worker has its batches ready.
    take_turns([kind(dataset, 64, num_workers=8) for _ in range(3)], lambda: time.sleep(0.04))


def annotations(kind, scale):
    """Three loaders over 300,000 annotation dicts, 4 workers"""
    dataset = Annotations(int(300_000 * scale))
    take_turns([kind(dataset, 1024, shuffle=True, num_workers=4) for _ in range(3)])


def many_dicts(kind, scale):
    """Two loaders over a few of 1M dicts, 4 workers"""
    dataset = Annotations(int(1_000_000 * scale))
    take_turns([kind(Subset(dataset, range(at, 4096, 2)), 64, num_workers=4) for at in (0, 1)])


def rewritten_weights(kind, scale):
    """The parent rewrites 800 MiB of weights in place, six loaders"""
    weights = [np.ones(1 << 18, np.float32) for _ in range(int(800 * scale))]

    def step():
        for each in weights:
            each += 1

    take_turns([kind(range(4), 2, num_workers=2) for _ in range(6)], step)


def trials_in_cycles(kind, scale):
    """40 trials whose loaders sit in reference cycles, 4 workers"""
    gc.disable()
    for _ in range(int(40 * scale)):
        trial = [kind(range(64), 8, num_workers=4)]
        take_turns(trial, epochs=1)
        trial.append(trial)
    gc.enable()
    gc.collect()


def many_clients(kind, scale):
    """100 loaders of 4 workers under `ulimit -n 1024`"""
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (1024, 1024))
    take_turns([kind(range(64), 8, num_workers=4) for _ in range(int(100 * scale))], epochs=1)


JOBS = [large_batches, annotations, many_dicts, rewritten_weights, trials_in_cycles, many_clients]


def tree_bytes(pid):
    """The private pages of a process and its descendants, and the shared memory that they hold."""
    private_bytes, files = 0, {}
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(OSError, ValueError):
                words = Path(f"/proc/{process.pid}/smaps_rollup").read_text().split()
                private_bytes += int(words[words.index("Pss_Anon:") + 1]) << 10
                for link in Path(f"/proc/{process.pid}/fd").iterdir():
                    if os.readlink(link).startswith(("/memfd:", "/dev/shm/")):
                        files[link.stat().st_ino] = link.stat().st_blocks * 512
    return private_bytes + sum(files.values())


def peak_bytes(job, kind, scale):
    """With this process, which stands for the rest of a program."""
    process = multiprocessing.get_context("fork").Process(target=job, args=(kind, scale))
    process.start()
    seen = []
    while process.is_alive():
        seen.append(tree_bytes(os.getpid()))
        process.join(0.02)
    assert process.exitcode == 0
    # While processes come and go, their shares of a page do not add up to one.
    return max(map(min, seen, seen[1:]))
